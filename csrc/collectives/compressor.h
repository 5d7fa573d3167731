// The arithmetic of a compressed all-reduce, a step at a time.
//
// A partial sum is decoded, added to in float32 and encoded again. A block's owner encodes its
// result once, and those bytes go round unchanged. Every rank, the owner too, stores what they
// decode to, so all end with the same bits.
#pragma once

#include "collectives/findings.h"
#include "collectives/schedule.h"
#include "collectives/spans.h"

namespace ring {

// The format that a call's elements take on TCP: None, unless the one it asks for is smaller.
// float64 is never compressed, as its range is beyond the float32 of the sums.
Compression wire_format(const Call& header);

class Compressor {
 public:
  // Which of a rank's two links on a lane carry partial sums encoded, and not as float32.
  struct Hops {
    bool in = false;
    bool out = false;
  };

  // For a ring of `ranks` that stand for `contributors`. It refers to `gradient`.
  Compressor(const Call& header, Gradient& gradient, std::size_t ranks, std::size_t contributors);

  std::size_t bytes_in(const Step& step, Hops hops) const;
  std::size_t bytes_out(const Step& step, Hops hops) const;

  // `own` is the rank whose data `data` is, or kNoRank if it is a sum. If both hops are encoded,
  // `outgoing` may be `received`.
  void compute(const Step& step, Hops hops, int own, const SpanList& data,
               const std::byte* received, std::byte* outgoing) const;

 private:
  Compression format_in(const Step& step, Hops hops) const;
  Compression format_out(const Step& step, Hops hops) const;
  void add_own(const Step& tile, int own, const SpanList& data, float* sum, float* spare) const;
  std::byte* residual_at(std::size_t element) const;

  const Codecs& codecs_ = best_kernels().codecs;
  const Kernel add_ = best_kernels().find(DType::Float32, Reduction::Sum);
  const DType dtype_;
  const std::size_t element_;
  const Compression format_;
  const Reducer reducer_;
  const float result_to_sum_;  // the residual is in the units of a sum
  Gradient& gradient_;
};

}  // namespace ring
