// Does a ring's reduction on one rank that has every rank's data, operation for operation.
//
// Whether a call takes the shortcuts depends on a measured delay, and its bits must not.
#pragma once

#include "collectives/executor.h"

namespace ring {

// A copy of what one rank brings to a reduction. All are cut into the same spans.
struct Term {
  SpanList data;
  int origin;       // the rank whose own data it is, or kNoRank for a sum
  Span residual{};  // as in Gradient
};

// One lane of `call`, whose ranks in `order` index `terms`. The result replaces the first term's
// data, and the others' is spoilt. `gradient` is the call's, if it has one. With a compressor,
// every hop counts as TCP.
void replay(const RingCall& call, std::size_t lane, std::span<const int> order,
            std::span<const Term> terms, std::optional<Gradient>& gradient);

}  // namespace ring
