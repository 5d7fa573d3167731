// For how long a link has got nothing through.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "clock.h"
#include "transport/route.h"

namespace ring {

class OutageClock {
 public:
  explicit OutageClock(std::size_t window) : window_(window) {}

  Seconds stuck_for() const { return stuck_for_; }
  void advance(Seconds elapsed) { stuck_for_ += elapsed; }

  void restart() {
    stuck_for_ = excused_ = {};
    answer_behind_ = 0;
  }

  void note_whole_piece() {
    most_gained_ = {};
    restart();
  }

  // Bytes since the last whole piece. They must beat the cable's earlier connections, as a path
  // that loses each at the same byte is stuck all the same.
  void note_gain(std::size_t cable, std::uint64_t bytes) {
    if (bytes <= most_gained_[cable]) return;
    most_gained_[cable] = bytes;
    restart();
  }

  // The answer may be behind these bytes from the peer. No queue holds more of them than a window,
  // so steady traffic cannot hide a dead link.
  void excuse(std::size_t bytes) {
    answer_behind_ += bytes;
    if (answer_behind_ > window_ || excused_ + stuck_for_ > kDeepestQueue) return;
    excused_ += std::exchange(stuck_for_, {});
  }

 private:
  static constexpr Seconds kDeepestQueue{30};

  const std::size_t window_;
  std::array<std::uint64_t, kMostCables> most_gained_{};
  Seconds stuck_for_{};
  std::size_t answer_behind_ = 0;  // bytes from the peer while stuck,
  Seconds excused_{};              // and the time that they have taken off
};

}  // namespace ring
