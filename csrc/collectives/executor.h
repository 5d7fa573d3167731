// Runs the schedule over links, whatever their transport.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "collectives/compressor.h"
#include "collectives/findings.h"
#include "collectives/schedule.h"
#include "collectives/spans.h"
#include "collectives/task.h"
#include "kernels/kernels.h"

namespace ring {

// One directed ring. A group of one rank has no links.
struct Lane {
  std::vector<int> order;
  std::unique_ptr<Receiver> in;
  std::unique_ptr<Sender> out;
  std::byte* cells = nullptr;  // memory that all ranks share, if they do; see Schedule
  std::size_t cell_bytes = 0;
  std::size_t bursts = 0;  // that have gone through the cells
  Origins origins{};       // of what the previous rank and this one bring
  Compressor::Hops hops{};
};

// The part of a collective's elements that this rank has memory for.
struct Buffer {
  SpanList spans;
  std::size_t first_byte = 0;

  Span at(std::size_t byte, std::size_t limit) const { return spans.at(byte - first_byte, limit); }
};

class Executor;

struct RingCall {
  Call header;
  Plan plan;
  Buffer input{};
  Buffer output{};
  std::optional<Reducer> reducer{};
  bool in_cells = false;  // then the links carry only empty pieces, to say whose turn it is
  std::optional<Compressor> compressor{};    // computes in place of the reducer
  std::vector<Finding>* findings = nullptr;  // wanted from the reducer
  const Executor* after = nullptr;           // makes the input, on one lane; see Step::finished
};

class Executor final : public Task {
 public:
  // Uses the first `call.plan.lanes` lanes.
  Executor(const Caller& caller, int rank, std::span<Lane> lanes, RingCall call);

  Progress advance(Waits& waits) override;

 private:
  struct Run {
    Lane& lane;
    Schedule schedule;
    std::optional<Step> step;
  };

  Progress advance(Run& run, Waits& waits);
  Progress wait_for(LinkEnd& link, Waits& waits) const;
  bool input_ready(const Step& step) const;
  Span resting_place(const Step& step) const;
  void compute(const Step& step, const Lane& lane, const std::byte* received,
               std::byte* outgoing) const;

  const Caller& caller_;
  const RingCall call_;
  const std::size_t element_;
  std::vector<Run> runs_;
};

}  // namespace ring
