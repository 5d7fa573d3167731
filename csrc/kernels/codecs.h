// The wire formats, as plain loops that the compiler vectorises for each instruction set. They
// compare bit patterns, not floats, which is what lets it. Internal linkage, as in table.h.
//
//   None       float32
//   BFloat16   bfloat16
//   Float16    each block: a float32 power of two, then float16 multiples of it
//   Int8       each block: a float32 step, then int8 multiples of it. A negative step marks a block
//              in which 127, -127 and -128 stand for Inf, -Inf and NaN
//   Int4       as Int8, with 7, -7 and -8 for those. The low halves of a block's bytes hold its
//              first half, and the high halves the rest, so that packing needs no shuffle
//
// No finite value becomes Inf. The scales are large enough that none decodes as a subnormal either,
// so ranks agree even if some flush those to zero.
#pragma once

#include "kernels/kernels.h"

namespace ring {
namespace {

// Halves::widen and Halves::narrow convert arrays of float16.
template <class Halves>
struct CodecLoops {
  using Byte = std::byte;
  using Bits = std::int32_t;  // signed, for the comparisons that every instruction set has
  static constexpr Bits kMagnitude = 0x7fffffff, kInfinity = 0x7f800000, kNan = 0x7fc00000;
  static constexpr Bits kLargestBFloat16 = 0x7f7f0000;

  template <class T>
  static T get(const void* from, std::size_t index = 0) {
    T value;
    __builtin_memcpy(&value, static_cast<const Byte*>(from) + index * sizeof value, sizeof value);
    return value;
  }

  template <class T>
  static void put(void* to, std::size_t index, T value) {
    __builtin_memcpy(static_cast<Byte*>(to) + index * sizeof value, &value, sizeof value);
  }

  static float as_float(Bits bits) { return __builtin_bit_cast(float, bits); }
  static Bits as_bits(float value) { return __builtin_bit_cast(Bits, value); }
  static Bits smaller(Bits a, Bits b) { return a < b ? a : b; }
  static Bits larger(Bits a, Bits b) { return a > b ? a : b; }
  static bool finite(Bits bits) { return (bits & kMagnitude) < kInfinity; }

  // Holds a finite value to `limit`, and gives every NaN the same bits.
  static Bits saturate(Bits bits, Bits limit) {
    const Bits magnitude = bits & kMagnitude;
    const Bits held = smaller(magnitude, magnitude < kInfinity ? limit : kInfinity);
    return magnitude > kInfinity ? kNan : held | (bits & ~kMagnitude);
  }

  // The magnitude of the largest value, or of the largest finite one.
  template <bool kFinite>
  static Bits peak(const float* values, std::size_t count) {
    Bits most = 0;
    for (std::size_t at = 0; at < count; ++at) {
      const Bits magnitude = as_bits(values[at]) & kMagnitude;
      most = larger(most, kFinite ? magnitude & ((magnitude - kInfinity) >> 31) : magnitude);
    }
    return most;
  }

  static void to_bfloat16(const float* __restrict from, Byte* __restrict to, std::size_t count,
                          Bits limit) {
    for (std::size_t at = 0; at < count; ++at) {
      const Bits bits = saturate(as_bits(from[at]), limit);
      put(to, at, static_cast<std::int16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16));
    }
  }

  static void from_bfloat16(const Byte* __restrict from, float* __restrict to, std::size_t count) {
    for (std::size_t at = 0; at < count; ++at) to[at] = as_float(get<std::int16_t>(from, at) << 16);
  }

  static void encode_float16(const float* __restrict from, Byte* __restrict to, std::size_t count) {
    constexpr Bits kLargestWithElevenBits = 0x7f7fe000;
    // The peak lands in [2^14, 2^15), and float16's least value, 2^-24, at 2^-126 or above.
    const Bits exponent = larger((peak<true>(from, count) >> 23) - 14, 127 - 102);
    const float inverse = as_float((254 - exponent) << 23);
    float scaled[kCodecBlock];
    for (std::size_t at = 0; at < count; ++at) {
      scaled[at] = as_float(saturate(as_bits(from[at]), kLargestWithElevenBits)) * inverse;
    }
    put(to, 0, as_float(exponent << 23));
    Halves::narrow(scaled, to + sizeof(float), count);
  }

  static void decode_float16(const Byte* __restrict from, float* __restrict to, std::size_t count) {
    const float scale = get<float>(from);
    Halves::widen(from + sizeof scale, to, count);
    for (std::size_t at = 0; at < count; ++at) to[at] *= scale;
  }

  // Writes a byte for each element, from -kMost to kMost, and returns the block's step.
  template <int kMost>
  static float quantize(const float* __restrict from, Byte* __restrict codes, std::size_t count) {
    constexpr Bits kSafePeak = 0x7f7ffff0, kLeastNormal = 0x00800000;
    Bits most = peak<false>(from, count);
    const bool marked = !finite(most);
    if (marked) most = peak<true>(from, count);
    const float exact = as_float(smaller(most, kSafePeak)) / (marked ? kMost - 1.0f : kMost);
    const float step = as_float(larger(as_bits(exact), kLeastNormal)), inverse = 1 / step;
    for (std::size_t at = 0; at < count; ++at) {
      // The addition rounds to a whole number, and leaves it in the lowest bits.
      codes[at] = static_cast<Byte>(as_bits(from[at] * inverse + 0x1.8p23f));
    }
    if (!marked) return step;
    for (std::size_t at = 0; at < count; ++at) {
      const Bits bits = as_bits(from[at]);
      const int special = (bits & kMagnitude) > kInfinity ? -kMost - 1 : bits < 0 ? -kMost : kMost;
      codes[at] = finite(bits) ? codes[at] : static_cast<Byte>(special);
    }
    return -step;
  }

