// The schedule with no memory and no links: a value is the set of ranks whose data it holds.
#include "collectives/schedule.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "check.h"

namespace ring::test::schedule {
namespace {

using enum Operation;
using Ranks = std::uint64_t;  // a bit each
using Orders = std::vector<std::vector<int>>;

constexpr Operation kOperations[] = {AllReduce, Reduce, ReduceScatter, AllGather,
                                     Broadcast, Gather, Scatter,       Barrier};

Ranks only(std::size_t rank) { return Ranks{1} << rank; }

struct Value {
  std::size_t offset, count;
  Ranks terms;
  Ranks heard;  // ranks known to have started
};

// What one rank did to its memory, on all lanes.
struct Trace {
  std::vector<Value> loads, stores;
};

struct Walker {
  Schedule schedule;
  std::optional<Step> step;
  Ranks heard;
  std::deque<Value> inbox{};
};

// Makes one step if the queues allow. As in the executor, the piece received keeps its slot until
// the piece sent has one.
bool advance(Walker& self, Walker& next, std::size_t slots, Ranks own, Trace& trace) {
  if (!self.step) return false;
  const Step step = *self.step;
  if ((step.receive && self.inbox.empty()) || (step.send && next.inbox.size() == slots)) {
    return false;
  }
  Value value{step.offset, step.count, 0, self.heard};
  if (step.receive) {
    const Value piece = self.inbox.front();
    self.inbox.pop_front();
    CHECK(piece.offset == step.offset && piece.count == step.count);
    value.terms = piece.terms;
    value.heard = self.heard |= piece.heard;
  }
  if (step.load) {
    CHECK((value.terms & own) == 0);
    value.terms |= own;
    trace.loads.push_back(value);
    // An average divides by this.
    if (step.receive) CHECK(step.terms == static_cast<std::size_t>(std::popcount(value.terms)));
  }
  if (step.store) trace.stores.push_back(value);
  if (step.send) next.inbox.push_back(value);
  self.step = self.schedule.next();
  return true;
}

// One order of turns is enough: no step depends on timing, so a deadlock in one is in all.
void run_lane(const Plan& plan, std::size_t lane, const std::vector<int>& order, std::size_t slots,
              std::vector<Trace>& traces) {
  const std::size_t n = order.size();
  std::vector<Walker> walkers;
  for (const int rank : order) {
    Schedule schedule(plan, lane, order, rank);
    const auto first = schedule.next();
    walkers.push_back({schedule, first, only(static_cast<std::size_t>(rank))});
  }
  for (bool moved = true; std::exchange(moved, false);) {
    for (std::size_t position = 0; position < n; ++position) {
      const auto rank = static_cast<std::size_t>(order[position]);
      Walker& self = walkers[position];
      while (advance(self, walkers[(position + 1) % n], slots, only(rank), traces[rank])) {
        CHECK(!self.step || self.step->count <= plan.piece);
        moved = true;
      }
    }
  }
  for (const Walker& walker : walkers) {
    if (walker.step) fail("deadlock");
    CHECK(walker.inbox.empty());
    if (walker.heard != only(n) - 1) fail("a rank can finish before another has started");
  }
}

void check_tiling(std::vector<Value> values, std::size_t begin, std::size_t end) {
  std::ranges::sort(values, {}, &Value::offset);
  for (const Value& value : values) {
    CHECK(value.offset == begin && value.count > 0);
    begin += value.count;
  }
  CHECK(begin == end);
}

// Compares what each rank loaded and stored with the meaning of the operation.
std::vector<Trace> simulate(const Plan& plan, const Orders& orders, std::size_t slots) {
  const std::size_t n = orders[0].size(), count = plan.bounds.back();
  std::vector<Trace> traces(n);
  for (std::size_t lane = 0; lane < plan.lanes; ++lane) {
    run_lane(plan, lane, orders[lane], slots, traces);
  }

  const Operation op = plan.operation;
  const bool reduces = op == AllReduce || op == Reduce || op == ReduceScatter;
  const auto root = static_cast<std::size_t>(plan.root);
  for (std::size_t rank = 0; rank < n; ++rank) {
    const std::size_t begin = plan.bounds[rank], end = plan.bounds[rank + 1];
    const std::size_t all_if_root = rank == root ? count : 0;
    const auto& [loads, stores] = traces[rank];
    if (op == AllGather || op == Gather) {
      check_tiling(loads, begin, end);
    } else {
      check_tiling(loads, 0, reduces ? count : all_if_root);
    }
    if (op == ReduceScatter || op == Scatter) {
      check_tiling(stores, begin, end);
    } else {
      check_tiling(stores, 0, op == Reduce || op == Gather ? all_if_root : count);
    }
    for (const Value& value : stores) {
      const auto block_end = std::ranges::upper_bound(plan.bounds, value.offset);
      const auto owner = static_cast<std::size_t>(block_end - plan.bounds.begin() - 1);
      CHECK(value.offset + value.count <= *block_end);
      const bool from_root = op == Broadcast || op == Scatter;
      CHECK(value.terms == (reduces ? only(n) - 1 : only(from_root ? root : owner)));
    }
  }
  return traces;
}

class Sampler {
 public:
  explicit Sampler(unsigned seed) : random_(seed) {}

