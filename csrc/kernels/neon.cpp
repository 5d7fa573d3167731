#include <arm_acle.h>
#include <arm_neon.h>

#include "kernels/vector.h"

namespace ring {
namespace {

struct Neon {
  static constexpr std::size_t kWidth = 16;
  using Halves = float16x8_t;

  static float32x4_t low(Halves x) { return vcvt_f32_f16(vget_low_f16(x)); }
  static float32x4_t high(Halves x) { return vcvt_high_f32_f16(x); }
  static Halves narrow(float32x4_t first, float32x4_t second) {
    return vcvt_high_f16_f32(vcvt_f16_f32(first), second);
  }
  static std::uint64_t step(std::uint64_t crc, std::uint64_t word) {
    return __crc32cd(static_cast<std::uint32_t>(crc), word);
  }
};

}  // namespace

constinit const KernelSet kNeonKernels = vector_kernels<Neon>("neon");

}  // namespace ring
