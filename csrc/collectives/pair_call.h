// A small all-reduce of two ranks. Each sends its data as one piece, and adds the other's where
// the link holds it. The pieces and the bits are those of Engine::small_all_reduce.
#pragma once

#include "collectives/executor.h"
#include "collectives/request.h"

namespace ring {

class PairCall final : public Task {
 public:
  PairCall(const Caller& caller, int rank, Lane& lane, Request& request, const Call& header)
      : caller_(caller),
        rank_(rank),
        in_(*lane.in),
        out_(*lane.out),
        request_(request),
        header_(header),
        bytes_(header.count * size_of(header.dtype)) {}

  Progress advance(Waits& waits) override;

 private:
  bool send();
  bool receive();

  const Caller& caller_;
  const int rank_;
  Receiver& in_;
  Sender& out_;
  Request& request_;
  const Call header_;
  const std::size_t bytes_;
  bool sent_ = false;
  bool received_ = false;
};

}  // namespace ring
