#include "fault.h"

#include <algorithm>
#include <sstream>

namespace ring {

std::string which(const Call& call, const std::string& group) {
  const auto name = call.is_message() ? "a message" : "collective " + std::to_string(call.sequence);
  return name + " of " + group;
}

Fault Caller::mismatch(const Call& mine, const Member& peer, const Call& theirs) const {
  std::string rows[] = {self.label() + "  " + describe(mine),
                        peer.label() + "  " + describe(theirs)};
  if (!mine.is_message() && mine.sequence != theirs.sequence) {
    rows[1] += ", its collective " + std::to_string(theirs.sequence);
  } else if (describe(mine) == describe(theirs)) {
    rows[1] += hidden_difference(theirs);
  }
  if (peer.rank < self.rank) std::swap(rows[0], rows[1]);
  const auto advice =
      mine.is_message() ? "A recv must have the dtype and size of its send." : kSameCalls;
  return {Fault::Kind::Mismatch,
          {std::min(self.rank, peer.rank), std::max(self.rank, peer.rank)},
          "ranks disagree on " + which(mine, group) + "\n  " + rows[0] + "\n  " + rows[1] + "\n" +
              advice};
}

Fault lost(const Member& self, const Member& peer, const std::string& reason) {
  return {Fault::Kind::PeerLost,
          {peer.rank},
          self.label() + " cannot reach " + peer.label() + ": " + reason + "."};
}

std::string in_seconds(double seconds) {
  std::ostringstream text;
  text << seconds << " s";
  return text.str();
}

}  // namespace ring
