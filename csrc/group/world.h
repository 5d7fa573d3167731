// The default group and its subgroups. The first fault in any of them ends them all, on every rank.
//
// Its thread makes connections, keeps watch, and tends the links of groups that nobody drives. It
// never takes the GIL, so a rank that is busy in Python still counts as alive.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "group/recorder.h"
#include "health/monitor.h"
#include "health/watchdog.h"

namespace ring {

class Communicator;

class World {
 public:
  World() = default;
  ~World();

  // Once, before any group of several ranks is made. It lasts until the last group is closed.
  void open(Monitor::Config config, const Token& token, std::string secret);
  void listen(Listener listener, std::uint64_t group);

  // Throws the world's fault, if it has one. Unless `heeded`, the program has not heard of it.
  void check(bool heeded = true);

  void arm_watchdog(const Watchdog::Config& config);
  bool interrupts() const { return !inherited() && watchdog_.interrupts(); }
  bool is_open() const;

  // For waits outside the ring, as while `members` make a subgroup: throws once one has gone.
  void expect_alive(const std::vector<int>& members);

  // This rank has met an exception. Ranks that wait for a call which it has not made raise, with
  // this text. If it is not `announced`, that happens only once this rank closes the group.
  void note_exception(const std::string& text, bool announced);

  Notices& notices() { return notices_; }
  Recorder& recorder() { return recorder_; }

  // True in a forked child, which has neither the links nor the threads.
  bool inherited() const { return generation_ != fork_generation(); }

 private:
  friend class Communicator;
  using Lock = std::unique_lock<std::mutex>;

  void join(Communicator& group);
  void leave(Communicator& group, bool aborted);
  // A Local fault ends the world at once. Any other starts an inquiry, whose verdict does.
  void report(const Fault& fault);

  // Its text, and for a shortage of descriptors the cure. Needs no lock.
  std::string explain(const std::exception& error) const;

  void run();
  void close(Lock& lock);
  // With the lock.
  void take_up(const Fault& fault);
  void review();
  void fail(const Fault& fault);
  void throw_fault();
  void watch_own_rank(Seconds elapsed);

  const std::uint64_t generation_ = fork_generation();
  Notices notices_;
  Recorder recorder_;
  Watchdog watchdog_;
  std::atomic<bool> failed_ = false;  // for those that cannot take the lock
  std::atomic<std::size_t> group_count_ = 0;
  std::size_t ranks_ = 1, cables_ = 1;

  mutable std::mutex mutex_;  // taken before a communicator's
  std::optional<Fault> fault_;
  std::vector<Communicator*> groups_;
  std::deque<GroupReport> closed_groups_;
  std::shared_ptr<Wakeup> wakeup_;
  std::unique_ptr<Connector> connector_;
  std::unique_ptr<Monitor> monitor_;
  std::thread thread_;
};

}  // namespace ring