  template <int kMost>
  static void dequantize(Bits head, const Byte* __restrict codes, float* __restrict to,
                         std::size_t count) {
    const float step = as_float(head & kMagnitude);
    for (std::size_t at = 0; at < count; ++at) to[at] = get<std::int8_t>(codes, at) * step;
    if (head >= 0) return;
    for (std::size_t at = 0; at < count; ++at) {
      const int code = get<std::int8_t>(codes, at);
      const Bits special = code < -kMost ? kNan : kInfinity | (code & ~kMagnitude);
      to[at] = as_float(code <= -kMost || code >= kMost ? special : as_bits(to[at]));
    }
  }

  static void encode_int8(const float* from, Byte* to, std::size_t count) {
    put(to, 0, quantize<127>(from, to + sizeof(float), count));
  }

  static void decode_int8(const Byte* from, float* to, std::size_t count) {
    dequantize<127>(get<Bits>(from), from + sizeof(float), to, count);
  }

  static void encode_int4(const float* __restrict from, Byte* __restrict to, std::size_t count) {
    const std::size_t half = (count + 1) / 2;
    Byte codes[kCodecBlock];
    put(to, 0, quantize<7>(from, codes, count));
    if (count % 2 != 0) codes[count] = Byte{0};
    for (std::size_t at = 0; at < half; ++at) {
      const int low = get<std::uint8_t>(codes, at), high = get<std::uint8_t>(codes, half + at);
      to[sizeof(float) + at] = static_cast<Byte>((low & 15) | high << 4);
    }
  }

  static void decode_int4(const Byte* __restrict from, float* __restrict to, std::size_t count) {
    const std::size_t half = (count + 1) / 2;
    const auto with_sign = [](int nibble) { return static_cast<Byte>((nibble ^ 8) - 8); };
    Byte codes[kCodecBlock];
    for (std::size_t at = 0; at < half; ++at) {
      const int both = get<std::uint8_t>(from, sizeof(float) + at);
      codes[at] = with_sign(both & 15);
      codes[half + at] = with_sign(both >> 4);
    }
    dequantize<7>(get<Bits>(from), codes, to, count);
  }

  // Calls visit(first element, first byte, elements) for each block of kBits-bit codes.
  template <std::size_t kBits, class Visit>
  [[gnu::flatten]] static void each_block(std::size_t count, Visit visit) {
    std::size_t at = 0, byte = 0;
    for (; at + kCodecBlock <= count; at += kCodecBlock) {
      visit(at, byte, kCodecBlock);
      byte += sizeof(float) + kCodecBlock * kBits / 8;
    }
    if (at < count) visit(at, byte, count % kCodecBlock);
  }

  template <std::size_t kBits, auto kEncode>
  static void encode_blocks(const float* from, Byte* to, std::size_t count) {
    each_block<kBits>(
        count, [=](auto at, auto byte, auto length) { kEncode(from + at, to + byte, length); });
  }

  template <std::size_t kBits, auto kDecode>
  static void decode_blocks(const Byte* from, float* to, std::size_t count) {
    each_block<kBits>(
        count, [=](auto at, auto byte, auto length) { kDecode(from + byte, to + at, length); });
  }

  static void encode(Compression format, const float* from, Byte* to, std::size_t count) {
    switch (format) {
      case Compression::None: return narrow(DType::Float32, from, to, count);
      case Compression::BFloat16: return to_bfloat16(from, to, count, kLargestBFloat16);
      case Compression::Float16: return encode_blocks<16, &encode_float16>(from, to, count);
      case Compression::Int8: return encode_blocks<8, &encode_int8>(from, to, count);
      case Compression::Int4: return encode_blocks<4, &encode_int4>(from, to, count);
    }
  }

  static void decode(Compression format, const Byte* from, float* to, std::size_t count) {
    switch (format) {
      case Compression::None: return widen(DType::Float32, from, to, count);
      case Compression::BFloat16: return from_bfloat16(from, to, count);
      case Compression::Float16: return decode_blocks<16, &decode_float16>(from, to, count);
      case Compression::Int8: return decode_blocks<8, &decode_int8>(from, to, count);
      case Compression::Int4: return decode_blocks<4, &decode_int4>(from, to, count);
    }
  }

  static void widen(DType dtype, const Byte* from, float* to, std::size_t count) {
    if (dtype == DType::BFloat16) return from_bfloat16(from, to, count);
    if (dtype == DType::Float16) return Halves::widen(from, to, count);
    __builtin_memcpy(to, from, count * sizeof(float));
  }

  static void narrow(DType dtype, const float* from, Byte* to, std::size_t count) {
    if (dtype == DType::BFloat16) return to_bfloat16(from, to, count, kInfinity);
    if (dtype == DType::Float16) return Halves::narrow(from, to, count);
    __builtin_memcpy(to, from, count * sizeof(float));
  }

  static void keep_error(const float* __restrict exact, const float* __restrict decoded,
                         float factor, Byte* __restrict residual, std::size_t count) {
    for (std::size_t at = 0; at < count; ++at) {
      const Bits error = as_bits((exact[at] - decoded[at]) * factor);
      put<Bits>(residual, at, finite(error) ? error : 0);
    }
  }

  static constexpr Codecs kCodecs{&widen, &narrow, &encode, &decode, &keep_error};
};

}  // namespace
}  // namespace ring
