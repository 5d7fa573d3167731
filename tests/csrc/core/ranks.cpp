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

std::pair<Socket, Socket> connected(Transport transport) {
  const bool tcp = transport == Transport::Tcp;
  const std::string name = unique_name();
  const Listener listener = tcp ? Listener::tcp(kLoopback) : Listener::local(name);
  Socket dialled =
      tcp ? Socket::connect_tcp(kLoopback, listener.port()) : Socket::connect_local(name);
  Socket accepted;
  eventually([&] { return static_cast<bool>(accepted = listener.accept()); });
  return {std::move(dialled), std::move(accepted)};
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
  for (const std::size_t rank_count : ranks) {
    scenario("shortcuts" + field("ranks", rank_count));
    Shape shape{Transport::Tcp, rank_count, std::max(lanes)};
    shape.shortcut_bytes = 400;
    body(shape);
  }
}

namespace {

// Each rank's routes, for worlds that are yet to be opened.
std::vector<std::vector<Route>> routes_of(const Shape& shape, const std::vector<std::string>& names,
                                          const std::vector<Listener>& listeners) {
  std::vector<std::vector<Route>> routes(shape.ranks);
  for (std::size_t rank = 0; rank < shape.ranks; ++rank) {
    for (std::size_t peer = 0; peer < shape.ranks; ++peer) {
      const Transport transport = shape.between(rank, peer);
      routes[rank].push_back(
          {{static_cast<int>(peer), "here"},
           transport,
           transport == Transport::Tcp
               ? std::vector(shape.cables, Path{kLoopback, listeners[peer].port()})
               : std::vector{Path{names[peer]}}});
    }
  }
  return routes;
}

}  // namespace

Group::Group(const Shape& shape, const Group* sibling) {
  std::vector<int> order(shape.ranks);
  std::iota(order.begin(), order.end(), 0);
  if (sibling) {
    worlds_ = sibling->worlds_;
    routes_ = sibling->routes_;
  } else {
    std::vector<std::string> names;
    std::vector<Listener> locals, remotes;
    for (std::size_t rank = 0; rank < shape.ranks; ++rank) {
      locals.push_back(Listener::local(names.emplace_back(unique_name())));
      remotes.push_back(Listener::tcp(kLoopback));
    }
    routes_ = routes_of(shape, names, remotes);
    for (std::size_t rank = 0; rank < shape.ranks; ++rank) {
      World& world = *worlds_.emplace_back(std::make_shared<World>());
      if (shape.ranks == 1) break;
      world.open({static_cast<int>(rank), routes_[rank], order, kPatience}, Token{1}, "");
      world.listen(std::move(locals[rank]), 0);
      world.listen(std::move(remotes[rank]), 0);
    }
  }

  static std::atomic<std::uint64_t> groups = 0;
  GroupConfig config{"the test group",
                     {},
                     {0, {order}, shape.hosts, shape.geometry, shape.shortcut_bytes, shape.radix},
                     ++groups,
                     shape.timeout};
  if (shape.lanes == 2) config.layout.lanes.emplace_back(order.rbegin(), order.rend());
  for (std::size_t rank = 0; rank < shape.ranks; ++rank, ++config.layout.rank) {
    config.routes = routes_[rank];
    ranks_.push_back(std::make_unique<Communicator>(worlds_[rank], config));
  }
}

// Together, as each lingers until the next has acknowledged its last pieces.
Group::~Group() {
  in_threads(ranks_.size(), [&](std::size_t rank) { ranks_[rank]->close(); });
}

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
