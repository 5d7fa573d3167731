// The portable kernels against known values, and every other set against the portable one.
#include "kernels/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <span>
#include <stdexcept>

#include "check.h"

namespace ring::test::kernels {
namespace {

using enum DType;
using enum Reduction;
using Memory = std::vector<std::byte>;

// Around each vector width, and past the distances at which the loops start to prefetch.
constexpr std::size_t kLengths[] = {0,  1,  7,   8,    15,   24,   33,   63,
                                    64, 72, 136, 1536, 1544, 1611, 3099, 3368};

// A floating-point format, decoded from its definition.
struct Format {
  DType dtype;
  int exponent_bits, fraction_bits;

  std::uint64_t sign() const { return std::uint64_t{1} << (exponent_bits + fraction_bits); }
  std::uint64_t smallest_normal() const { return std::uint64_t{1} << fraction_bits; }
  std::uint64_t infinity() const { return sign() - smallest_normal(); }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  std::uint64_t power_of_two(int power) const {
    return static_cast<std::uint64_t>(bias() + power) << fraction_bits;
  }
  bool is_nan(std::uint64_t bits) const { return bits % sign() > infinity(); }

  // Of a pattern with no sign. Infinity decodes as the next power of two, which is how it rounds.
  double decode(std::uint64_t bits) const {
    const auto exponent = static_cast<int>(bits >> fraction_bits);
    const std::uint64_t digits = bits % smallest_normal() + (exponent ? smallest_normal() : 0);
    return std::ldexp(static_cast<double>(digits), std::max(exponent, 1) - bias() - fraction_bits);
  }

  // The nearest pattern, ties to even, found by bisection.
  std::uint64_t encode(double value) const {
    std::uint64_t below = 0, above = infinity();
    while (above - below > 1) {
      const std::uint64_t middle = (below + above) / 2;
      (decode(middle) <= value ? below : above) = middle;
    }
    const double tie = (decode(below) + decode(above)) / 2;
    return value < tie || (value == tie && below % 2 == 0) ? below : above;
  }
};

constexpr Format kFormats[] = {
    {Float32, 8, 23}, {Float64, 11, 52}, {BFloat16, 8, 7}, {Float16, 5, 10}};

const Format* format_of(DType dtype) {
  return dtype <= Float16 ? &kFormats[static_cast<int>(dtype)] : nullptr;
}

template <class Visit>
void each_pair(Visit visit) {
  for (int dtype = 0; dtype <= static_cast<int>(Bytes); ++dtype) {
    for (int op = 0; op <= static_cast<int>(Xor); ++op) {
      scenario(name_of(static_cast<Reduction>(op)) + " of " + name_of(static_cast<DType>(dtype)));
      visit(static_cast<DType>(dtype), static_cast<Reduction>(op));
    }
  }
}

template <class T>
std::byte* raw(T* values) {
  return reinterpret_cast<std::byte*>(values);
}

// One element through the portable kernel.
template <class T>
T portable(DType dtype, Reduction op, T partial, T local, int weight = 1, int divisor = 1) {
  T out{};
  kPortableKernels.find(
      dtype, op)({raw(&out), nullptr, raw(&partial), raw(&local), size_of(dtype), weight, divisor});
  return out;
}

// Random bits. Half the floats are special: zero, subnormal, extreme, NaN, or parts of a tie.
Memory sample(DType dtype, std::size_t bytes, std::mt19937_64& random) {
  Memory data(bytes);
  const std::size_t size = size_of(dtype);
  const Format* format = format_of(dtype);
  for (std::size_t at = 0; at < bytes; at += size) {
    std::uint64_t bits = dtype == Bool ? random() % 2 : random();
    if (format && random() % 2 == 0) {
      const std::uint64_t one = format->power_of_two(0), infinity = format->infinity();
      const std::uint64_t normal = format->smallest_normal();
      const std::uint64_t half_ulp = format->power_of_two(-format->fraction_bits - 1);
      const std::uint64_t special[] = {0,        1,       normal - 1,   normal,
                                       one,      one + 1, half_ulp,     infinity - 1,
                                       infinity, one - 1, infinity + 1, format->sign() - 1};
      bits = special[random() % std::size(special)] | (bits & format->sign());
    }
    std::memcpy(&data[at], &bits, size);
  }
  return data;
}

// Equal bits, apart from the payload of a NaN.
bool same(DType dtype, const std::byte* got, const Memory& expected) {
  const std::size_t size = size_of(dtype);
  const Format* format = format_of(dtype);
  if (expected.empty() || std::memcmp(got, expected.data(), expected.size()) == 0) return true;
  for (std::size_t at = 0; at < expected.size(); at += size) {
    std::uint64_t a = 0, b = 0;
    std::memcpy(&a, got + at, size);
    std::memcpy(&b, &expected[at], size);
    if (a != b && !(format && format->is_nan(a) && format->is_nan(b))) return false;
  }
  return true;
}

// A copy that starts `shift` bytes into its allocation. It ends where the allocation does, so that
// AddressSanitizer sees an overrun.
class Shifted {
 public:
  Shifted(const Memory& data, std::size_t shift) : shift_(shift), memory_(shift + data.size()) {
    std::ranges::copy(data, this->data());
  }
  std::byte* data() { return memory_.data() + shift_; }

