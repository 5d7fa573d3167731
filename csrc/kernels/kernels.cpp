#include "kernels/kernels.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ring {

std::vector<const KernelSet*> usable_kernels() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kAvx512Kernels);
  }
  // Every processor with AVX2 also has F16C and SSE4.2.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2Kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&kNeonKernels);  // every Mac with an ARM processor has CRC32
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) sets.push_back(&kNeonKernels);
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

const KernelSet& best_kernels() {
  static const KernelSet& best = *usable_kernels().front();
  return best;
}

std::size_t encoded_bytes(Compression format, std::size_t count) {
  const std::size_t scales = (count + kCodecBlock - 1) / kCodecBlock * sizeof(float);
  switch (format) {
    case Compression::BFloat16: return 2 * count;
    case Compression::Float16: return 2 * count + scales;
    case Compression::Int8: return count + scales;
    case Compression::Int4: return (count + 1) / 2 + scales;
    case Compression::None: break;
  }
  return sizeof(float) * count;
}

std::size_t encoded_capacity(Compression format, std::size_t bytes) {
  const std::size_t blocks = bytes / encoded_bytes(format, kCodecBlock);
  if (blocks > 0) return blocks * kCodecBlock;
  std::size_t count = 0;
  while (encoded_bytes(format, count + 1) <= bytes) ++count;
  return count;
}

Reducer::Reducer(DType dtype, Reduction reduction, std::size_t ranks, std::size_t contributors)
    : kernel_(best_kernels().find(dtype, reduction)), ranks_(ranks), contributors_(contributors) {
  if (kernel_ == nullptr) {
    throw std::invalid_argument("the ring backend has no " + name_of(reduction) + " of " +
                                name_of(dtype));
  }
  // float16 keeps a running mean instead: its sum can overflow where its mean does not.
  if (reduction == Reduction::Avg && dtype != DType::Float16) {
    sum_ = best_kernels().find(dtype, Reduction::Sum);
  }
}

void Reducer::fold(Operands operands, std::size_t terms) const {
  if (sum_ != nullptr && terms < ranks_) return sum_(operands);
  operands.divisor = static_cast<int>(sum_ != nullptr ? contributors_ : terms);
  operands.weight = sum_ != nullptr ? 1 : operands.divisor - 1;
  kernel_(operands);
}

}  // namespace ring
