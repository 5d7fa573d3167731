#include <immintrin.h>

#include "kernels/vector.h"

namespace ring {
namespace {

struct Avx2 {
  static constexpr std::size_t kWidth = 32;
  using Halves = __m256i;

  static __m256 low(Halves x) { return _mm256_cvtph_ps(_mm256_castsi256_si128(x)); }
  static __m256 high(Halves x) { return _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)); }
  static Halves narrow(__m256 first, __m256 second) {
    return _mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  }
  static std::uint64_t step(std::uint64_t crc, std::uint64_t word) {
    return _mm_crc32_u64(crc, word);
  }
};

}  // namespace

constinit const KernelSet kAvx2Kernels = vector_kernels<Avx2>("avx2");

}  // namespace ring
