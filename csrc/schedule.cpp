#include "schedule.h"

#include <algorithm>

namespace ring {
namespace {

// Where part `index` starts when `count` things are cut into `parts`.
std::size_t cut(std::size_t count, std::size_t parts, std::size_t index) {
  return count / parts * index + std::min(index, count % parts);
}

std::size_t position_of(std::span<const int> order, int rank) {
  return static_cast<std::size_t>(std::ranges::find(order, rank) - order.begin());
}

bool reduces(Operation operation) {
  return operation == Operation::AllReduce || operation == Operation::Reduce ||
         operation == Operation::ReduceScatter;
}

bool spreads(Operation operation) {
  return operation == Operation::AllReduce || operation == Operation::AllGather ||
         operation == Operation::Broadcast;
}

}  // namespace

std::vector<std::size_t> even_bounds(std::size_t count, std::size_t ranks) {
  std::vector<std::size_t> bounds(ranks + 1);
  for (std::size_t rank = 0; rank <= ranks; ++rank) bounds[rank] = cut(count, ranks, rank);
  return bounds;
}

std::vector<std::size_t> root_bounds(std::size_t count, std::size_t ranks, int root) {
  std::vector<std::size_t> bounds(ranks + 1);
  std::fill(bounds.begin() + root + 1, bounds.end(), count);
  return bounds;
}

Schedule::Schedule(const Plan& plan, std::size_t lane, std::span<const int> order, int rank,
                   std::size_t bursts_before)
    : plan_(plan),
      lane_(lane),
      order_(order),
      position_(position_of(order, rank)),
      root_position_(position_of(order, plan.root)),
      bursts_before_(bursts_before) {
  const std::size_t n = order.size();
  const bool to_owner = reduces(plan.operation) || plan.operation == Operation::Scatter;
  const bool from_owner = spreads(plan.operation) || plan.operation == Operation::Gather;
  times_ = {to_owner ? 0 : n - 1, from_owner ? 2 * n - 1 : n};
  time_ = times_.begin;

  // No rank may finish before every header has been compared with a neighbour's. Data that
  // passes all ranks proves that; otherwise an empty piece goes round first.
  bool data_passes_all = plan.root == kNoRank;
  for (std::size_t owner = 0; owner < n; ++owner) {
    const auto [begin, end] = stripe(owner);
    pieces_ = std::max(pieces_, (end - begin + plan.piece - 1) / plan.piece);
    data_passes_all = data_passes_all && end > begin;
  }
  if (!data_passes_all) roll_call_ = n;
}

Schedule::Range Schedule::stripe(std::size_t owner) const {
  const std::size_t begin = plan_.bounds[owner];
  const std::size_t count = plan_.bounds[owner + 1] - begin;
  return {begin + cut(count, plan_.lanes, lane_), begin + cut(count, plan_.lanes, lane_ + 1)};
}

Schedule::Range Schedule::journey(std::size_t owner_position) const {
  const std::size_t n = order_.size();
  if (plan_.operation == Operation::Gather) {
    return {n - 1, n + (root_position_ + n - owner_position) % n};
  }
  if (plan_.operation == Operation::Scatter) {
    return {n - 1 - (owner_position + n - root_position_) % n, n};
  }
  return times_;
}

std::optional<Step> Schedule::current() const {
  const std::size_t n = order_.size();
  const std::size_t owner_position = (position_ + 2 * n - 1 - time_) % n;
  const Range elements = stripe(static_cast<std::size_t>(order_[owner_position]));
  const Range times = journey(owner_position);
  const std::size_t offset = elements.begin + piece_ * plan_.piece;
  if (offset >= elements.end || time_ < times.begin || time_ >= times.end) return std::nullopt;

  const bool first = time_ == times.begin;
  const bool last = time_ + 1 == times.end;
  // A journey of 2n - 2 hops ends two positions before its start.
  const std::size_t cells = (owner_position + 2 * (bursts_before_ + piece_ / plan_.burst)) % n;
  return Step{.offset = offset,
              .count = std::min(plan_.piece, elements.end - offset),
              .receive = !first,
              .load = first || (reduces(plan_.operation) && time_ < n),
              .store = last || (spreads(plan_.operation) && time_ >= n - 1),
              .send = !last,
              .terms = std::min(time_ + 1, n),
              .cell = cells * plan_.burst + piece_ % plan_.burst};
}

std::optional<Step> Schedule::next() {
  if (roll_call_ > 0) {
    --roll_call_;
    return Step{.receive = roll_call_ + 1 < order_.size(), .send = roll_call_ > 0};
  }
  // A burst makes its whole journey before the next starts, so its elements stay in the cache.
  while (burst_start_ < pieces_) {
    const auto step = current();
    if (++piece_ == std::min(pieces_, burst_start_ + plan_.burst)) {
      if (++time_ == times_.end) {
        time_ = times_.begin;
        burst_start_ = piece_;
      }
      piece_ = burst_start_;
    }
    if (step) return step;
  }
  return std::nullopt;
}

}  // namespace ring
