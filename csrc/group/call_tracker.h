// Tracks a group's unfinished calls and counts the finished ones, for this rank's health report.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>

#include "collectives/request.h"
#include "collectives/task.h"
#include "health/report.h"

namespace ring {

// The line of the user's program that made a call.
struct Source {
  const std::string* file = nullptr;  // lives for ever
  int line = 0;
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
  friend class CallTracker;

  Request request_;
  Call header_;
  Source made_at_;
  int peer_ = kNoRank;  // in the world

  // The driver's.
  std::unique_ptr<Task> task_;
  bool must_wait_ = false;  // for its turn, as it reads an earlier call's result
  Clock::time_point last_progress_{};
  std::size_t waits_end_ = 0;    // of its share of the sweep's waits
  Clock::time_point started_{};  // these two only while the recorder is on
  std::uint64_t wire_bytes_ = 0;

  // Under the communicator's lock.
  Clock::time_point timed_from_{};  // its timeout counts from no earlier
  mutable Clock::time_point
      awaited_at_{};  // of a message, which may rightly stand for ever unawaited
  mutable std::uint64_t waiter_ = 0;
  mutable bool alone_ = false;
  std::vector<int> awaited_;
  std::vector<int> awaited_on_wire_;  // those of them whose last bytes may still be on their way
  double overdue_ = 0;
  std::optional<Fault> fault_;

  std::atomic<bool> done_ = false;
};

// A number for the calling thread, never 0.
std::uint64_t this_thread_number();

// Under the communicator's lock.
class CallTracker {
 public:
  CallTracker(std::uint64_t id, std::string name, std::vector<int> members);

  // Gives a collective its sequence number.
  void enter(const std::shared_ptr<Work>& work);
  void finish(Work& work);
  void fail_all(const Fault& fault);

  bool idle() const { return unfinished_.empty(); }
  // Whether a call is unfinished that should not stay so.
  bool expects_progress() const;
  // Which of the ranks that the calls' links await are listed.
  enum class Awaited { None, OffTheWire, All };
  GroupReport report(Awaited listed) const;

 private:
  GroupReport counts_;
  std::map<int, Traffic> traffic_;
  Source last_made_at_;
  std::deque<std::shared_ptr<Work>> unfinished_;
};

}  // namespace ring
