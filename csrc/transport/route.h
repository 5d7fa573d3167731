// How this rank reaches another.
#pragma once

#include <string>
#include <vector>

#include "fault.h"

namespace ring {

enum class Transport { Shm, Tcp };

// One cable to a peer.
struct Path {
  std::string address;  // a local socket's name, or an IP address
  int port = 0;
  std::string interface{};  // this host's
  bool pinned = false;      // whether the socket must be bound to that interface
  double speed = 0;         // bytes a second; 0 if unknown
};

inline bool same_cable(const Path& one, const Path& other) {
  return one.interface == other.interface && one.address == other.address;
}

inline constexpr std::size_t kMostCables = 16;  // each of a cable's streams counts as one
inline constexpr std::size_t kMostStreams = 8;

struct Route {
  Member member;
  Transport transport = Transport::Shm;
  std::vector<Path> paths{};  // none if there is no way; one for shared memory
};

}  // namespace ring
