// The default group and its subgroups. The first fault in any of them ends them all.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "fault.h"

namespace ring {

class Communicator;

class World {
 public:
  // Stops every group and closes its links, so that the peers raise too.
  void fail(const Fault& fault);

  // Throws the world's fault, if it has one.
  void check() const;

 private:
  friend class Communicator;

  void join(Communicator& group);
  void leave(Communicator& group);

  mutable std::mutex mutex_;  // taken before a communicator's
  std::optional<Fault> fault_;
  std::vector<Communicator*> groups_;
};

}  // namespace ring
