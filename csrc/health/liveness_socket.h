// TCP connections to a neighbour that carry nothing, and so tell its death from a firewall. Its
// host closes them when the process ends. A firewall answers only packets, and they send none.
#pragma once

#include <algorithm>
#include <map>

#include "transport/connect/connector.h"

namespace ring {

class LivenessSocket {
 public:
  LivenessSocket() = default;
  explicit LivenessSocket(std::shared_ptr<Endpoint> endpoint) : endpoint_(std::move(endpoint)) {}

  void tend() {
    if (!endpoint_) return;
    for (Arrival& arrival : endpoint_->take()) {
      arrival.socket.keep_alive();
      sockets_[arrival.cable] = std::move(arrival.socket);
    }
    for (auto& [cable, socket] : sockets_) {
      char nothing;
      if (!socket || socket.read(&nothing, 1) > 0 || !socket.ended()) continue;
      socket = {};
      endpoint_->redial(cable, kTick);
    }
  }

  // One that has ended is enough, as a cable that is cut brings no news.
  bool holds() const {
    const auto open = [](const auto& entry) { return static_cast<bool>(entry.second); };
    return !sockets_.empty() && std::ranges::all_of(sockets_, open);
  }

 private:
  std::shared_ptr<Endpoint> endpoint_;
  std::map<std::uint32_t, Socket> sockets_;  // by cable
};

}  // namespace ring
