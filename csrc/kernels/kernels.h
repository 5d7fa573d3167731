// Reductions, codecs, copies and the wire checksum, once per instruction set. All sets give the
// same bits, apart from the payload of a NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "call.h"

namespace ring {

// Which of a kernel's operands held Inf or NaN.
struct Flaws {
  bool partial = false;
  bool local = false;
  bool result = false;
};

// out = partial (op) local. Avg is (partial * weight + local) / divisor.
// `out` may be either operand; nothing needs alignment.
struct Operands {
  std::byte* out;
  std::byte* copy;  // a second destination, or null
  const std::byte* partial;
  const std::byte* local;
  std::size_t bytes;
  int weight = 1;
  int divisor = 1;
  Flaws* flaws = nullptr;  // if given, set by a Sum or Avg of floats
};

using Kernel = void (*)(const Operands&);

// Elements that share a scale on the wire. kernels/codecs.h has the formats.
inline constexpr std::size_t kCodecBlock = 128;

std::size_t encoded_bytes(Compression format, std::size_t count);
std::size_t encoded_capacity(Compression format, std::size_t bytes);  // in elements

// Between floats and a tensor's elements (float32, bfloat16 or float16), or the wire's. Counts are
// of elements, and no two arguments overlap.
struct Codecs {
  void (*widen)(DType, const std::byte* from, float* to, std::size_t count);
  void (*narrow)(DType, const float* from, std::byte* to, std::size_t count);
  void (*encode)(Compression, const float* from, std::byte* to, std::size_t count);
  void (*decode)(Compression, const std::byte* from, float* to, std::size_t count);
  // residual = (exact - decoded) * factor, or 0 where that is not finite.
  void (*keep_error)(const float* exact, const float* decoded, float factor, std::byte* residual,
                     std::size_t count);
};

struct KernelSet {
  const char* name;
  Kernel (*find)(DType, Reduction);  // null where the pair has no meaning
  void (*copy)(std::byte* to, const std::byte* from, std::size_t bytes);
  // A copy from memory that this core will write to next, and so claims as it reads.
  void (*take)(std::byte* to, const std::byte* from, std::size_t bytes);
  void (*claim)(const std::byte* data, std::size_t bytes);  // the same, with no copy
  std::uint32_t (*checksum)(const std::byte* data, std::size_t bytes, std::uint32_t seed);
  Codecs codecs;
};

extern const KernelSet kPortableKernels, kAvx2Kernels, kAvx512Kernels, kNeonKernels;

// The sets that this processor can run, fastest first. The portable one is last.
std::vector<const KernelSet*> usable_kernels();
const KernelSet& best_kernels();

// One reduction over several ranks, a rank at a time.
class Reducer {
 public:
  // Throws std::invalid_argument where the dtype has no such reduction.
  Reducer(DType dtype, Reduction reduction, std::size_t ranks)
      : Reducer(dtype, reduction, ranks, ranks) {}

  // For ranks that bring sums: an average divides by `contributors`. Not for a float16 average.
  Reducer(DType dtype, Reduction reduction, std::size_t ranks, std::size_t contributors);

  // Adds one rank's data, after which the result holds that of `terms` ranks.
  void fold(Operands operands, std::size_t terms) const;

 private:
  Kernel kernel_;
  Kernel sum_ = nullptr;  // set when an average is a sum that is divided at the end
  std::size_t ranks_;
  std::size_t contributors_;
};

}  // namespace ring
