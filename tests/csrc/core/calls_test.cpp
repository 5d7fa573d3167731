// Every operation of a communicator, against a plain computation.
#include <bit>
#include <cmath>
#include <deque>

#include "ranks.h"

namespace ring::test::calls {
namespace {

using enum Operation;

// Empty, fewer than ranks, each side of the short path's limit and of a piece, and many bursts.
constexpr std::size_t kCounts[] = {0, 1, 4, 7, 16, 17, 25, 203};

// One span; spans shorter than a piece; and spans that hold some pieces whole and cut others.
constexpr std::size_t kRuns[] = {SIZE_MAX, 3, 37};

Values sum_of(std::size_t ranks, std::size_t count) {
  Values sum(count);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const Values terms = values_of(rank, count);
    for (std::size_t index = 0; index < count; ++index) sum[index] += terms[index];
  }
  return sum;
}

// One rank's view of one round of calls.
struct Round {
  Group& group;
  std::size_t ranks, rank, count, run, root;

  bool is_root() const { return rank == root; }

  Request request(Operation op) const {
    const bool reduces = op == AllReduce || op == Reduce || op == ReduceScatter;
    const bool rooted = op == Reduce || op == Broadcast || op == Gather || op == Scatter;
    Request made{op, DType::Int32, reduces ? Reduction::Sum : Reduction::None,
                 rooted ? static_cast<int>(root) : kNoRank};
    for (std::size_t owner = 0; owner < ranks; ++owner) made.blocks.push_back(4 * block(owner));
    return made;
  }

  // Blocks are equal for an even count. For an odd one they differ, and some are empty.
  std::size_t block(std::size_t owner) const {
    return count % 2 == 0 ? count : count * ((owner + root) % 3) / 2;
  }

  std::size_t offset(std::size_t owner) const {
    return owner == 0 ? 0 : offset(owner - 1) + block(owner - 1);
  }

  Values own_part(const Values& whole) const {
    return {whole.data() + offset(rank), whole.data() + offset(rank + 1)};
  }

  void check(Operation op, const Values& given, const Values& expected) const {
    Tensor input(given, run), output(Values(expected.size(), -1), run == 3 ? 5 : run);
    Request call = request(op);
    call.input = input.spans();
    call.output = output.spans();
    group.call(rank, call);
    verify(op, output.values() == expected && input.values() == given);
  }

  void check_in_place(Operation op, const Values& given, const Values& expected) const {
    Tensor data(given, run);
    Request call = request(op);
    call.output = data.spans();
    if (op == Reduce) call.input = call.output;
    group.call(rank, call);
    verify(op, data.values() == expected);
  }

