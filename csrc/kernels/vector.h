// The vector loops, in the vector extensions of GCC and Clang. An instruction set supplies its
// register width, float16 conversion and CRC step.
#pragma once

#include "kernels/checksum.h"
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

  template <class T, Reduction kOp>
  static void run(const Operands& given) {
    const Operands operands = given;  // a local copy cannot alias the output
    const auto one = [&](std::size_t at, std::size_t bytes) __attribute__((always_inline)) {
      Bits a{}, b{};
      __builtin_memcpy(&a, operands.partial + at, bytes);
      __builtin_memcpy(&b, operands.local + at, bytes);
      const Bits result = apply<T, kOp>(a, b, operands);
      __builtin_memcpy(operands.out + at, &result, bytes);
      if (operands.copy) __builtin_memcpy(operands.copy + at, &result, bytes);
    };
    std::size_t at = 0;
    for (; at + kWidth <= operands.bytes; at += kWidth) one(at, kWidth);
    if (at < operands.bytes) one(at, operands.bytes % kWidth);
  }
};

template <class Isa>
constexpr KernelSet vector_kernels(const char* name) {
  return {name, &Table<VectorLoops<Isa>>::find, &checksum<Isa>};
}

}  // namespace
}  // namespace ring
