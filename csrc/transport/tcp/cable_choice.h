// Which of a link's working connections may be given pieces.
#pragma once

#include <algorithm>
#include <vector>

#include "clock.h"
#include "transport/tcp/cable_speeds.h"

namespace ring {

class CableChoice {
 public:
  using Cables = CableSpeeds::Cables;

  explicit CableChoice(const std::vector<Path>& paths)
      : streams_(paths.size()), rests_until_(paths.size()) {
    for (std::size_t one = 0; one < paths.size(); ++one) {
      for (std::size_t other = 0; other < paths.size(); ++other)
        streams_[one][other] = same_cable(paths[one], paths[other]);
    }
  }

  // A cable that connects and falls silent again is avoided, for longer with each failure.
  void rest(std::size_t index, int failures, Seconds now) {
    const Seconds until = now + std::min(failures * kRest, kLongestRest);
    for (std::size_t other = 0; other < streams_.size(); ++other) {
      if (streams_[index][other]) rests_until_[other] = std::max(rests_until_[other], until);
    }
  }

  Cables preferred(Cables working, Seconds now) const {
    Cables rested = working;
    for (std::size_t cable = 0; cable < streams_.size(); ++cable) {
      if (now < rests_until_[cable]) rested.reset(cable);
    }
    return rested.any() ? rested : working;
  }

  // Another cable if there is one, as what stopped this stream may stop its siblings too.
  // A resting one comes before them only if theirs is suspect.
  Cables substitutes(std::size_t index, bool suspect, Cables working, Seconds now) const {
    const Cables rested = preferred(working, now), elsewhere = working & ~streams_[index];
    if ((elsewhere & rested).any()) return elsewhere & rested;
    if (!suspect) return rested;
    return elsewhere.any() ? elsewhere : working;
  }

 private:
  static constexpr Seconds kRest{10}, kLongestRest{60};

  std::vector<Cables> streams_;  // by connection, all those of its cable
  std::vector<Seconds> rests_until_;
};

}  // namespace ring
