#include "collectives/schedule.h"

#include <algorithm>
#include <utility>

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

void fill_bursts(Plan& plan) {
  const auto parts = [](std::size_t count, std::size_t size) { return (count + size - 1) / size; };
  const std::size_t stripe = parts(plan.bounds[1], plan.lanes);  // the first is the longest
  if (stripe == 0) return;
  const std::size_t pieces = parts(parts(stripe, plan.piece), plan.burst) * plan.burst;
  constexpr std::size_t kRound = 128;  // whole cache lines, and whole blocks of a codec
  const std::size_t piece = parts(parts(stripe, pieces), kRound) * kRound;
  if (piece > plan.piece / 4) plan.piece = std::min(plan.piece, piece);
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

Schedule::Range Schedule::piece_of(std::size_t owner, std::size_t piece) const {
  if (!plan_.woven) {
    const auto [begin, end] = stripe(owner);
    return {begin + piece * plan_.piece, std::min(end, begin + (piece + 1) * plan_.piece)};
  }
  const std::size_t n = order_.size(), total = plan_.bounds.back();
  const std::size_t begin = std::min(total, piece * plan_.piece * n);
  const std::size_t count = std::min(total - begin, plan_.piece * n);
  return {begin + cut(count, n, owner), begin + cut(count, n, owner + 1)};
}

std::optional<Step> Schedule::step_at(std::size_t time, std::size_t piece) const {
  const std::size_t n = order_.size();
  const std::size_t owner_position = (position_ + 2 * n - 1 - time) % n;
  const Range elements = piece_of(static_cast<std::size_t>(order_[owner_position]), piece);
  const Range times = journey(owner_position);
  if (elements.begin >= elements.end || time < times.begin || time >= times.end)
    return std::nullopt;

  const bool first = time == times.begin;
  const bool last = time + 1 == times.end;
  // A journey of 2n - 2 hops ends two positions before its start.
  const std::size_t cells = (owner_position + 2 * (bursts_before_ + piece / plan_.burst)) % n;
  return Step{.offset = elements.begin,
              .count = elements.end - elements.begin,
              .receive = !first,
              .load = first || (reduces(plan_.operation) && time < n),
              .store = last || (spreads(plan_.operation) && time >= n - 1),
              .send = !last,
              .terms = std::min(time + 1, n),
              .cell = cells * plan_.burst + piece % plan_.burst,
              .finished = ended_ * plan_.piece * (plan_.woven ? n : 1)};
}

std::optional<Step> Schedule::next() {
  if (roll_call_ > 0) {
    --roll_call_;
    return Step{.receive = roll_call_ + 1 < order_.size(), .send = roll_call_ > 0};
  }
  // Only a burst of pieces is under way at a time, so their elements stay in the cache. One of the
  // next burst sets out as soon as one of this has arrived, so the link does not wait for the rest.
  const bool travels = order_.size() > 1;
  while (burst_start_ < pieces_) {
    if (std::exchange(replacement_due_, false)) {
      if (const auto step = step_at(times_.begin, ended_ - 1 + plan_.burst)) return step;
    }
    const auto step = step_at(time_, piece_);
    if (time_ + 1 == times_.end) {
      ++ended_;
      replacement_due_ = travels;
    }
    if (++piece_ == std::min(pieces_, burst_start_ + plan_.burst)) {
      if (++time_ == times_.end) {
        time_ = times_.begin + (travels ? 1 : 0);
        burst_start_ = piece_;
      }
      piece_ = burst_start_;
    }
    if (step) return step;
  }
  return std::nullopt;
}

}  // namespace ring