  std::size_t between(std::size_t low, std::size_t high) {
    return low + random_() % (high - low + 1);
  }

  // Draws the root, the block sizes, the lanes and the slots.
  void check(Operation op, std::size_t ranks, std::size_t count, std::size_t piece) {
    if (op == Barrier) count = 0;
    const std::size_t slots = between(2, 9);
    Plan plan{.operation = op,
              .bounds = even_bounds(count, ranks),
              .lanes = between(1, 4),
              .piece = piece,
              .burst = slots / 2};
    if (op == Reduce || op == Broadcast || op == Gather || op == Scatter) {
      plan.root = static_cast<int>(between(0, ranks - 1));
    }
    if (op == Reduce || op == Broadcast) {
      plan.bounds = root_bounds(count, ranks, plan.root);
    } else if (op != AllReduce && between(0, 1) == 1) {
      for (std::size_t rank = 1; rank < ranks; ++rank) plan.bounds[rank] = between(0, count);
      std::ranges::sort(plan.bounds);
    }
    Orders orders(plan.lanes, std::vector<int>(ranks));
    for (auto& order : orders) {
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, random_);
    }
    scenario(describe({.count = count, .root = plan.root, .operation = op}) +
             field("ranks", ranks) + field("lanes", plan.lanes) + field("piece", piece) +
             field("slots", slots));
    CHECK(plan.bounds.front() == 0 && plan.bounds.back() == count);
    simulate(plan, orders, slots);
  }

