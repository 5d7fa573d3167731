// Reductions, copies and the wire checksum, once per instruction set. All sets give the same bits,
// apart from the payload of a NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "call.h"

namespace ring {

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
};

using Kernel = void (*)(const Operands&);

struct KernelSet {
  const char* name;
  Kernel (*find)(DType, Reduction);  // null where the pair has no meaning
  void (*copy)(std::byte* to, const std::byte* from, std::size_t bytes);
  // A copy from memory that this core will write to next, and so claims as it reads.
  void (*take)(std::byte* to, const std::byte* from, std::size_t bytes);
  std::uint32_t (*checksum)(const std::byte* data, std::size_t bytes, std::uint32_t seed);
};

extern const KernelSet kPortableKernels, kAvx2Kernels, kAvx512Kernels, kNeonKernels;

// The sets that this processor can run, fastest first. The portable one is last.
std::vector<const KernelSet*> usable_kernels();
const KernelSet& best_kernels();

// One reduction over several ranks, a rank at a time.
class Reducer {
 public:
  // Throws std::invalid_argument where the dtype has no such reduction.
  Reducer(DType dtype, Reduction reduction, std::size_t ranks);

  // Adds one rank's data, after which the result holds that of `terms` ranks.
  void fold(Operands operands, std::size_t terms) const;

 private:
  Kernel kernel_;
  Kernel sum_ = nullptr;  // set when an average is a sum that is divided at the end
  std::size_t ranks_;
};

}  // namespace ring
