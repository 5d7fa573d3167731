#pragma once

#include "link.h"

namespace ring {

enum class Progress { Blocked, Moved, Done };

// A call in flight.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Does a bounded amount of work and never blocks. If it can do none, it adds the reason to
  // `waits`. Throws Fault.
  virtual Progress advance(Waits& waits) = 0;
};

}  // namespace ring
