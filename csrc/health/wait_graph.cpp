#include "health/wait_graph.h"

#include <algorithm>

namespace ring {
namespace {

bool lists(const std::vector<int>& ranks, int rank) { return std::ranges::count(ranks, rank) != 0; }

// Those who could make the matching call.
std::vector<int> counterparts(const OpenCall& open) {
  if (open.call->peer != kNoRank) return {open.call->peer};
  std::vector<int> others = open.group->members;
  std::erase(others, open.rank->rank);
  return others;
}

bool from_any_source(const OpenCall& open) {
  return open.call->call.is_message() && open.call->peer == kNoRank;
}

// Whether no message is under way between the two, and all that the peer has ready have other tags.
bool only_other_tags(const OpenCall& open, int peer, const GroupReport& theirs) {
  const int rank = open.rank->rank;
  const bool sending = open.call->call.operation == Operation::Send;
  const Traffic mine = open.group->with(peer), its = theirs.with(rank);
  if (sending ? its.received != mine.sent : its.sent != mine.received) return false;
  const auto others = std::ranges::count_if(theirs.pending, [&](const Pending& other) {
    return other.call.operation == (sending ? Operation::Receive : Operation::Send) &&
           (other.peer == rank || other.peer == kNoRank) && other.call.root != open.call->call.root;
  });
  const auto ready =
      sending ? its.open_receives + theirs.with(kNoRank).open_receives : its.sends - its.sent;
  return static_cast<std::uint64_t>(others) == ready;
}

// With `for_good`, the peer's unfinished calls will stay so.
bool lacks(const OpenCall& open, int peer, const GroupReport& theirs, bool for_good) {
  const Call& call = open.call->call;
  if (!call.is_message()) return (for_good ? theirs.finished : theirs.entered) <= call.sequence;
  if (only_other_tags(open, peer, theirs)) return true;
  const Traffic mine = open.group->with(peer), its = theirs.with(open.rank->rank);
  if (call.operation == Operation::Receive)
    return (for_good ? its.sent : its.sends) <= mine.received;
  const bool receiving = its.open_receives + theirs.with(kNoRank).open_receives > 0;
  return (for_good || !receiving) && its.received <= mine.sent;
}

}  // namespace

std::vector<Member> WaitGraph::present() const {
  std::vector<Member> all = members;
  std::erase_if(all, [](const Member& member) { return member.rank == kNoRank; });
  return all;
}

const Report* WaitGraph::report(int rank) const {
  const auto found = reports.find(rank);
  return found == reports.end() ? nullptr : &found->second;
}

const GroupReport* WaitGraph::group(int rank, std::uint64_t id) const {
  const Report* const found = report(rank);
  return found ? found->group(id) : nullptr;
}

std::vector<OpenCall> WaitGraph::open_calls(const Report& report) {
  std::vector<OpenCall> all;
  for (const GroupReport& group : report.groups) {
    for (const Pending& call : group.pending) all.push_back({&report, &group, &call});
  }
  return all;
}

std::vector<OpenCall> WaitGraph::open_calls() const {
  std::vector<OpenCall> all;
  for (const auto& [_, each] : reports)
    std::ranges::copy(open_calls(each), std::back_inserter(all));
  return all;
}

Ranks WaitGraph::gone() const {
  Ranks all;
  for (const auto& [_, each] : reports) all.insert(each.gone.begin(), each.gone.end());
  return all;
}

bool WaitGraph::has_raised(int rank, const Report& observer) const {
  const Report* const its = report(rank);
  return its && its->failing && its->failures > observer.failures;
}

Ranks WaitGraph::lacking(const OpenCall& open) const {
  Ranks found;
  const std::vector<int> peers = counterparts(open);
  for (const int peer : peers) {
    const GroupReport* const theirs = group(peer, open.group->id);
    if (theirs && lacks(open, peer, *theirs, false)) found.insert(peer);
  }
  return from_any_source(open) && found.size() < peers.size() ? Ranks() : found;
}

Ranks WaitGraph::departed(const OpenCall& open) const {
  const Ranks dead = gone();
  const std::vector<int> peers = counterparts(open);
  // No rank ends a collective before all have entered it, so a rank that died earlier has not.
  const auto died_before_it_began = [&](int peer) {
    return !open.call->call.is_message() && std::ranges::any_of(lacking(open), [&](int other) {
      return lists(report(other)->gone, peer);
    });
  };
  Ranks found;
  for (const int peer : peers) {
    const Report* const its = report(peer);
    const GroupReport* const theirs = group(peer, open.group->id);
    const bool closed = theirs ? theirs->closed : its && its->left;
    const bool died = !closed && dead.contains(peer);
    if (((closed || died) && lists(open.call->awaited, peer)) ||
        (died && died_before_it_began(peer)) ||
        (theirs && (closed || has_raised(peer, *open.rank)) &&
         lacks(open, peer, *theirs, closed))) {
      found.insert(peer);
    }
  }
  return from_any_source(open) && found.size() < peers.size() ? Ranks() : found;
}

Ranks WaitGraph::stragglers(const OpenCall& first) const {
  const auto behind = [&](const OpenCall& open) {
    Ranks found = lacking(open);
    for (const int peer : counterparts(open)) {
      if (!group(peer, open.group->id)) found.insert(peer);  // it has not even answered
    }
    return found;
  };
  Ranks seen{first.rank->rank}, late;
  for (std::vector<OpenCall> frontier{first}; !frontier.empty();) {
    const OpenCall open = frontier.back();
    frontier.pop_back();
    for (const int peer : behind(open)) {
      if (!seen.insert(peer).second) continue;
      const std::size_t before = frontier.size();
      for (const OpenCall& its :
           report(peer) ? open_calls(*report(peer)) : std::vector<OpenCall>()) {
        if (its.call->waiter != 0 && !behind(its).empty()) frontier.push_back(its);
      }
      if (frontier.size() == before) late.insert(peer);
    }
  }
  if (late.empty()) late = behind(first);
  if (late.empty()) late.insert(first.call->awaited.begin(), first.call->awaited.end());
  return late;
}

std::vector<OpenCall> WaitGraph::disagreement() const {
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::vector<OpenCall>> by_collective;
  for (const OpenCall& open : open_calls()) {
    const Call& call = open.call->call;
    if (!call.is_message()) by_collective[{open.group->id, call.sequence}].push_back(open);
  }
  for (auto& [_, versions] : by_collective) {
    const Call& first = versions.front().call->call;
    const auto differs = [&](const OpenCall& open) { return open.call->call != first; };
    if (std::ranges::any_of(versions, differs)) return std::move(versions);
  }
  return {};
}

// A rank that waits can still make another call from another thread. It is taken not to if the
// thread that waits is alone, and is the one that last used the other group.
std::vector<OpenCall> WaitGraph::deadlock(Proof proof) const {
  struct Wait {
    OpenCall open;
    Ranks lacking;
  };
  std::multimap<int, Wait> stuck;
  for (const OpenCall& open : open_calls()) {
    if (open.call->waiter == 0 || !open.group->stalled) continue;
    stuck.emplace(open.rank->rank, Wait{open, lacking(open)});
  }
  const auto may_end = [&](const auto& entry) {
    const Wait& wait = entry.second;
    const auto is_held = [&](int peer) {
      const auto [begin, end] = stuck.equal_range(peer);
      return std::any_of(begin, end, [&](const auto& its) {
        const Pending& call = *its.second.open.call;
        return proof == Proof::Timeout ||
               (call.alone && call.waiter == group(peer, wait.open.group->id)->user);
      });
    };
    if (!from_any_source(wait.open)) return std::ranges::none_of(wait.lacking, is_held);
    return wait.lacking.empty() || !std::ranges::all_of(wait.lacking, is_held);
  };
  while (std::erase_if(stuck, may_end) > 0) {
  }
  std::vector<OpenCall> found;
  for (const auto& [_, wait] : stuck) found.push_back(wait.open);
  return found;
}

}  // namespace ring
