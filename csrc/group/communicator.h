// One group's queue of calls, and the threads that drive it.
//
// One thread at a time is the driver and owns the engine. A thread that waits for a call drives if
// nobody else does, which spares blocking calls a thread switch. The progress thread starts with
// the first background call, and drives while nobody waits.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "collectives/engine.h"
#include "group/call_tracker.h"
#include "group/world.h"

namespace ring {

struct GroupConfig {
  std::string name;
  std::vector<Route> routes;  // by rank in the group; this rank's gives its name
  Layout layout;
  std::uint64_t id = 0;      // the same on its ranks, and unlike any other of the world; not 0
  double timeout = 0;        // seconds that a call may go without progress
  Seconds peer_timeout{30};  // for its TCP links
};

class Communicator {
 public:
  Communicator(std::shared_ptr<World> world, const GroupConfig& config);
  ~Communicator() { close(); }

  // Queues a call, or throws without queueing it. Unless `background`, the caller must wait next.
  std::shared_ptr<Work> submit(Request request, bool background, Source source = {});

  // One that persists will wait again until the work is done. One that is alone also knows of no
  // other thread that may make a call, and so can be part of a deadlock.
  enum class Waiter { Passing, Persistent, Alone };

  // False if `patience` ran out, or a signal arrived, first. Throws the work's fault.
  bool wait(const Work& work, Clock::duration patience, Waiter waiter = Waiter::Passing);

  // Gives a queued call a timeout of its own from now on, unless it has a shorter one.
  void limit(Work& work, double timeout);

  // For every call with no timeout of its own, those in flight too.
  void set_timeout(double seconds) { timeout_.store(seconds); }

  // Tells the recorder of a wait that ends now.
  void record_wait(const Work& work, Clock::time_point begin);

  // Fails the world because this rank gave up on `work`, and returns once that is done.
  void abandon(const Work& work, const std::string& reason);

  // Fails unfinished calls and closes the links. The rest of the world goes on.
  // A call that another rank has made and this one has not is a fault of the world, or if `aborted`
  // only of this group.
  void close(bool aborted = false);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  World& world() { return *world_; }
  bool inherited() const { return world_->inherited(); }

 private:
  friend class World;
  using Lock = std::unique_lock<std::mutex>;

  // The world's. A wait counts in the status only if the driver has seen it since `since`,
  // and one for bytes that may be on the wire only after `last_bytes_due`.
  Monitor::Status status(Clock::time_point since, Clock::time_point last_bytes_due);
  std::optional<Fault> tend_if_idle();
  void stop(const Fault& fault);

  [[noreturn]] void raise(const Fault& fault);
  void refuse_if_inherited() const;
  Fault local_fault(const std::string& what) const;
  std::optional<Fault> fault_of(const std::function<void()>& action) const;
  Recorder::Event event_of(const Work& work, Recorder::Kind kind, Clock::time_point begin,
                           Clock::time_point end) const;
  void record_call(const Work& work);
  bool free_to_drive() const { return !driven_ && !halted_; }
  void linger();
  void tear_down();
  void progress_loop();
  void drive(Lock& lock, const Work* awaited, Clock::time_point until);

  // The driver's, called without the lock.
  void run(const Work* awaited, Clock::time_point until);
  void tend(Clock::time_point now);
  bool sweep();
  void send_ahead();
  bool sleep(Clock::time_point now, Clock::time_point until);
  Clock::time_point note_waits(Clock::time_point now);
  Clock::time_point deadline_of(Work& work, const Work& running, Clock::time_point now) const;

  const std::shared_ptr<World> world_;
  const Caller caller_;
  const std::uint64_t id_;
  const int rank_;
  const int ranks_;
  const int first_member_;
  std::atomic<double> timeout_;
  bool aborted_by_peer_ = false;  // under the world's lock

  std::mutex mutex_;
  std::condition_variable changed_;  // a call finished, or the driver left
  std::condition_variable wanted_;   // the progress thread has something to do
  CallTracker calls_;
  std::vector<std::shared_ptr<Work>> submitted_;
  bool driven_ = false;
  bool halted_ = false;  // by a fault, on which the world has yet to agree
  std::optional<Fault> fault_;
  Clock::time_point blocked_at_{};
  std::shared_ptr<Wakeup> wakeup_;
  std::thread progress_thread_;

  std::atomic<bool> news_ = false;  // a submission or a fault that the driver has not seen
  std::atomic<Clock::time_point> moved_at_{Clock::now()};

  std::unique_ptr<GroupLinks> links_;
  std::unique_ptr<Engine> engine_;
  Clock::time_point tended_at_ = Clock::now();
  std::deque<std::shared_ptr<Work>> collectives_;  // only the first is running
  std::vector<std::shared_ptr<Work>> running_;     // that one, and every message
  Waits waits_;
};

}  // namespace ring
