// TCP connections to a neighbour that carry nothing, and so tell its death from a firewall. Its
// host closes them when the process ends. A firewall answers only packets, and they send none.
#pragma once

#include <algorithm>
#include <map>

#include "transport/connect/exchange.h"

namespace ring {

class Lifeline {
 public:
  Lifeline() = default;
  explicit Lifeline(std::shared_ptr<Line> line) : line_(std::move(line)) {}

  void tend() {
    if (!line_) return;
    for (Arrival& arrival : line_->take()) {
      arrival.socket.keep_alive();
      sockets_[arrival.cable] = std::move(arrival.socket);
    }
    for (auto& [cable, socket] : sockets_) {
      char nothing;
      if (!socket || socket.read(&nothing, 1) > 0 || !socket.ended()) continue;
      socket = {};
      line_->redial(cable, kTick);
    }
  }

  // One that has ended is enough, as a cable that is cut brings no news.
  bool holds() const {
    const auto open = [](const auto& entry) { return static_cast<bool>(entry.second); };
    return !sockets_.empty() && std::ranges::all_of(sockets_, open);
  }

 private:
  std::shared_ptr<Line> line_;
  std::map<std::uint32_t, Socket> sockets_;  // by cable
};

}  // namespace ring
