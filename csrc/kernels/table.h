// What each reduction means for each dtype, for scalars and vectors alike.
//
// Everything here has internal linkage. The files that include it are compiled for different
// instruction sets, and the linker must not swap one's copy for another's.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"

namespace ring {
namespace {

struct BFloat16 {};
struct Float16 {};

// The exponent fields of the floats in a word. All ones there is Inf or NaN.
template <class T>
constexpr std::uint64_t kExponents = std::is_same_v<T, double>     ? 0x7ff0'0000'0000'0000
                                     : std::is_same_v<T, float>    ? 0x7f80'0000'7f80'0000
                                     : std::is_same_v<T, BFloat16> ? 0x7f80'7f80'7f80'7f80
                                     : std::is_same_v<T, Float16>  ? 0x7c00'7c00'7c00'7c00
                                                                   : 0;

template <class T, Reduction kOp>
constexpr bool kFindsFlaws = kExponents<T> != 0 && (kOp == Reduction::Sum || kOp == Reduction::Avg);

template <Reduction kOp, class Scalar, class Value>
Value combine(Value partial, Value local, const Operands& operands) {
  // Narrow scalars promote to int, whose product can overflow.
  using Wide = std::conditional_t<std::is_unsigned_v<Value>, std::uint64_t, Value>;
  const Wide a = partial, b = local;
  Wide result;
  if constexpr (kOp == Reduction::Sum) result = a + b;
  if constexpr (kOp == Reduction::Product) result = a * b;
  if constexpr (kOp == Reduction::And) result = a & b;
  if constexpr (kOp == Reduction::Or) result = a | b;
  if constexpr (kOp == Reduction::Xor) result = a ^ b;
  // A NaN on either side wins, as in torch.
  if constexpr (kOp == Reduction::Min) result = ((a < b) | (a != a)) ? a : b;
  if constexpr (kOp == Reduction::Max) result = ((a > b) | (a != a)) ? a : b;
  if constexpr (kOp == Reduction::Avg) {
    result = (a * static_cast<Scalar>(operands.weight) + b) / static_cast<Scalar>(operands.divisor);
  }
  return static_cast<Value>(result);
}

// Signed sums wrap, so an average of int64 adds as unsigned and divides as signed.
inline void average_int64(const Operands& operands) {
  for (std::size_t at = 0; at < operands.bytes; at += 8) {
    std::uint64_t a, b;
    __builtin_memcpy(&a, operands.partial + at, 8);
    __builtin_memcpy(&b, operands.local + at, 8);
    const auto sum = a * static_cast<std::uint64_t>(operands.weight) + b;
    const std::int64_t mean = static_cast<std::int64_t>(sum) / operands.divisor;
    __builtin_memcpy(operands.out + at, &mean, 8);
    if (operands.copy) __builtin_memcpy(operands.copy + at, &mean, 8);
  }
}

// Loops::run<T, op> is the kernel for elements of type T.
template <class Loops>
struct Table {
  using enum Reduction;

  template <class T, Reduction... kOps>
  static Kernel among(Reduction op) {
    Kernel found = nullptr;
    ((found = op == kOps ? &Loops::template run<T, kOps> : found), ...);
    return found;
  }

  template <class T>
  static Kernel floating(Reduction op) {
    return among<T, Sum, Avg, Product, Min, Max>(op);
  }

  template <class T>
  static Kernel integer(Reduction op) {
    if (op == Min || op == Max) return among<T, Min, Max>(op);
    return among<std::make_unsigned_t<T>, Sum, Product, And, Or, Xor>(op);
  }

  static Kernel boolean(Reduction op) {
    if (op == Sum || op == Max) op = Or;
    if (op == Product || op == Min) op = And;
    return among<std::uint8_t, And, Or, Xor>(op);
  }

  static Kernel find(DType dtype, Reduction op) {
    switch (dtype) {
      case DType::Float32: return floating<float>(op);
      case DType::Float64: return floating<double>(op);
      case DType::BFloat16: return floating<BFloat16>(op);
      case DType::Float16: return floating<Float16>(op);
      case DType::Int8: return integer<std::int8_t>(op);
      case DType::Int16: return integer<std::int16_t>(op);
      case DType::Int32: return integer<std::int32_t>(op);
      case DType::Int64: return op == Avg ? &average_int64 : integer<std::int64_t>(op);
      case DType::UInt8: return integer<std::uint8_t>(op);
      case DType::UInt16: return integer<std::uint16_t>(op);
      case DType::UInt32: return integer<std::uint32_t>(op);
      case DType::UInt64: return integer<std::uint64_t>(op);
      case DType::Bool: return boolean(op);
      case DType::Bytes: break;
    }
    return nullptr;
  }
};

}  // namespace
}  // namespace ring
