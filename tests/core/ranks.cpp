#include "ranks.h"

#include <numeric>
#include <random>

namespace ring::test {

constexpr std::chrono::seconds kPatience(kPatienceSeconds);

std::string unique_name() {
  std::random_device random;
  return "ring-test" + field("a", random()) + field("b", random());
}

void eventually(const std::function<bool()>& condition, Place place) {
  const auto deadline = Clock::now() + kPatience;
  while (!condition()) {
    if (Clock::now() > deadline) fail("the condition never held", place);
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void in_threads(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::exception_ptr first;
  std::atomic_flag failed;
  std::vector<std::thread> threads;
  for (std::size_t index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      try {
        body(index);
      } catch (...) {
        if (!failed.test_and_set()) first = std::current_exception();
      }
    });
  }
  for (auto& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

Values values_of(std::size_t seed, std::size_t count) {
  Values values(count);
  for (std::size_t index = 0; index < count; ++index) {
    values[index] =
        static_cast<std::int32_t>((seed * 100'003 + index + 1) * 0x9e3779b1 % 9'999'991);
  }
  return values;
}

Tensor::Tensor(const Values& values, std::size_t run) : runs_(1) {
  for (const std::int32_t value : values) {
    if (runs_.back().size() == run) runs_.resize(runs_.size() + 2);  // with an empty one between
    runs_.back().push_back(value);
  }
  for (Values& part : runs_) part.shrink_to_fit();
}

std::vector<Span> Tensor::spans() {
  std::vector<Span> spans;
  for (Values& run : runs_) spans.push_back(std::as_writable_bytes(std::span(run)));
  return spans;
}

Values Tensor::values() const {
  Values all;
  for (const Values& run : runs_) all.insert(all.end(), run.begin(), run.end());
  return all;
}

Request all_reduce(Tensor& data) {
  return {Operation::AllReduce, DType::Int32, Reduction::Sum, kNoRank, 0, {}, data.spans()};
}

Request send(Tensor& data, std::size_t to, int tag) {
  return {Operation::Send, DType::Int32, Reduction::None, static_cast<int>(to), tag, data.spans()};
}

Request receive(Tensor& data, int from, int tag) {
  return {Operation::Receive, DType::Int32, Reduction::None, from, tag, {}, data.spans()};
}

void each_shape(std::initializer_list<std::size_t> ranks, std::initializer_list<std::size_t> lanes,
                const std::function<void(Shape)>& body) {
  for (const Transport transport : {Transport::Shm, Transport::Tcp}) {
    for (const std::size_t rank_count : ranks) {
      for (const std::size_t lane_count : lanes) {
        scenario((transport == Transport::Shm ? "shm" : "tcp") + field("ranks", rank_count) +
                 field("lanes", lane_count));
        body({transport, rank_count, lane_count});
      }
    }
  }
}

Group::Group(const Shape& shape, const Group* sibling) {
  GroupConfig config{
      "the test group", {}, {0, {}, shape.hosts, shape.geometry}, Token{1}, shape.timeout};
  std::vector<Listeners> listeners;
  std::vector<std::string> names;
  std::vector<int> ports;
  for (std::size_t rank = 0; rank < shape.ranks; ++rank) {
    listeners.emplace_back(names.emplace_back(unique_name()), kLoopback);
    ports.push_back(listeners.back().tcp.port());
    worlds_.push_back(sibling ? sibling->worlds_[rank] : std::make_shared<World>());
  }
  std::vector<int> order(shape.ranks);
  std::iota(order.begin(), order.end(), 0);
  config.layout.lanes.push_back(order);
  if (shape.lanes == 2) config.layout.lanes.emplace_back(order.rbegin(), order.rend());
  for (std::size_t rank = 0; rank < shape.ranks; ++rank, ++config.layout.rank) {
    config.routes.clear();
    for (std::size_t peer = 0; peer < shape.ranks; ++peer) {
      const bool tcp = shape.between(rank, peer) == Transport::Tcp;
      config.routes.push_back({{static_cast<int>(peer), "here"},
                               shape.between(rank, peer),
                               tcp ? kLoopback : names[peer],
                               ports[peer]});
    }
    ranks_.push_back(
        std::make_unique<Communicator>(worlds_[rank], config, std::move(listeners[rank])));
  }
}

Group::~Group() = default;

std::shared_ptr<Work> Group::start(std::size_t rank, Request request) {
  return ranks_[rank]->submit(std::move(request), true);
}

void Group::finish(std::size_t rank, const std::shared_ptr<Work>& work) {
  // One long wait: short ones would hide a missed wake-up.
  if (ranks_[rank]->wait(*work, kPatience / 2)) return;
  ranks_[rank]->abandon(*work, "the test gave up");
  fail("a call hung on" + field("rank", rank));
}

void Group::call(std::size_t rank, Request request) {
  finish(rank, ranks_[rank]->submit(std::move(request), false));
}

}  // namespace ring::test