 private:
  std::mt19937_64 random_;
};

TEST("every small count is covered exactly once") {
  Sampler sampler(1);
  for (const Operation op : kOperations) {
    for (std::size_t ranks = 1; ranks <= 7; ++ranks) {
      for (std::size_t count = 0; count <= 4 * ranks + 1; ++count) {
        for (const std::size_t piece : {1u, 2u, 5u}) sampler.check(op, ranks, count, piece);
      }
    }
  }
}

TEST("many ranks and many bursts are covered exactly once") {
  Sampler sampler(2);
  for (const Operation op : kOperations) {
    for (int round = 0; round < 25; ++round) {
      const std::size_t ranks = sampler.between(2, 33), count = sampler.between(0, 1500);
      sampler.check(op, ranks, count, sampler.between(1, 40));
    }
  }
}

TEST("counts beyond 32 bits are covered exactly once") {
  Sampler sampler(3);
  for (const Operation op : kOperations) {
    for (const std::size_t ranks : {1u, 2u, 3u, 5u, 8u}) {
      for (const std::size_t bits : {31u, 32u, 33u, 40u, 60u}) {
        const std::size_t count = only(bits) + sampler.between(0, 1000);
        sampler.check(op, ranks, count, count / sampler.between(1, 100));
      }
    }
  }
}

TEST("a message of 97,569,536 bytes does not hang") {
  Sampler sampler(4);
  for (const std::size_t ranks : {2u, 3u, 4u, 5u, 8u}) {
    for (const std::size_t piece_bytes : {128u << 10, 512u << 10}) {
      sampler.check(AllReduce, ranks, 97'569'536 / 4, piece_bytes / 4);
    }
  }
}

TEST("two-way all-gather sends every half of each block") {
  constexpr std::size_t kRanks = 4, kBlock = 10;
  const Plan plan{.operation = AllGather,
                  .bounds = even_bounds(kRanks * kBlock, kRanks),
                  .lanes = 2,
                  .piece = kBlock};
  for (const Trace& trace : simulate(plan, {{0, 1, 2, 3}, {3, 2, 1, 0}}, 2)) {
    CHECK(trace.stores.size() == 2 * kRanks);
    for (const Value& value : trace.stores) CHECK(value.count == kBlock / 2);
  }
}

TEST("a woven all-reduce finishes its elements from first to last") {
  Sampler draw(8);
  for (int trial = 0; trial < 200; ++trial) {
    const std::size_t n = draw.between(2, 5), count = draw.between(1, 150);
    const Plan plan{AllReduce,          kNoRank, even_bounds(count, n), 1, draw.between(1, 7),
                    draw.between(1, 3), true};
    scenario(field("ranks", n) + field("count", count) + field("piece", plan.piece));
    std::vector<int> order(n);
    std::iota(order.begin(), order.end(), 0);
    std::vector<Trace> traces(n);
    run_lane(plan, 0, order, plan.burst + 1, traces);
    for (std::size_t rank = 0; rank < n; ++rank) {
      check_tiling(traces[rank].stores, 0, count);
      for (const Value& value : traces[rank].stores) CHECK(value.terms == only(n) - 1);
      Schedule schedule(plan, 0, order, order[rank]);
      std::size_t finished = 0;
      while (const auto step = schedule.next()) {
        finished = std::max(finished, step->finished);
        CHECK(step->offset >= finished);
        CHECK(step->offset + step->count <= finished + plan.burst * n * plan.piece);
      }
    }
  }
}

TEST("a link is never more than one piece short of a burst, until the last pieces") {
  for (const std::size_t n : {2u, 4u, 16u}) {
    const Plan plan{AllReduce, kNoRank, even_bounds(12 * n, n), 1, 1, 3};
    std::vector<int> order(n);
    std::iota(order.begin(), order.end(), 0);
    Schedule schedule(plan, 0, order, 1);
    std::size_t sent = 0, received = 0;
    while (const auto step = schedule.next()) {
      sent += step->send;
      received += step->receive;
      CHECK(sent - received <= 3);
      CHECK(sent - received >= 2 || received == 0 || sent == 12 * (2 * n - 2));
    }
  }
}

TEST("pieces shrink to make whole bursts, but not far") {
  const auto piece_for = [](std::size_t block) {
    Plan plan{AllReduce, kNoRank, even_bounds(4 * block, 4), 1, 4096, 2};
    fill_bursts(plan);
    return plan.piece;
  };
  CHECK(piece_for(4 * 4096) == 4096);
  CHECK(piece_for(3 * 4096) == 3072);
  CHECK(piece_for(4096) == 2048);
  CHECK(piece_for(1000) == 4096 && piece_for(0) == 4096);
}

TEST("even blocks differ by one element at most") {
  CHECK(even_bounds(11, 4) == std::vector<std::size_t>{0, 3, 6, 9, 11});
  CHECK(even_bounds(2, 3) == std::vector<std::size_t>{0, 1, 2, 2});
}

// Ranks take random turns through several calls, with no pause between them.
TEST("a cell is never overwritten while a rank has yet to read it") {
  Sampler draw(7);
  for (int trial = 0; trial < 500; ++trial) {
    const std::size_t n = draw.between(2, 7), burst = draw.between(1, 3);
    std::vector<int> order(n);
    std::iota(order.begin(), order.end(), 0);
    std::vector<Plan> plans;
    for (int call = 0; call < 4; ++call) {
      plans.push_back({AllReduce, kNoRank, even_bounds(draw.between(0, 60), n), 1, 2, burst});
    }
    std::vector<std::deque<Step>> steps(n);
    for (std::size_t rank = 0; rank < n; ++rank) {
      std::size_t bursts = 0;
      for (const Plan& plan : plans) {
        Schedule schedule(plan, 0, order, order[rank], bursts);
        bursts += schedule.bursts();
        while (const auto step = schedule.next()) steps[rank].push_back(*step);
      }
    }
    std::vector<std::deque<std::size_t>> inboxes(n);
    std::vector<bool> in_use(n * burst);
    while (!std::ranges::all_of(steps, &std::deque<Step>::empty)) {
      const std::size_t rank = draw.between(0, n - 1);
      for (auto turns = draw.between(1, 40); turns > 0 && !steps[rank].empty(); --turns) {
        const Step step = steps[rank].front();
        if (step.receive) {
          if (inboxes[rank].empty()) break;
          CHECK(inboxes[rank].front() == step.cell);
          inboxes[rank].pop_front();
        }
        if (step.count > 0) {
          CHECK(in_use.at(step.cell) == step.receive);
          in_use[step.cell] = step.send;
        }
        if (step.send) inboxes[(rank + 1) % n].push_back(step.cell);
        steps[rank].pop_front();
      }
    }
  }
}

}  // namespace
}  // namespace ring::test::schedule
