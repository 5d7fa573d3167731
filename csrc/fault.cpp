#include "fault.h"

#include <algorithm>
#include <sstream>

namespace ring {
namespace {

std::string which(const Call& call, const std::string& group) {
  const auto name = call.is_message() ? "a message" : "collective " + std::to_string(call.sequence);
  return name + " of " + group;
}

}  // namespace

Fault Caller::mismatch(const Call& mine, const Member& peer, const Call& theirs) const {
  std::string rows[] = {self.label() + "  " + describe(mine),
                        peer.label() + "  " + describe(theirs)};
  if (!mine.is_message() && mine.sequence != theirs.sequence) {
    rows[1] += ", its collective " + std::to_string(theirs.sequence);
  } else if (describe(mine) == describe(theirs)) {
    rows[1] += ", split into tensors of other sizes";
  }
  if (peer.rank < self.rank) std::swap(rows[0], rows[1]);
  const auto advice = mine.is_message() ? "A recv must have the dtype and size of its send."
                                        : "Every rank must make the same calls in the same order.";
  return {Fault::Kind::Mismatch,
          {std::min(self.rank, peer.rank), std::max(self.rank, peer.rank)},
          "ranks disagree on " + which(mine, group) + "\n  " + rows[0] + "\n  " + rows[1] + "\n" +
              advice};
}

Fault Caller::peer_lost(const Call& mine, const Member& peer, const std::string& reason) const {
  return {Fault::Kind::PeerLost,
          {peer.rank},
          self.label() + " lost " + peer.label() + " in " + describe(mine) + ", " +
              which(mine, group) + ": " + reason +
              ".\nThat rank has exited or failed; look at its output."};
}

Fault Caller::timeout(const Call& mine, const std::vector<Member>& awaited, double seconds) const {
  std::vector<int> ranks;
  std::ostringstream text;
  text << self.label() << " waited " << seconds << " s for ";
  for (const auto& member : awaited) {
    if (std::ranges::count(ranks, member.rank) != 0) continue;
    text << (ranks.empty() ? "" : ", ") << member.label();
    ranks.push_back(member.rank);
  }
  text << " in " << describe(mine) << ", " << which(mine, group)
       << ".\nCheck that every rank makes this call, or raise `timeout`.";
  return {Fault::Kind::Timeout, ranks, text.str()};
}

}  // namespace ring
