// One group's queue of calls, and the threads that drive it.
//
// One thread at a time is the driver and owns the engine. A thread that waits for a call drives if
// nobody else does, which spares blocking calls a thread switch. The progress thread starts with
// the first background call, and drives while nobody waits.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "engine.h"
#include "world.h"

namespace ring {

using Clock = std::chrono::steady_clock;

struct GroupConfig {
  std::string name;
  std::vector<Route> routes;  // by rank in the group; this rank's gives its name
  Layout layout;
  Token token{};
  double timeout = 0;  // seconds that a call may go without progress
};

class Work {
 public:
  // From then on the request's memory is no longer touched.
  bool done() const { return done_.load(); }

  // The sender, once a receive is done.
  int source() const { return request_.root; }

  // Once an average of gradients is done.
  const std::vector<Finding>& findings() const { return request_.gradient.value().findings; }

 private:
  friend class Communicator;

  Request request_;
  Call header_;
  std::unique_ptr<Task> task_;
  Clock::time_point last_progress_;
  // A posted message may rightly stand for ever, so its deadline starts with the first wait.
  mutable std::atomic<Clock::time_point> awaited_at_{};
  std::optional<Fault> fault_;
  std::atomic<bool> done_ = false;
};

class Communicator {
 public:
  Communicator(std::shared_ptr<World> world, const GroupConfig& config, Listeners listeners);
  ~Communicator();

  // Queues a call, or throws without queueing it. Unless `background`, the caller must wait next.
  std::shared_ptr<Work> submit(Request request, bool background);

  // False if `patience` ran out, or a signal arrived, first. Throws the work's fault.
  bool wait(const Work& work, Clock::duration patience);

  // Fails the world because this rank gave up on `work`, and returns once that is done.
  void abandon(const Work& work, const std::string& reason);

  // For waits outside the ring, as while `members` make a subgroup: throws if one is seen to be
  // gone. That fails the world, which is how the ranks beyond this one find out.
  void expect_alive(const std::vector<int>& members);

  // Fails unfinished calls and closes the links. The rest of the world goes on.
  void close();

  // True in a forked child, which has neither the links nor the threads.
  bool inherited() const { return generation_ != fork_generation(); }

 private:
  friend class World;
  using Lock = std::unique_lock<std::mutex>;

  void refuse_if_inherited() const;
  Fault local_fault(const std::string& what) const;
  void stop(const Fault& fault);
  void tear_down();
  void progress_loop();
  void drive(Lock& lock, const Work* awaited, Clock::time_point until);

  // The driver's, called without the lock.
  void run(const Work* awaited, Clock::time_point until);
  bool sweep();
  bool sleep(Clock::time_point until);
  Clock::time_point check_deadlines(Clock::time_point now);

  const std::shared_ptr<World> world_;
  const Caller caller_;
  const int rank_;
  const int ranks_;
  const double timeout_;
  const std::uint64_t generation_ = fork_generation();

  std::mutex mutex_;
  std::condition_variable changed_;  // a call finished, or the driver left
  std::condition_variable wanted_;   // the progress thread has something to do
  std::vector<std::shared_ptr<Work>> submitted_;
  std::uint64_t sequence_ = 0;
  std::size_t unfinished_ = 0;
  bool driven_ = false;
  std::optional<Fault> fault_;
  std::optional<Alarm> alarm_;
  std::atomic<bool> news_ = false;  // a submission or a fault that the driver has not seen
  std::thread progress_thread_;

  std::unique_ptr<Switchboard> switchboard_;
  std::unique_ptr<Engine> engine_;
  std::deque<std::shared_ptr<Work>> collectives_;  // only the first is running
  std::vector<std::shared_ptr<Work>> running_;     // that one, and every message
  Waits waits_;
};

}  // namespace ring
