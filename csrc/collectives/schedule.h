// The one ring schedule. Pure arithmetic: it knows no memory and no link.
//
// With n ranks, at time t the rank at position p handles the block of order[(p - 1 - t) mod n].
// A block thus moves one hop a tick, and reaches its owner at t = n - 1. Each collective is a
// stretch of that journey.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "call.h"

namespace ring {

struct Plan {
  Operation operation = Operation::Barrier;
  int root = kNoRank;
  std::vector<std::size_t> bounds;  // rank r owns the elements [bounds[r], bounds[r + 1])
  std::size_t lanes = 1;
  std::size_t piece = 1;  // most elements in a step
  std::size_t burst = 1;  // pieces sent before the first must be received; below a link's slots
  // Deals the elements out a piece to each owner in turn, so that a one-lane all-reduce works from
  // the first element to the last. Of `bounds` only the total counts.
  bool woven = false;
};

// Shortens the pieces of an all-reduce, within reason, until they make whole bursts. A piece with
// no other behind it leaves its link idle at every hop.
void fill_bursts(Plan& plan);

// `count` elements in `ranks` nearly equal blocks, or all in the root's block.
std::vector<std::size_t> even_bounds(std::size_t count, std::size_t ranks);
std::vector<std::size_t> root_bounds(std::size_t count, std::size_t ranks, int root);

// The value of a step is what it receives, what it loads, or the reduction of both.
struct Step {
  std::size_t offset = 0;
  std::size_t count = 0;
  bool receive = false;
  bool load = false;
  bool store = false;
  bool send = false;
  std::size_t terms = 1;  // ranks whose data the value holds, when it is a reduction
  std::size_t cell = 0;   // see Schedule's `bursts_before`
  // On one lane, woven or with all elements in one block: no step from this one on touches an
  // element before this.
  std::size_t finished = 0;
};

// One rank's steps on one lane, made on demand so that memory does not grow with the message.
// It refers to `plan` and `order`, which must outlive it.
class Schedule {
 public:
  // Ranks that share memory need not copy a piece of an all-reduce from link to link. It can stay
  // in one of n * burst cells for its whole journey. The rank where it ends starts its next piece
  // in that cell, which is then free and in its cache. So the cells rotate with every burst, and
  // `bursts_before` counts those of earlier calls.
  Schedule(const Plan& plan, std::size_t lane, std::span<const int> order, int rank,
           std::size_t bursts_before = 0);

  std::optional<Step> next();
  std::size_t bursts() const { return (pieces_ + plan_.burst - 1) / plan_.burst; }

 private:
  struct Range {
    std::size_t begin, end;
  };

  Range stripe(std::size_t owner) const;
  Range journey(std::size_t owner_position) const;
  Range piece_of(std::size_t owner, std::size_t piece) const;
  std::optional<Step> step_at(std::size_t time, std::size_t piece) const;

  const Plan& plan_;
  std::size_t lane_;
  std::span<const int> order_;
  std::size_t position_;
  std::size_t root_position_;
  std::size_t bursts_before_;
  Range times_;
  std::size_t pieces_ = 0;     // in the longest stripe
  std::size_t roll_call_ = 0;  // empty steps still to make
  std::size_t burst_start_ = 0;
  std::size_t time_;
  std::size_t piece_ = 0;
  std::size_t ended_ = 0;         // pieces whose journey is over
  bool replacement_due_ = false;  // for the last of them
};

}  // namespace ring