 private:
  std::size_t shift_;
  Memory memory_;
};

TEST("the portable set is the last of the usable ones") {
  std::string names;
  for (const KernelSet* set : usable_kernels()) names.append(" ").append(set->name);
  std::printf("  kernel sets:%s\n", names.c_str());
  CHECK(usable_kernels().back() == &kPortableKernels);
  CHECK(usable_kernels().front() == &best_kernels());
}

TEST("every set has exactly the reductions that have a meaning") {
  each_pair([](DType dtype, Reduction op) {
    bool expected = dtype != Bytes && op != None;
    if (op == Avg) expected = format_of(dtype) || dtype == Int64;
    if (op >= And && format_of(dtype)) expected = false;
    for (const KernelSet* set : usable_kernels()) CHECK(!!set->find(dtype, op) == expected);
    if (!expected) thrown<std::invalid_argument>([&] { Reducer(dtype, op, 2); });
  });
}

TEST("every set reduces as the portable one does") {
  std::mt19937_64 random(1);
  each_pair([&](DType dtype, Reduction op) {
    const Kernel reference = kPortableKernels.find(dtype, op);
    if (!reference) return;
    for (const std::size_t length : kLengths) {
      const std::size_t bytes = length - length % size_of(dtype);
      const Memory a = sample(dtype, bytes, random), b = sample(dtype, bytes, random);
      Memory expected(bytes);
      const int weight = static_cast<int>(1 + random() % 4), divisor = weight + 1;
      reference({expected.data(), nullptr, a.data(), b.data(), bytes, weight, divisor});

      for (const KernelSet* set : usable_kernels()) {
        for (int layout = 0; layout < 6; ++layout) {
          scenario(set->name + (" " + name_of(op)) + " of " + name_of(dtype) +
                   field("bytes", bytes) + field("layout", layout));
          Shifted partial(a, 1 + random() % 64), local(b, 1 + random() % 64);
          Shifted apart(Memory(bytes), 1 + random() % 64), second(Memory(bytes), 1 + random() % 64);
          std::byte* const outs[] = {apart.data(), partial.data(), local.data()};
          std::byte* const out = outs[layout / 2];
          std::byte* const copy = layout % 2 ? second.data() : nullptr;
          set->find(dtype, op)({out, copy, partial.data(), local.data(), bytes, weight, divisor});
          CHECK(same(dtype, out, expected));
          CHECK(!copy || std::memcmp(copy, out, bytes) == 0);
          CHECK(out == partial.data() || same(dtype, partial.data(), a));
          CHECK(out == local.data() || same(dtype, local.data(), b));
        }
      }
    }
  });
}

TEST("every set finds Inf and NaN in each operand, wherever they are") {
  for (const Format& format : kFormats) {
    const std::size_t size = size_of(format.dtype), count = 1611 / size;
    const auto filled = [&](std::uint64_t bits, std::size_t index) {
      Memory data(count * size);
      // All ones in the fraction, where another format's exponent would be.
      const std::uint64_t rest = format.power_of_two(0) - 1;
      for (std::size_t at = 0; at < count; ++at) {
        std::memcpy(&data[at * size], at == index ? &bits : &rest, size);
      }
      return data;
    };
    const std::uint64_t inf = format.infinity(), nan = 2 * format.sign() - 1, largest = inf - 1;
    const std::pair<std::uint64_t, std::uint64_t> pairs[] = {
        {largest, 0}, {inf, 0}, {0, nan}, {nan, inf}, {largest, largest}};
    for (const KernelSet* set : usable_kernels()) {
      scenario(set->name + (" " + name_of(format.dtype)));
      for (const std::size_t index : {std::size_t{0}, count / 2 + 1, count - 1}) {
        for (const auto& [a, b] : pairs) {
          Memory partial = filled(a, index), local = filled(b, index);
          Flaws flaws;
          set->find(format.dtype, Sum)(
              {local.data(), nullptr, partial.data(), local.data(), local.size(), 1, 1, &flaws});
          CHECK(flaws.partial == (a >= inf) && flaws.local == (b >= inf));
          CHECK(flaws.result == (a >= inf || b != 0));
        }
      }
    }
  }
}

// Blocks of any bits; of like magnitudes, from subnormal to the largest; and of zeros.
std::vector<float> codec_sample(std::size_t count, std::mt19937_64& random) {
  std::vector<float> values(count);
  std::ranges::copy(sample(Float32, 4 * count, random), raw(values.data()));
  constexpr float kPeaks[] = {0, 1e-42f, 1e-36f, 1e-9f, 1, 7e4f, 0x1.fffffep127f};
  for (std::size_t block = 0; block < count; block += kCodecBlock) {
    if (random() % 4 == 0) continue;
    const float peak = kPeaks[random() % std::size(kPeaks)];
    for (std::size_t at = block; at < std::min(count, block + kCodecBlock); ++at) {
      values[at] = at == block ? -peak : peak * (static_cast<float>(random() % 2001) / 1000 - 1);
    }
  }
  return values;
}

void check_decoded(Compression format, std::span<const float> block, const float* decoded) {
  const double most = format == Compression::Int4 ? 7 : 127;
  double peak = 0, levels = most;
  for (const double value : block) {
    if (std::isfinite(value)) peak = std::max(peak, std::abs(value));
    if (!std::isfinite(value)) levels = most - 1;
  }
  for (const double value : block) {
    const double got = *decoded++, size = std::abs(value);
    const double bounds[] = {0, size * 0x1p-8, std::max(size * 0x1p-11, peak * 0x1p-39),
                             peak / (2 * levels) * 1.0001, peak / (2 * levels) * 1.0001};
    if (std::isfinite(value)) {
      CHECK(std::abs(got - value) <= std::max(bounds[static_cast<int>(format)], 0x1p-127));
    } else {
      CHECK(got == value || (std::isnan(got) && std::isnan(value)));
    }
  }
}

TEST("every set encodes to the same bytes, which decode to within the format's bound") {
  std::mt19937_64 random(5);
  for (const auto format :
       {Compression::BFloat16, Compression::Float16, Compression::Int8, Compression::Int4}) {
    for (const std::size_t count : kLengths) {
      const std::vector<float> values = codec_sample(count, random);
      Memory wire(encoded_bytes(format, count));
      std::vector<float> decoded(count), again(count);
      kPortableKernels.codecs.encode(format, values.data(), wire.data(), count);
      kPortableKernels.codecs.decode(format, wire.data(), decoded.data(), count);
      scenario(name_of(format) + field("count", count));
      for (std::size_t at = 0; at < count; at += kCodecBlock) {
        check_decoded(format, {&values[at], std::min(kCodecBlock, count - at)}, &decoded[at]);
      }
      CHECK(encoded_bytes(format, encoded_capacity(format, count)) <= count);
      for (const KernelSet* set : usable_kernels()) {
        scenario(set->name + (" " + name_of(format)) + field("count", count));
        Shifted own(Memory(wire.size()), 1 + random() % 64);
        set->codecs.encode(format, values.data(), own.data(), count);
        CHECK(same(Bytes, own.data(), wire));
        set->codecs.decode(format, own.data(), again.data(), count);
        CHECK(count == 0 || std::memcmp(again.data(), decoded.data(), 4 * count) == 0);
      }
    }
  }
}

TEST("int4 gives known bytes") {
  const float values[] = {14, -14, 3.1f, -1.1f, 4.9f};
  const std::uint8_t expected[] = {0, 0, 0, 0x40, 0xf7, 0x29, 0x02};  // 2, then 7 -7 2 and -1 2
  Memory wire(encoded_bytes(Compression::Int4, std::size(values)));
  best_kernels().codecs.encode(Compression::Int4, values, wire.data(), std::size(values));
  CHECK(std::ranges::equal(wire, std::as_bytes(std::span(expected))));
}

TEST("every set widens 16-bit floats exactly, and narrows to the nearest") {
  std::mt19937_64 random(6);
  for (const DType dtype : {BFloat16, Float16}) {
    const Format& format = *format_of(dtype);
    const std::size_t count = 203;
    std::vector<float> values(count), wide(count);
    for (float& value : values) {
      value = std::ldexp(static_cast<float>(random() % 8192), static_cast<int>(random() % 40) - 33);
    }
    for (const KernelSet* set : usable_kernels()) {
      scenario(set->name + (" " + name_of(dtype)));
      std::vector<std::uint16_t> narrow(count);
      set->codecs.narrow(dtype, values.data(), raw(narrow.data()), count);
      set->codecs.widen(dtype, raw(narrow.data()), wide.data(), count);
      for (std::size_t at = 0; at < count; ++at) {
        CHECK(narrow[at] == format.encode(values[at]));
        CHECK(wide[at] == (narrow[at] == format.infinity() ? INFINITY : format.decode(narrow[at])));
      }
    }
  }
}

TEST("all 16-bit floats survive a multiplication by one") {
  std::vector<std::uint16_t> all(1 << 16), out(all.size());
  for (std::size_t bits = 0; bits < all.size(); ++bits)
    all[bits] = static_cast<std::uint16_t>(bits);
  const Memory expected(raw(all.data()), raw(all.data() + all.size()));
  for (const DType dtype : {BFloat16, Float16}) {
    std::vector ones(all.size(), static_cast<std::uint16_t>(format_of(dtype)->power_of_two(0)));
    for (const KernelSet* set : usable_kernels()) {
      scenario(set->name + (" " + name_of(dtype)));
      set->find(dtype, Product)(
          {raw(out.data()), nullptr, expected.data(), raw(ones.data()), expected.size()});
      CHECK(same(dtype, raw(out.data()), expected));
    }
  }
}

TEST("16-bit sums and products round to nearest, ties to even") {
  std::mt19937_64 random(2);
  for (const DType dtype : {BFloat16, Float16}) {
    const Format& format = *format_of(dtype);
    for (std::uint64_t a = 0; a < format.infinity(); ++a) {
      // Close enough in size that the sum has to round.
      const std::uint64_t near = a - random() % std::min(a + 1, 12 * format.smallest_normal());
      const std::uint64_t any = random() % format.infinity();
      if (portable(dtype, Sum, a, near) != format.encode(format.decode(a) + format.decode(near)) ||
          portable(dtype, Product, a, any) !=
              format.encode(format.decode(a) * format.decode(any))) {
        fail(name_of(dtype) + field("a", a) + field("near", near) + field("any", any));
      }
    }
  }
}

TEST("floats give known values") {
  for (const Format& format : kFormats) {
    scenario(name_of(format.dtype));
    const auto apply = [&](Reduction op, std::uint64_t a, std::uint64_t b) {
      return portable(format.dtype, op, a, b, 2, 3);
    };
    const std::uint64_t two = format.encode(2), five = format.encode(5), minus = format.sign();
    const std::uint64_t infinity = format.infinity(), nan = infinity + 1;
    CHECK(apply(Sum, two, minus | five) == (minus | format.encode(3)));
    CHECK(apply(Product, two, five) == format.encode(10));
    CHECK(apply(Avg, two, five) == format.encode(3));
    CHECK(apply(Min, two, minus | five) == (minus | five));
    CHECK(apply(Max, two, minus | five) == two);
    CHECK(apply(Sum, 1, 2) == 3);  // subnormals are kept
    CHECK(apply(Sum, infinity - 1, infinity - 1) == infinity);
    CHECK(format.is_nan(apply(Sum, infinity, minus | infinity)));
    for (const Reduction op : {Sum, Avg, Product, Min, Max}) {
      CHECK(format.is_nan(apply(op, nan, two)) && format.is_nan(apply(op, two, nan)));
    }
  }
}

TEST("integers wrap, and compare by their own sign") {
  for (const DType dtype : {Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64}) {
    scenario(name_of(dtype));
    const auto apply = [&](Reduction op, std::uint64_t a, std::uint64_t b) {
      return portable(dtype, op, a, b);
    };
    const std::uint64_t ones = ~std::uint64_t{0} >> (64 - 8 * size_of(dtype));
    const bool is_signed = dtype <= Int64;
    CHECK(apply(Sum, ones, 3) == 2 && apply(Sum, ones / 2, 1) == ones / 2 + 1);
    CHECK(apply(Product, 6, 7) == 42 && apply(Product, ones, ones) == 1);
    CHECK(apply(Min, ones, 3) == (is_signed ? ones : 3));
    CHECK(apply(Max, ones, 3) == (is_signed ? 3 : ones));
    CHECK(apply(And, 12, 10) == 8 && apply(Or, 12, 10) == 14 && apply(Xor, 12, 10) == 6);
  }
  CHECK(portable<std::int64_t>(Int64, Avg, -9, 2, 1, 2) == -3);
}

TEST("booleans stay 0 or 1") {
  for (const int a : {0, 1}) {
    for (const int b : {0, 1}) {
      for (const Reduction op : {Sum, Max, Or}) CHECK(portable(Bool, op, a, b) == (a | b));
      for (const Reduction op : {Product, Min, And}) CHECK(portable(Bool, op, a, b) == (a & b));
      CHECK(portable(Bool, Xor, a, b) == (a ^ b));
    }
  }
}

std::uint64_t average(DType dtype, std::vector<std::uint64_t> terms) {
  const Reducer reducer(dtype, Avg, terms.size());
  std::byte* const mean = raw(&terms[0]);
  for (std::size_t rank = 1; rank < terms.size(); ++rank) {
    reducer.fold({mean, nullptr, mean, raw(&terms[rank]), size_of(dtype)}, rank + 1);
  }
  return terms[0];
}

TEST("an average over ranks divides once, and float16 does not overflow on the way") {
  for (const Format& f : kFormats) {
    scenario(name_of(f.dtype));
    CHECK(average(f.dtype, {f.encode(1), f.encode(3), f.encode(8), f.encode(20)}) == f.encode(8));
  }
  CHECK(average(Int64, {1, 2, 3}) == 2);
  const std::uint64_t largest = format_of(Float16)->encode(65504);
  CHECK(average(Float16, {largest, largest, largest}) == largest);
}

TEST("every set copies exactly the bytes asked for") {
  std::mt19937_64 random(3);
  for (const KernelSet* set : usable_kernels()) {
    for (const std::size_t bytes : kLengths) {
      scenario(set->name + field("bytes", bytes));
      const Memory data = sample(UInt8, bytes, random);
      Shifted from(data, 1 + random() % 64);
      Memory to(bytes + 130, std::byte{0x5a}), expected = to;
      std::ranges::copy(data, expected.begin() + 65);
      Memory taken = to;
      set->copy(&to[65], from.data(), bytes);
      set->take(&taken[65], from.data(), bytes);
      CHECK(to == expected && taken == expected);
    }
  }
}

// CRC32C from its definition, a bit at a time.
std::uint32_t crc32c(std::uint32_t crc, const std::byte* data, std::size_t bytes) {
  for (std::size_t bit = 0; bit < 8 * bytes; ++bit) {
    const auto next = std::to_integer<std::uint32_t>(data[bit / 8] >> bit % 8);
    crc = (crc >> 1) ^ ((crc ^ next) & 1 ? 0x82f63b78 : 0);
  }
  return crc;
}

std::uint32_t reference_checksum(Memory data, std::uint32_t seed) {
  const std::size_t bytes = data.size(), third = bytes / 24 * 8;
  data.resize((bytes + 7) / 8 * 8);
  const std::uint32_t first = crc32c(~seed, data.data(), third);
  const std::uint32_t second = crc32c(~seed, data.data() + third, third);
  const std::uint32_t last = crc32c(~seed, data.data() + 2 * third, data.size() - 2 * third);
  std::uint64_t trailer[] = {bytes, second * 0x9e3779b1u, last * 0x85ebca6bu};
  return ~crc32c(first, raw(trailer), sizeof trailer);
}

TEST("every set's checksum equals a bit-by-bit one") {
  char digits[] = "123456789";
  CHECK(~crc32c(~0u, raw(digits), 9) == 0xe3069283);  // the standard check value
  std::mt19937_64 random(4);
  for (const std::size_t length : kLengths) {
    for (std::size_t bytes = length; bytes < length + 25; ++bytes) {
      const Memory data = sample(UInt8, bytes, random);
      const auto seed = static_cast<std::uint32_t>(random());
      const std::uint32_t expected = reference_checksum(data, seed);
      for (const KernelSet* set : usable_kernels()) {
        scenario(set->name + field("bytes", bytes));
        CHECK(set->checksum(Shifted(data, 1 + random() % 8).data(), bytes, seed) == expected);
      }
    }
  }
}

void flip(Memory& data, std::size_t bit) { data[bit / 8] ^= std::byte{1} << bit % 8; }

TEST("any flipped bit changes the checksum") {
  std::mt19937_64 random(5);
  for (const std::size_t bytes : {1u, 23u, 24u, 101u, 3299u}) {
    Memory data = sample(UInt8, bytes, random);
    const auto checksum = [&] { return best_kernels().checksum(data.data(), bytes, 7); };
    const std::uint32_t intact = checksum();
    for (std::size_t bit = 0; bit < 8 * bytes; ++bit) {
      flip(data, bit);
      if (checksum() == intact) fail("missed" + field("bytes", bytes) + field("bit", bit));
      flip(data, bit);
    }
  }
}

TEST("flipped bits in two of the checksum's chains do not cancel") {
  std::mt19937_64 random(6);
  Memory data = sample(UInt8, 72, random);
  const auto checksum = [&] { return best_kernels().checksum(data.data(), data.size(), 7); };
  const std::uint32_t intact = checksum();
  for (std::size_t first = 0; first < 8 * data.size(); ++first) {
    flip(data, first);
    for (std::size_t second = 0; second < first; ++second) {
      flip(data, second);
      if (checksum() == intact) fail("missed" + field("bit", first) + field("bit", second));
      flip(data, second);
    }
    flip(data, first);
  }
}

}  // namespace
}  // namespace ring::test::kernels
