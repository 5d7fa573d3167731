// Warnings on their way to the user. Threads without the GIL leave them here for one that has it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "clock.h"
#include "fault.h"

namespace ring {

class Notices {
 public:
  void add(std::string text) {
    const std::lock_guard lock(mutex_);
    if (texts_.size() < kMost) texts_.push_back(std::move(text));
    any_.store(true);
  }

  // One cut shows on every link to a host, so those that follow closely are dropped.
  void add_about_link(const Member& peer, std::string text) {
    {
      const std::lock_guard lock(mutex_);
      auto& quiet_until = quiet_until_[peer.host];
      if (Clock::now() < quiet_until) return;
      quiet_until = Clock::now() + std::chrono::seconds(10);
    }
    add(std::move(text));
  }

  // No warning, as a filter would hide it. It starts a fresh line, past a progress bar's.
  void add_long_wait(const std::string& text) {
    const std::lock_guard lock(mutex_);
    long_wait_ = "\n" + text + "\n";
    long_wait_at_ = Clock::now();
    any_.store(true);
  }

  // Empty unless one has lain here for `age`.
  std::string take_long_wait(Seconds age = {}) {
    const std::lock_guard lock(mutex_);
    return Clock::now() - long_wait_at_ < age ? "" : std::exchange(long_wait_, {});
  }

  bool any() const { return any_.load(); }

  std::vector<std::string> take() {
    const std::lock_guard lock(mutex_);
    any_.store(false);
    return std::exchange(texts_, {});
  }

 private:
  static constexpr std::size_t kMost = 64;

  std::mutex mutex_;
  std::atomic<bool> any_ = false;
  std::vector<std::string> texts_;
  std::string long_wait_;
  Clock::time_point long_wait_at_{};
  std::map<std::string, Clock::time_point> quiet_until_;
};

}  // namespace ring
