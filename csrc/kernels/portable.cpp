// Plain C++, an element at a time: the fallback, and the reference for the vector kernels.
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/checksum.h"
#include "kernels/codecs.h"
#include "kernels/table.h"

namespace ring {
namespace {

template <class T>
struct Element {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

// Drops the low `shift` bits, rounding to nearest and ties to even.
std::uint32_t round_off(std::uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

template <>
struct Element<BFloat16> {
  using Stored = std::uint16_t;
  static float widen(Stored bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  static Stored narrow(float value) {
    if (std::isnan(value)) return 0x7fc0;
    return static_cast<Stored>(round_off(std::bit_cast<std::uint32_t>(value), 16));
  }
};

template <>
struct Element<Float16> {
  using Stored = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static float widen(Stored bits) {
    const std::uint32_t magnitude = bits & 0x7fffu;
    float value = std::bit_cast<float>((magnitude << 13) + kRebias);
    if (magnitude < 0x0400) value = static_cast<float>(magnitude) * 0x1p-24f;
    if (magnitude >= 0x7c00) value = std::bit_cast<float>((magnitude << 13) | 0x7f800000);
    return bits & 0x8000 ? -value : value;
  }

  static Stored narrow(float value) {
    if (std::isnan(value)) return 0x7e00;
    const float magnitude = std::fabs(value);
    std::uint32_t bits = 0x7c00;
    if (magnitude < 0x1p-14f) {
      bits = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24f));
    } else if (magnitude < 0x1p16f) {
      bits = round_off(std::bit_cast<std::uint32_t>(magnitude) - kRebias, 13);
    }
    return static_cast<Stored>(std::signbit(value) ? bits | 0x8000 : bits);
  }
};

struct Loops {
  template <class T, Reduction kOp>
  static void run(const Operands& given) {
    using Codec = Element<T>;
    const Operands operands = given;  // a local copy cannot alias the output
    typename Codec::Stored a, b;
    Flaws flaws;
    for (std::size_t at = 0; at < operands.bytes; at += sizeof a) {
      std::memcpy(&a, operands.partial + at, sizeof a);
      std::memcpy(&b, operands.local + at, sizeof b);
      using Scalar = decltype(Codec::widen(a));
      const Scalar partial = Codec::widen(a), local = Codec::widen(b);
      a = Codec::narrow(combine<kOp, Scalar>(partial, local, operands));
      std::memcpy(operands.out + at, &a, sizeof a);
      if constexpr (kFindsFlaws<T, kOp>) {
        if (operands.flaws && !std::isfinite(Codec::widen(a))) {
          flaws = {flaws.partial || !std::isfinite(partial), flaws.local || !std::isfinite(local),
                   true};
        }
      }
    }
    if (operands.flaws) *operands.flaws = flaws;
    if (operands.copy) std::memcpy(operands.copy, operands.out, operands.bytes);
  }
};

struct ScalarHalves {
  static void widen(const std::byte* from, float* to, std::size_t count) {
    for (std::size_t at = 0; at < count; ++at) {
      std::uint16_t half;
      std::memcpy(&half, from + 2 * at, 2);
      to[at] = Element<Float16>::widen(half);
    }
  }

  static void narrow(const float* from, std::byte* to, std::size_t count) {
    for (std::size_t at = 0; at < count; ++at) {
      const std::uint16_t half = Element<Float16>::narrow(from[at]);
      std::memcpy(to + 2 * at, &half, 2);
    }
  }
};

void copy(std::byte* to, const std::byte* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

// Row k is the effect of a byte that has k more bytes after it.
constexpr auto kCrcRows = [] {
  std::array<std::array<std::uint32_t, 256>, 8> rows{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& row : rows) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
      row[byte] = crc;
    }
  }
  return rows;
}();

struct Crc {
  static std::uint64_t step(std::uint64_t crc, std::uint64_t word) {
    word ^= crc;
    std::uint32_t next = 0;
    for (std::size_t byte = 0; byte < 8; ++byte) {
      next ^= kCrcRows[7 - byte][(word >> (8 * byte)) & 0xff];
    }
    return next;
  }
};

}  // namespace

const KernelSet kPortableKernels{"portable",
                                 &Table<Loops>::find,
                                 &copy,
                                 &copy,
                                 [](const std::byte*, std::size_t) {},
                                 &checksum<Crc>,
                                 CodecLoops<ScalarHalves>::kCodecs};

}  // namespace ring
