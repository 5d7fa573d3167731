// What a communicator does when a call cannot succeed.
#include <algorithm>
#include <stdexcept>

#include "ranks.h"

namespace ring::test::faults {
namespace {

using enum Fault::Kind;
using namespace std::chrono_literals;

bool mentions(const std::exception& error, const char* text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

Fault fault_of(Group& group, std::size_t rank, const Request& request) {
  return thrown<Fault>([&] { group.call(rank, request); });
}

Fault fault_of(Group& group, std::size_t rank, const std::shared_ptr<Work>& work) {
  return thrown<Fault>([&] { group.finish(rank, work); });
}

void barrier(Group& group, std::size_t ranks) {
  in_threads(ranks, [&](std::size_t rank) { group.call(rank, {}); });
}

// The last rank makes `odd` and the others `usual`. All raise the same.
void check_mismatch(const Shape& shape, const std::function<Request(Tensor&)>& usual,
                    const std::function<Request(Tensor&)>& odd, const char* text) {
  Group group(shape);
  std::vector<std::optional<Fault>> faults(shape.ranks);
  in_threads(shape.ranks, [&](std::size_t rank) {
    Tensor data(values_of(rank, 100));
    faults[rank] = fault_of(group, rank, rank + 1 == shape.ranks ? odd(data) : usual(data));
  });
  CHECK(faults[0]->kind == Mismatch && mentions(*faults[0], text));
  CHECK(faults[0]->ranks == (shape.ranks == 2 ? std::vector{0, 1} : std::vector{2}));
  CHECK(faults == std::vector(shape.ranks, faults[0]));
}

TEST("ranks that disagree on a collective all fail") {
  const auto altered = [](std::function<void(Request&)> change) {
    return [change](Tensor& data) {
      Request request = all_reduce(data);
      change(request);
      return request;
    };
  };
  const auto shortened = [&](std::size_t count) {
    return altered([count](Request& call) { call.output = {call.output[0].first(4 * count)}; });
  };
  const auto broadcast = [&](int root) {
    return altered([root](Request& call) {
      call = {Operation::Broadcast, call.dtype, Reduction::None, root, 0, {}, call.output};
    });
  };
  const auto split = altered(
      [](Request& call) { call.output = {call.output[0].first(40), call.output[0].subspan(40)}; });
  each_shape({2, 3}, {1, 2}, [&](Shape shape) {
    const auto against_all_reduce = [&](const auto& odd, const char* text) {
      check_mismatch(shape, all_reduce, odd, text);
    };
    against_all_reduce(shortened(99), "all_reduce(sum, int32 x 99)");
    against_all_reduce(shortened(1), "int32 x 1)");  // the short path against the long one
    against_all_reduce(shortened(0), "int32 x 0)");
    against_all_reduce(altered([](Request& call) { call.dtype = DType::Float32; }), "float32");
    against_all_reduce(altered([](Request& call) { call.reduction = Reduction::Max; }), "max");
    against_all_reduce(altered([](Request& call) { call = {}; }), "barrier()");
    against_all_reduce(split, "tensors of other sizes");
    against_all_reduce(broadcast(0), "broadcast(root 0");
    check_mismatch(shape, broadcast(0), broadcast(1), "broadcast(root 1");
  });
}

TEST("a receive of the wrong size fails both ranks, and writes nothing") {
  each_shape({2}, {1}, [](Shape shape) {
    Tensor sent(values_of(0, 20)), got{Values(19)};
    Group group(shape);
    const auto work = group.start(0, send(sent, 1, 7));
    const Fault fault = fault_of(group, 1, receive(got, 0, 7));
    CHECK(fault.kind == Mismatch && mentions(fault, "send(tag 7, int32 x 20)"));
    CHECK(fault_of(group, 0, work) == fault);
    CHECK(got.values() == Values(19));
  });
}

TEST("a bad argument is refused, and the group goes on") {
  each_shape({2}, {1}, [](Shape shape) {
    Tensor data(values_of(0, 8));
    Group group(shape);
    const Span all = data.spans()[0];
    const auto refuses = [&](const Request& request, const char* text) {
      return mentions(thrown<std::invalid_argument>([&] { group.start(0, request); }), text);
    };
    using enum Operation;
    constexpr DType kInt = DType::Int32;
    CHECK(refuses(send(data, 0), "itself"));
    CHECK(refuses(send(data, 2), "rank 2 is not in this group"));
    CHECK(refuses({.operation = Broadcast, .output = {all}}, "rank -1 is not in this group"));
    CHECK(refuses({AllReduce, kInt, Reduction::Avg}, "no avg of int32"));
    CHECK(refuses({.operation = AllReduce, .dtype = kInt, .output = {all.first(3)}}, "whole"));
    CHECK(refuses({.operation = AllReduce, .output = {all, all.last(4)}}, "share memory"));
    CHECK(refuses({.operation = AllGather, .blocks = {4}}, "one tensor for each rank"));
    CHECK(refuses({.operation = AllGather, .output = {all}, .blocks = {16, 16}}, "its part"));
    CHECK(refuses({.operation = AllGather, .output = {all}, .blocks = {0, 16}}, "together"));
    CHECK(refuses({.operation = AllToAll, .input = {all}, .output = {all}}, "for each rank"));
    barrier(group, 2);
  });
}

TEST("a call that nobody joins times out, naming the rank awaited, and the fault sticks") {
  each_shape({2}, {1, 2}, [](Shape shape) {
    shape.timeout = 0.02;
    Group group(shape);
    Tensor data(values_of(0, 100));
    const Fault fault = fault_of(group, 0, all_reduce(data));
    CHECK(fault.kind == Timeout && fault.ranks == std::vector{1});
    CHECK(mentions(fault_of(group, 0, Request{}), fault.what()));
  });
}

TEST("a call's own timeout replaces the group's") {
  each_shape({3}, {1}, [](Shape shape) {
    Tensor data(values_of(0, 100));
    for (Request request : {send(data, 2), receive(data, 2), receive(data, kNoRank)}) {
      Group group(shape);
      request.timeout = 0.02;
      const Fault fault = fault_of(group, 0, group.start(0, request));
      CHECK(fault.kind == Timeout);
      CHECK(fault.ranks == (request.root == 2 ? std::vector{2} : std::vector{1, 2}));
    }
  });
}

TEST("a peer that closes fails every other rank, whenever it does so") {
  each_shape({2, 5}, {2}, [](Shape shape) {
    for (const bool used : {false, true}) {
      for (const bool closes_first : {false, true}) {
        Group group(shape);
        if (used) barrier(group, shape.ranks);
        if (closes_first) group[0].close();
        std::vector<std::shared_ptr<Work>> works(shape.ranks);
        std::vector<std::optional<Fault>> faults(shape.ranks);
        for (std::size_t rank = 1; rank < shape.ranks; ++rank) {
          try {
            works[rank] = group.start(rank, {});
          } catch (const Fault& fault) {
            faults[rank] = fault;  // an earlier rank's call has ended the world
          }
        }
        if (!closes_first) CHECK(!group[1].wait(*works[1], 5ms));
        group[0].close();
        for (std::size_t rank = 1; rank < shape.ranks; ++rank) {
          const Fault fault = faults[rank] ? *faults[rank] : fault_of(group, rank, works[rank]);
          CHECK(fault.kind == PeerLost && fault.ranks == std::vector{0});
        }
      }
    }
  });
}

TEST("a peer that closes fails the messages to and from it") {
  each_shape({2}, {1}, [](Shape shape) {
    Tensor data(values_of(0, 100)), other(values_of(1, 100));
    for (const Request& request : {send(data, 1), receive(data, 1), receive(data, kNoRank)}) {
      for (const bool used : {false, true}) {
        for (const bool closes_first : {false, true}) {
          Group group(shape);
          if (used) {
            const auto sent = group.start(1, send(other, 0));
            group.call(0, receive(data, 1));
            group.finish(1, sent);
          }
          if (closes_first) group[1].close();
          const auto work = group.start(0, request);
          if (!closes_first) CHECK(!group[0].wait(*work, 5ms));
          group[1].close();
          const Fault fault = fault_of(group, 0, work);
          CHECK(fault.kind == PeerLost && fault.ranks == std::vector{1});
        }
      }
    }
  });
}

TEST("an abandoned call frees its memory at once, and fails the peers") {
  each_shape({2}, {1, 2}, [](Shape shape) {
    Group group(shape);
    auto data = std::make_unique<Tensor>(values_of(0, 1000));
    const auto work = group.start(0, all_reduce(*data));
    CHECK(!group[0].wait(*work, 5ms));
    group[0].abandon(*work, "it lost interest");
    CHECK(work->done());
    data.reset();
    const Fault fault = fault_of(group, 0, work);
    CHECK(fault.kind == Local && mentions(fault, "it lost interest"));
    Tensor late(values_of(1, 1000));
    CHECK(fault_of(group, 1, all_reduce(late)).kind == PeerLost);
  });
}

TEST("a fault reaches the other groups of its world, and no other world") {
  each_shape({2}, {1}, [](Shape shape) {
    Group first(shape), sibling(shape, &first), unrelated(shape);
    const auto pending = sibling.start(0, {});
    const Fault fault = fault_of(first, 0, Request{.timeout = 0.02});
    CHECK(fault.kind == Timeout);
    CHECK(mentions(fault_of(sibling, 0, pending), fault.what()));
    CHECK(mentions(thrown<Fault>([&] { first.world(0).check(); }), fault.what()));
    CHECK(mentions(thrown<Fault>([&] { Group late(shape, &first); }), fault.what()));
    Tensor data(values_of(1, 100));
    CHECK(fault_of(sibling, 1, receive(data, 0)) == fault);
    barrier(unrelated, 2);
  });
}

TEST("closing a group fails its calls in flight, and spares its world") {
  each_shape({2}, {1, 2}, [](Shape shape) {
    Tensor first(values_of(0, 100)), second(values_of(1, 100)), third(values_of(2, 100));
    Group group(shape), sibling(shape, &group);
    const std::shared_ptr<Work> works[] = {group.start(0, all_reduce(first)),
                                           group.start(0, all_reduce(second)),
                                           group.start(0, receive(third, 1))};
    in_threads(4, [&](std::size_t thread) {
      if (thread < 3) return CHECK(fault_of(group, 0, works[thread]).kind == Local);
      CHECK(!group[0].wait(*works[0], 5ms));
      group[0].close();
      for (const auto& work : works) CHECK(work->done());
    });
    CHECK(mentions(fault_of(group, 0, Request{}), "has destroyed"));
    barrier(sibling, 2);
  });
}

TEST("ranks may close in the middle of a stream of calls") {
  each_shape({3}, {1, 2}, [](Shape shape) {
    Group group(shape);
    std::atomic<int> calls = 0;
    in_threads(4, [&](std::size_t rank) {
      if (rank == 3) {
        eventually([&] { return calls > 10; });
        return group[1].close();
      }
      Tensor data(values_of(rank, 500));
      const auto fault = thrown<Fault>([&] {
        for (;; ++calls) group.call(rank, all_reduce(data));
      });
      CHECK(fault.kind == (rank == 1 ? Local : PeerLost));
    });
  });
}

}  // namespace
}  // namespace ring::test::faults
