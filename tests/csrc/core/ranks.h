// Ranks as threads of this process, linked by local sockets and loopback.
#pragma once

#include <functional>

#include "check.h"
#include "group/communicator.h"

namespace ring::test {

inline constexpr char kLoopback[] = "127.0.0.1";

// Reached only by a test that has already failed.
inline constexpr int kPatienceSeconds = 60;

// For a local socket.
std::string unique_name();

void eventually(const std::function<bool()>& condition, Place place = Place::current());

// Joins them all, and throws the first failure.
void in_threads(std::size_t count, const std::function<void(std::size_t)>& body);

// Both ends of a new connection.
std::pair<Socket, Socket> connected(Transport transport);

using Values = std::vector<std::int32_t>;

// Different for every seed and index.
Values values_of(std::size_t seed, std::size_t count);

// Values in runs of `run`, each allocated alone so that AddressSanitizer sees an overrun.
class Tensor {
 public:
  explicit Tensor(const Values& values, std::size_t run = SIZE_MAX);

  std::vector<Span> spans();
  Values values() const;

 private:
  std::vector<Values> runs_;
};

Request all_reduce(Tensor& data);
Request send(Tensor& data, std::size_t to, int tag = 0);
Request receive(Tensor& data, int from, int tag = 0);

struct Shape {
  Transport transport;
  std::size_t ranks;
  std::size_t lanes = 1;
  // Tiny, so that small inputs cross every boundary.
  Geometry geometry{.piece_bytes = 64, .slots = 2, .small_bytes = 96};
  double timeout = kPatienceSeconds;
  Hosts hosts{};
  std::vector<int> machines{};  // by rank; if given, ranks of one machine share memory
  std::size_t cables = 1;
  std::size_t shortcut_bytes = 0;
  std::size_t radix = 3;  // so that few ranks take several rounds

  Transport between(std::size_t a, std::size_t b) const {
    return !machines.empty() && machines[a] == machines[b] ? Transport::Shm : transport;
  }
};

// Every transport with each of these numbers of ranks and lanes, and then TCP with shortcuts.
void each_shape(std::initializer_list<std::size_t> ranks, std::initializer_list<std::size_t> lanes,
                const std::function<void(Shape)>& body);

class Group {
 public:
  // Each rank has a world of its own, as a process would. A sibling shares its worlds and routes.
  explicit Group(const Shape& shape, const Group* sibling = nullptr);
  ~Group();

  Communicator& operator[](std::size_t rank) { return *ranks_[rank]; }
  World& world(std::size_t rank) { return *worlds_[rank]; }

  // Queues a call for the progress thread. Its tensors must outlive it, or the group.
  std::shared_ptr<Work> start(std::size_t rank, Request request);
  void finish(std::size_t rank, const std::shared_ptr<Work>& work);

  // Makes a blocking call.
  void call(std::size_t rank, Request request);

 private:
  std::vector<std::vector<Route>> routes_;
  std::vector<std::shared_ptr<World>> worlds_;
  std::vector<std::unique_ptr<Communicator>> ranks_;
};

}  // namespace ring::test
