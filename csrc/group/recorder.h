// The times of a world's calls and of the waits for them, for log_stats and trace_path.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "clock.h"

namespace ring {

class Recorder {
 public:
  // A bucket is an average of gradients. A phase is a part of the training step.
  enum Kind : std::int64_t { kCall, kBucket, kWait, kBucketWait, kPhase };

  // strategy/profiling/recording.py has the same fields. Times are in nanoseconds.
  struct Event {
    std::int64_t kind, what, group, number, begin, end, bytes = 0, sent = 0;
  };
  struct Totals {
    std::int64_t waited = 0, bucket_waited = 0, bucket_time = 0, buckets = 0, bytes = 0, sent = 0;
  };

  static std::int64_t nanoseconds(Clock::time_point time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  }

  // Keeps the latest `capacity` events. Only the calling thread's waits count.
  void start(std::size_t capacity) {
    const std::lock_guard lock(mutex_);
    capacity_ = capacity;
    totals_ = {};
    events_.clear();
    thread_ = std::this_thread::get_id();
    on_.store(true);
  }
  void stop() { on_.store(false); }
  bool on() const { return on_.load(std::memory_order_relaxed); }

  void add(const Event& event) {
    const std::lock_guard lock(mutex_);
    const std::int64_t time = event.end - event.begin;
    if (event.kind == kWait || event.kind == kBucketWait) {
      if (std::this_thread::get_id() != thread_) return;
      totals_.waited += time;
      if (event.kind == kBucketWait) totals_.bucket_waited += time;
    } else if (event.kind == kBucket) {
      totals_.bucket_time += time;
      totals_.buckets += 1;
      totals_.bytes += event.bytes;
    }
    totals_.sent += event.sent;
    if (capacity_ == 0) return;
    if (events_.size() == capacity_) events_.pop_front();
    events_.push_back(event);
  }

  Totals totals() const {
    const std::lock_guard lock(mutex_);
    return totals_;
  }

  // In the order in which they were added.
  std::vector<Event> take() {
    const std::lock_guard lock(mutex_);
    std::vector<Event> taken(events_.begin(), events_.end());
    events_.clear();
    return taken;
  }

 private:
  std::atomic<bool> on_ = false;
  mutable std::mutex mutex_;
  std::thread::id thread_;
  std::size_t capacity_ = 0;
  Totals totals_;
  std::deque<Event> events_;
};

}  // namespace ring
