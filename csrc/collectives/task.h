// The interface of a call in flight, which its group's driver advances.
#pragma once

#include "transport/link.h"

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

  // For a collective whose turn may not have come: sends what needs no answer. True once it will
  // send no more, so that the next may do the same.
  virtual bool send_ahead() { return false; }
};

// Advances each of several tasks once, and drops those that are done.
template <class Pointer>
Progress advance_all(std::vector<Pointer>& tasks, Waits& waits) {
  bool moved = false;
  std::erase_if(tasks, [&](const Pointer& task) {
    const Progress progress = task->advance(waits);
    moved = moved || progress != Progress::Blocked;
    return progress == Progress::Done;
  });
  return tasks.empty() ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

}  // namespace ring
