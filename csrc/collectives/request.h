// A call's arguments and memory, and their validation.
#pragma once

#include <optional>
#include <vector>

#include "call.h"
#include "collectives/spans.h"

namespace ring {

// Where the reduction of a gradient met Inf or NaN.
struct Finding {
  int rank;          // in the group, whose own data it was; kNoRank if that is not known here
  std::size_t byte;  // somewhere in the same span, counted through all of them
};

// The extras of an all-reduce that averages gradients.
struct Gradient {
  Compression compression = Compression::None;
  Span residual{};  // a float an element: the error that this rank carries; see carries_error
  std::vector<Finding> findings{};  // filled by the call: the first of each rank
};

// Whole elements in every span. Outputs overlap neither each other nor the inputs, except that an
// output may be the very memory of the input that it replaces (in an AllToAll, only this rank's).
//
//   AllReduce, Broadcast   `output`, in place
//   Reduce                 `input`; the root's `output`
//   ReduceScatter          `input` holds every block, `output` this rank's
//   AllGather              `input` holds this rank's block, `output` every block
//   Gather, Scatter        as those two, but only the root has every block
//   AllToAll               one span a rank on each side
//   Send, Receive          `input`; `output`
struct Request {
  Operation operation = Operation::Barrier;
  DType dtype = DType::Bytes;
  Reduction reduction = Reduction::None;
  int root = kNoRank;  // or the peer of a message
  int tag = 0;
  std::vector<Span> input{};
  std::vector<Span> output{};
  std::vector<std::size_t> blocks{};  // bytes a rank, where the operation has blocks
  std::optional<double> timeout{};    // seconds, in place of the group's
  std::optional<Gradient> gradient{};
  Purpose purpose = Purpose::None;

  // The memory that the call reads.
  const std::vector<Span>& source() const {
    return operation == Operation::AllReduce || operation == Operation::Broadcast ? output : input;
  }
};

// Whether `later` may read memory that `earlier` writes. When in doubt, true.
bool depends_on(const Request& later, const Request& earlier);

// Throws std::invalid_argument for a request that cannot be run. The header's sequence is left 0.
Call check_request(const Request& request, int rank, int ranks);

}  // namespace ring
