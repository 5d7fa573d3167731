// The vector loops, in the vector extensions of GCC and Clang. An instruction set supplies its
// register width, float16 conversion and CRC step.
#pragma once

#include "kernels/checksum.h"
#include "kernels/codecs.h"
#include "kernels/table.h"

namespace ring {
namespace {

template <class T, std::size_t kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class Isa>
struct VectorLoops {
  static constexpr std::size_t kWidth = Isa::kWidth;
  template <class T>
  using Vector = typename VectorOf<T, kWidth>::Type;
  using Bits = Vector<std::uint32_t>;
  using Floats = Vector<float>;

  // Rounds to nearest even, into the upper half of each lane.
  static Bits to_bfloat16(Floats value) {
    const auto bits = (Bits)value;
    const Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
    return value != value ? Bits{} + 0x7fc00000u : rounded;
  }

  template <class T, Reduction kOp>
  static Bits apply(Bits a, Bits b, const Operands& operands) {
    [[maybe_unused]] const auto in_float = [&](auto x, auto y) {
      return combine<kOp, float>(x, y, operands);
    };
    if constexpr (std::is_same_v<T, BFloat16>) {
      // Even and odd elements widen where they lie, with no shuffle.
      const Floats even = in_float((Floats)(a << 16), (Floats)(b << 16));
      const Floats odd = in_float((Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u));
      return (to_bfloat16(even) >> 16) | to_bfloat16(odd);
    } else if constexpr (std::is_same_v<T, Float16>) {
      const auto x = (typename Isa::Halves)a, y = (typename Isa::Halves)b;
      return (Bits)Isa::narrow(in_float(Isa::low(x), Isa::low(y)),
                               in_float(Isa::high(x), Isa::high(y)));
    } else {
      return (Bits)combine<kOp, T>((Vector<T>)a, (Vector<T>)b, operands);
    }
  }

  // Calls step(at, bytes) for each vector, and fetch(at) well ahead for each cache line. A slot's
  // lines sit in another core's cache, and a store asks for its line only when its turn comes:
  // fetching them early, for writing, made a large all-reduce 1.6 times as fast. Nothing past the
  // end is fetched, as the peer may be using it.
  template <class Fetch, class Step>
  [[gnu::always_inline]] static void sweep(std::size_t bytes, Fetch fetch, Step step) {
    constexpr std::size_t kLine = 64, kAhead = 1536;
    std::size_t at = 0;
    for (; at + kAhead < bytes; at += kLine) {
      fetch(at + kAhead);
      for (std::size_t part = 0; part < kLine; part += kWidth) step(at + part, kWidth);
    }
    for (; at + kWidth <= bytes; at += kWidth) step(at, kWidth);
    if (at < bytes) step(at, bytes % kWidth);
  }

  // The largest exponent in each lane. Every float has its own within its top 16 bits.
  template <class T>
  struct Watch {
    using Tops = Vector<std::int16_t>;
    Tops largest{};

    static Tops fields() { return (Tops)(Vector<std::uint64_t>{} + kExponents<T>); }
    void see(Bits values) {
      const Tops exponents = (Tops)values & fields(), so_far = largest;
      largest = exponents > so_far ? exponents : so_far;
    }
    bool flawed() const {
      const auto hits = (Vector<std::uint64_t>)((largest == fields()) & fields());
      std::uint64_t any = 0;
      for (std::size_t word = 0; word < kWidth / 8; ++word) any |= hits[word];
      return any != 0;
    }
  };

  template <class T, Reduction kOp>
  static void run(const Operands& operands) {
    if constexpr (kFindsFlaws<T, kOp>) {
      if (operands.flaws) return fold<T, kOp, true>(operands);
    }
    fold<T, kOp, false>(operands);
  }

  // The operands are watched too, as the result may replace either.
  template <class T, Reduction kOp, bool kWatch>
  [[gnu::flatten]] static void fold(const Operands& given) {
    [[maybe_unused]] Watch<T> partials, locals, results;
    const Operands operands = given;  // a local copy cannot alias the output
    const auto fetch = [&](std::size_t at) {
      __builtin_prefetch((operands.copy ? operands.copy : operands.out) + at, 1);
      // Asking for the same line again, to read, made the call a third slower.
      if (operands.partial != operands.copy) __builtin_prefetch(operands.partial + at);
      __builtin_prefetch(operands.local + at);
    };
    sweep(operands.bytes, fetch, [&](std::size_t at, std::size_t bytes) {
      Bits a{}, b{};
      __builtin_memcpy(&a, operands.partial + at, bytes);
      __builtin_memcpy(&b, operands.local + at, bytes);
      const Bits result = apply<T, kOp>(a, b, operands);
      __builtin_memcpy(operands.out + at, &result, bytes);
      if (operands.copy) __builtin_memcpy(operands.copy + at, &result, bytes);
      if constexpr (kWatch) {
        partials.see(a);
        locals.see(b);
        results.see(result);
      }
    });
    if constexpr (kWatch) *operands.flaws = {partials.flawed(), locals.flawed(), results.flawed()};
  }

  // Calls step(at, elements, those in its lower half) for each vector of float16.
  template <class Step>
  [[gnu::always_inline]] static void each_halves(std::size_t count, Step step) {
    constexpr std::size_t kHalves = kWidth / 2;
    std::size_t at = 0;
    for (; at + kHalves <= count; at += kHalves) step(at, kHalves, kHalves / 2);
    const std::size_t rest = count % kHalves;
    if (rest > 0) step(at, rest, rest < kHalves / 2 ? rest : kHalves / 2);
  }

  [[gnu::flatten]] static void widen(const std::byte* from, float* to, std::size_t count) {
    each_halves(count, [=](std::size_t at, std::size_t length, std::size_t lower) {
      typename Isa::Halves halves{};
      __builtin_memcpy(&halves, from + 2 * at, 2 * length);
      const Floats first = Isa::low(halves), second = Isa::high(halves);
      __builtin_memcpy(to + at, &first, 4 * lower);
      __builtin_memcpy(to + at + lower, &second, 4 * (length - lower));
    });
  }

  [[gnu::flatten]] static void narrow(const float* from, std::byte* to, std::size_t count) {
    each_halves(count, [=](std::size_t at, std::size_t length, std::size_t lower) {
      Floats first{}, second{};
      __builtin_memcpy(&first, from + at, 4 * lower);
      __builtin_memcpy(&second, from + at + lower, 4 * (length - lower));
      const auto halves = Isa::narrow(first, second);
      __builtin_memcpy(to + 2 * at, &halves, 2 * length);
    });
  }

  template <bool kClaimSource>
  [[gnu::flatten]] static void copy(std::byte* to, const std::byte* from, std::size_t length) {
    const auto fetch = [=](std::size_t at) {
      __builtin_prefetch(from + at, kClaimSource);
      __builtin_prefetch(to + at, 1);
    };
    sweep(length, fetch, [=](std::size_t at, std::size_t bytes) {
      Bits value{};
      __builtin_memcpy(&value, from + at, bytes);
      __builtin_memcpy(to + at, &value, bytes);
    });
  }

  static void claim(const std::byte* data, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(data + at, 1);
  }
};

template <class Isa>
constexpr KernelSet vector_kernels(const char* name) {
  return {name,
          &Table<VectorLoops<Isa>>::find,
          &VectorLoops<Isa>::template copy<false>,
          &VectorLoops<Isa>::template copy<true>,
          &VectorLoops<Isa>::claim,
          &checksum<Isa>,
          CodecLoops<VectorLoops<Isa>>::kCodecs};
}

}  // namespace
}  // namespace ring