  void verify(Operation op, bool right) const {
    if (right) return;
    fail("wrong " + describe({.count = count, .operation = op}) + field("rank", rank) +
         field("run", run) + field("root", root));
  }
};

void each_round(const std::function<void(const Round&)>& body) {
  each_shape({1, 2, 3, 5}, {1, 2}, [&](Shape shape) {
    if (shape.ranks == 3) shape.geometry.slots = 5;
    Group group(shape);
    in_threads(shape.ranks, [&](std::size_t rank) {
      std::size_t turn = 0;
      for (const std::size_t count : kCounts) {
        for (const std::size_t run : kRuns) {
          body({group, shape.ranks, rank, count, run, turn++ % shape.ranks});
        }
      }
    });
  });
}

TEST("all-reduce, reduce and broadcast") {
  each_round([](const Round& round) {
    const Values own = values_of(round.rank, round.count), sum = sum_of(round.ranks, round.count);
    round.check_in_place(AllReduce, own, sum);
    round.check(Reduce, own, round.is_root() ? sum : Values());
    round.check_in_place(Reduce, own, round.is_root() ? sum : own);
    round.check_in_place(Broadcast, own, values_of(round.root, round.count));
  });
}

TEST("reduce-scatter, all-gather, gather and scatter") {
  each_round([](const Round& round) {
    const std::size_t total = round.offset(round.ranks);
    const Values whole = values_of(9, total), part = round.own_part(whole);
    round.check(ReduceScatter, values_of(round.rank, total),
                round.own_part(sum_of(round.ranks, total)));
    round.check(AllGather, part, whole);
    round.check(Gather, part, round.is_root() ? whole : Values());
    round.check(Scatter, round.is_root() ? whole : Values(), part);
  });
}

TEST("reduce-scatter and all-gather in place make an all-reduce") {
  each_round([](const Round& round) {
    if (round.run != SIZE_MAX) return;
    const std::size_t total = round.offset(round.ranks);
    Tensor data(values_of(round.rank, total));
    Request scatter = round.request(ReduceScatter), gather = round.request(AllGather);
    scatter.input = gather.output = data.spans();
    scatter.output = gather.input = {
        data.spans()[0].subspan(4 * round.offset(round.rank), 4 * round.block(round.rank))};
    round.group.call(round.rank, scatter);
    round.group.call(round.rank, gather);
    round.verify(ReduceScatter, data.values() == sum_of(round.ranks, total));
  });
}

TEST("all-to-all, with a size for each pair") {
  each_round([](const Round& round) {
    if (round.run != SIZE_MAX) return;
    const auto part = [&](std::size_t from, std::size_t to) {
      return values_of(from * round.ranks + to, round.count * ((from + 2 * to + 1) % 3));
    };
    std::deque<Tensor> inputs, outputs;
    Request call = round.request(AllToAll);
    for (std::size_t peer = 0; peer < round.ranks; ++peer) {
      call.input.push_back(inputs.emplace_back(part(round.rank, peer)).spans()[0]);
      call.output.push_back(outputs.emplace_back(Values(part(peer, round.rank).size())).spans()[0]);
    }
    round.group.call(round.rank, call);
    for (std::size_t peer = 0; peer < round.ranks; ++peer) {
      round.verify(AllToAll, outputs[peer].values() == part(peer, round.rank));
    }
  });
}

TEST("a float average has the same bits on every rank and in every run") {
  const auto term = [](std::int32_t value) { return static_cast<float>(value) / 7; };
  each_shape({3, 5}, {1, 2}, [&](Shape shape) {
    Group group(shape);
    for (const std::size_t count : {5u, 203u}) {
      std::vector<Values> results(2 * shape.ranks);
      in_threads(shape.ranks, [&](std::size_t rank) {
        Values terms = values_of(rank, count);
        for (auto& value : terms) value = std::bit_cast<std::int32_t>(term(value));
        for (const std::size_t rerun : {0u, 1u}) {
          Tensor data(terms, 37);
          Request call = all_reduce(data);
          call.dtype = DType::Float32;
          call.reduction = Reduction::Avg;
          group.call(rank, call);
          results[2 * rank + rerun] = data.values();
        }
      });
      for (const Values& result : results) CHECK(result == results[0]);
      const Values sum = sum_of(shape.ranks, count);
      for (std::size_t index = 0; index < count; ++index) {
        const float mean = term(sum[index]) / static_cast<float>(shape.ranks);
        CHECK(std::abs(std::bit_cast<float>(results[0][index]) - mean) <= 1e-5f * mean);
      }
    }
  });
}

TEST("a rank may exit as soon as its call is done") {
  each_shape({2, 3}, {1, 2}, [](Shape shape) {
    // Pieces that fill the sockets, and that TCP borrows and receives in place.
    shape.geometry = {.piece_bytes = 64 << 10, .slots = 4, .small_bytes = 96};
    for (const std::size_t count : {1u, 100'003u}) {
      Group group(shape);
      const Values sum = sum_of(shape.ranks, count);
      in_threads(shape.ranks, [&](std::size_t rank) {
        Tensor data(values_of(rank, count));
        group.call(rank, all_reduce(data));
        group[rank].close();
        CHECK(data.values() == sum);
      });
    }
  });
}

TEST("a barrier holds every rank until the last arrives") {
  each_shape({2, 3, 5}, {1, 2}, [](Shape shape) {
    Group group(shape);
    std::vector<std::shared_ptr<Work>> works(shape.ranks);
    for (std::size_t rank = 1; rank < shape.ranks; ++rank) works[rank] = group.start(rank, {});
    CHECK(!group[1].wait(*works[1], std::chrono::milliseconds(10)));
    for (std::size_t rank = 1; rank < shape.ranks; ++rank) CHECK(!works[rank]->done());
    works[0] = group.start(0, {});
    for (std::size_t rank = 0; rank < shape.ranks; ++rank) group.finish(rank, works[rank]);
  });
}

TEST("background calls finish with nobody waiting, and in order with blocking ones") {
  each_shape({1, 2, 3, 5}, {1, 2}, [](Shape shape) {
    Group group(shape);
    in_threads(shape.ranks, [&](std::size_t rank) {
      std::deque<Tensor> tensors;
      std::vector<std::shared_ptr<Work>> works;
      for (const std::size_t count : kCounts) {
        const Request call = all_reduce(tensors.emplace_back(values_of(rank, count), 37));
        if ((count + rank) % 3 == 0) {
          group.call(rank, call);
          for (const auto& work : works) CHECK(work->done());
        } else {
          works.push_back(group.start(rank, call));
        }
      }
      for (const auto& work : works) eventually([&] { return work->done(); });
      for (std::size_t index = 0; index < tensors.size(); ++index) {
        CHECK(tensors[index].values() == sum_of(shape.ranks, kCounts[index]));
      }
    });
  });
}

TEST("queued small calls send before their turn, unless they read an earlier one's result") {
  Shape shape{Transport::Tcp, 3};
  shape.geometry.slots = 4;
  shape.shortcut_bytes = 64;
  std::deque<Tensor> first, second;
  Group group(shape);
  in_threads(3, [&](std::size_t rank) { group.call(rank, {}); });
  const auto request = [&](std::size_t rank, std::size_t call) {
    return all_reduce(call == 0 ? first[rank] : second[rank]);
  };
  std::vector<std::shared_ptr<Work>> works[3];
  for (std::size_t rank = 0; rank < 3; ++rank) {
    first.emplace_back(values_of(rank, 4));
    second.emplace_back(values_of(rank, 5));
    for (std::size_t call = 0; call < 3; ++call) {
      works[rank].push_back(group[rank].submit(request(rank, call), false));
    }
  }
  // Only a rank that waits moves its calls. These two never see their first one end.
  for (const std::size_t rank : {1u, 2u}) {
    for (int sweep = 0; sweep < 3; ++sweep) CHECK(!group[rank].wait(*works[rank][0], {}));
  }
  group.finish(0, works[0][1]);
  CHECK(first[0].values() == sum_of(3, 4) && second[0].values() == sum_of(3, 5));
  in_threads(3, [&](std::size_t rank) { group.finish(rank, works[rank][2]); });
  Values thrice = sum_of(3, 5);
  for (auto& value : thrice) value *= 3;
  for (const Tensor& tensor : second) CHECK(tensor.values() == thrice);
}

TEST("messages go round a ring while another thread runs collectives") {
  each_shape({2, 3, 5}, {1}, [](Shape shape) {
    const std::size_t n = shape.ranks;
    Group group(shape);
    in_threads(2 * n, [&](std::size_t thread) {
      const std::size_t rank = thread % n, previous = (rank + n - 1) % n;
      for (const std::size_t count : kCounts) {
        Tensor own(values_of(rank, count), 3), got(Values(count), 37);
        if (thread < n) {
          group.call(rank, all_reduce(own));
          CHECK(own.values() == sum_of(n, count));
        } else {
          const auto sent = group.start(rank, send(own, (rank + 1) % n));
          group.call(rank, receive(got, static_cast<int>(previous)));
          group.finish(rank, sent);
          CHECK(got.values() == values_of(previous, count));
        }
      }
    });
  });
}

TEST("tags are received in any order, and one tag in the order sent") {
  each_shape({2}, {1}, [](Shape shape) {
    // More offers than a link has slots. Messages 2k and 2k + 1 share tag k.
    constexpr std::size_t kMessages = 24, kCount = 50;
    std::deque<Tensor> sent;
    Group group(shape);
    std::vector<std::shared_ptr<Work>> works;
    for (std::size_t index = 0; index < kMessages; ++index) {
      Tensor& data = sent.emplace_back(values_of(index, kCount));
      works.push_back(group.start(0, send(data, 1, static_cast<int>(index / 2))));
    }
    for (std::size_t tag = kMessages / 2; tag-- > 0;) {
      for (const std::size_t index : {2 * tag, 2 * tag + 1}) {
        Tensor got{Values(kCount)};
        group.call(1, receive(got, 0, static_cast<int>(tag)));
        CHECK(got.values() == values_of(index, kCount));
      }
    }
    for (const auto& work : works) group.finish(0, work);
  });
}

TEST("a receive from any source names its sender, and outlasts those that have left") {
  each_shape({2, 5}, {1}, [](Shape shape) {
    Group group(shape);
    std::set<int> sources;
    in_threads(shape.ranks, [&](std::size_t rank) {
      Tensor data(values_of(rank, 50));
      if (rank != 0) {
        group.call(rank, send(data, 0));
        return group[rank].close();
      }
      for (std::size_t message = 1; message < shape.ranks; ++message) {
        const auto work = group[0].submit(receive(data, kNoRank), false);
        group.finish(0, work);
        CHECK(data.values() == values_of(static_cast<std::size_t>(work->source()), 50));
        sources.insert(work->source());
      }
    });
    CHECK(sources.size() == shape.ranks - 1);
  });
}

}  // namespace
}  // namespace ring::test::calls
