// Ends a rank that is stuck in the program's own code, and so would never hear that its world has
// failed. It says why, then signals the main thread to raise the fault, and at last ends the
// process. None of that needs the GIL.
#pragma once

#include <pthread.h>

#include <atomic>

#include "clock.h"
#include "fault.h"

namespace ring {

class Watchdog {
 public:
  struct Config {
    pthread_t thread;
    int signal;    // 0 for none
    bool may_end;  // else it only says why
  };

  // Until then it does nothing. This and `tend` are under the world's lock.
  void arm(const Config& config) { config_ = config; }
  // Each tick for which the fault has gone unheard by a rank that has made no call for `idle`.
  void tend(const Fault& fault, const Member& self, Seconds idle, Seconds elapsed);

  // The program has been given the fault, and may take its time.
  void stand_down() { heard_.store(true); }
  bool heard() const { return heard_.load(); }
  // Whether the signal's handler should raise.
  bool interrupts() const { return interrupts_.load() && !heard(); }

 private:
  std::optional<Config> config_;
  Seconds unheard_{};
  std::atomic<bool> heard_ = false;
  std::atomic<bool> interrupts_ = false;
};

// Writes to stderr, but gives up where that would block.
void say(std::string_view text);

// Says `why`, kills the workers that this process has forked, and exits with status 1.
[[noreturn]] void end_process(const std::string& why);

}  // namespace ring
