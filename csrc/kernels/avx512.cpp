#include <immintrin.h>

#include "kernels/vector.h"

namespace ring {
namespace {

// The masked forms, with every lane on: GCC 12 warns about the plain ones' own headers.
struct Avx512 {
  static constexpr std::size_t kWidth = 64;
  static constexpr __mmask16 kAll = 0xffff;
  using Halves = __m512i;

  static __m512 low(Halves x) {
    return _mm512_maskz_cvtph_ps(kAll, _mm512_extracti32x8_epi32(x, 0));
  }
  static __m512 high(Halves x) {
    return _mm512_maskz_cvtph_ps(kAll, _mm512_extracti32x8_epi32(x, 1));
  }
  static Halves narrow(__m512 first, __m512 second) {
    const __m256i lower = _mm512_maskz_cvtps_ph(kAll, first, _MM_FROUND_TO_NEAREST_INT);
    const __m256i upper = _mm512_maskz_cvtps_ph(kAll, second, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_inserti32x8(_mm512_castsi256_si512(lower), upper, 1);
  }
  static std::uint64_t step(std::uint64_t crc, std::uint64_t word) {
    return _mm_crc32_u64(crc, word);
  }
};

}  // namespace

constinit const KernelSet kAvx512Kernels = vector_kernels<Avx512>("avx512");

}  // namespace ring
