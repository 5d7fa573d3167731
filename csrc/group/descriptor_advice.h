// What to tell a user whose process has run out of file descriptors.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <string>

#include "collectives/shortcuts.h"

namespace ring {

// The limit is taken to be used up, so the advice is that and all that the ring may yet open.
inline std::string descriptor_advice(std::size_t ranks, std::size_t groups, std::size_t cables) {
  constexpr std::size_t kSetUp = 64;  // the store, the listeners and the network's survey
  constexpr std::size_t kWatch = 12;  // heartbeats and liveness sockets, some of them being dialled
  constexpr std::size_t kRings = 16;  // a group's, by lanes and by hosts
  constexpr std::size_t kDirect = 3;  // to and from each peer, for messages
  constexpr std::size_t kStreams = 6 * (kMostStreams - 1);  // both ends of three far rings
  std::size_t a_group = kRings + kStreams + kDirect * ranks;
  for (const auto& round : shortcut_rounds(ranks)) a_group += 2 * round.size();
  const std::size_t most = kSetUp + ranks + cables * (kWatch + groups * a_group);

  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t needed = limit.rlim_cur + most;
  std::string text = "`ulimit -n` allows this process " + std::to_string(limit.rlim_cur) +
                     " open files, and a ring of " + std::to_string(ranks) +
                     " ranks may need up to " + std::to_string(most) + " more.\nRun `ulimit -n " +
                     std::to_string(needed) + "` before starting it";
  if (needed <= limit.rlim_max) return text + ".";
  return text + ", once the hard limit of " + std::to_string(limit.rlim_max) + " has been raised.";
}

}  // namespace ring
