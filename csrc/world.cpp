#include "world.h"

#include "communicator.h"

namespace ring {

void World::fail(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  if (fault_) return;
  fault_ = fault;
  for (Communicator* group : groups_) group->stop(fault);
}

void World::check() const {
  const std::lock_guard lock(mutex_);
  if (fault_) throw *fault_;
}

void World::join(Communicator& group) {
  const std::lock_guard lock(mutex_);
  if (fault_) throw *fault_;
  groups_.push_back(&group);
}

void World::leave(Communicator& group) {
  const std::lock_guard lock(mutex_);
  std::erase(groups_, &group);
}

}  // namespace ring
