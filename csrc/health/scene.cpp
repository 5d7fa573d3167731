#include "health/scene.h"

#include <algorithm>

namespace ring {
namespace {

bool lists(const std::vector<int>& ranks, int rank) { return std::ranges::count(ranks, rank) != 0; }

// Those who could make the matching call.
std::vector<int> counterparts(const Stand& stand) {
  if (stand.call->peer != kNoRank) return {stand.call->peer};
  std::vector<int> others = stand.group->members;
  std::erase(others, stand.rank->rank);
  return others;
}

bool from_any_source(const Stand& stand) {
  return stand.call->call.is_message() && stand.call->peer == kNoRank;
}

// Whether no message is under way between the two, and all that the peer has ready have other tags.
bool only_other_tags(const Stand& stand, int peer, const GroupReport& theirs) {
  const int rank = stand.rank->rank;
  const bool sending = stand.call->call.operation == Operation::Send;
  const Traffic mine = stand.group->with(peer), its = theirs.with(rank);
  if (sending ? its.received != mine.sent : its.sent != mine.received) return false;
  const auto others = std::ranges::count_if(theirs.pending, [&](const Pending& other) {
    return other.call.operation == (sending ? Operation::Receive : Operation::Send) &&
           (other.peer == rank || other.peer == kNoRank) &&
           other.call.root != stand.call->call.root;
  });
  const auto ready =
      sending ? its.open_receives + theirs.with(kNoRank).open_receives : its.sends - its.sent;
  return static_cast<std::uint64_t>(others) == ready;
}

// With `for_good`, the peer's unfinished calls will stay so.
bool lacks(const Stand& stand, int peer, const GroupReport& theirs, bool for_good) {
  const Call& call = stand.call->call;
  if (!call.is_message()) return (for_good ? theirs.finished : theirs.entered) <= call.sequence;
  if (only_other_tags(stand, peer, theirs)) return true;
  const Traffic mine = stand.group->with(peer), its = theirs.with(stand.rank->rank);
  if (call.operation == Operation::Receive)
    return (for_good ? its.sent : its.sends) <= mine.received;
  const bool receiving = its.open_receives + theirs.with(kNoRank).open_receives > 0;
  return (for_good || !receiving) && its.received <= mine.sent;
}

}  // namespace

std::vector<Member> Scene::present() const {
  std::vector<Member> all = members;
  std::erase_if(all, [](const Member& member) { return member.rank == kNoRank; });
  return all;
}

const Report* Scene::report(int rank) const {
  const auto found = reports.find(rank);
  return found == reports.end() ? nullptr : &found->second;
}

const GroupReport* Scene::group(int rank, std::uint64_t id) const {
  const Report* const found = report(rank);
  return found ? found->group(id) : nullptr;
}

std::vector<Stand> Scene::stands(const Report& report) {
  std::vector<Stand> all;
  for (const GroupReport& group : report.groups) {
    for (const Pending& call : group.pending) all.push_back({&report, &group, &call});
  }
  return all;
}

std::vector<Stand> Scene::stands() const {
  std::vector<Stand> all;
  for (const auto& [_, each] : reports) std::ranges::copy(stands(each), std::back_inserter(all));
  return all;
}

Ranks Scene::gone() const {
  Ranks all;
  for (const auto& [_, each] : reports) all.insert(each.gone.begin(), each.gone.end());
  return all;
}

bool Scene::has_raised(int rank, const Report& observer) const {
  const Report* const its = report(rank);
  return its && its->failing && its->failures > observer.failures;
}

Ranks Scene::lacking(const Stand& stand) const {
  Ranks found;
  const std::vector<int> peers = counterparts(stand);
  for (const int peer : peers) {
    const GroupReport* const theirs = group(peer, stand.group->id);
    if (theirs && lacks(stand, peer, *theirs, false)) found.insert(peer);
  }
  return from_any_source(stand) && found.size() < peers.size() ? Ranks() : found;
}

Ranks Scene::deserters(const Stand& stand) const {
  const Ranks dead = gone();
  const std::vector<int> peers = counterparts(stand);
  // No rank ends a collective before all have entered it, so a rank that died earlier has not.
  const auto died_before_it_began = [&](int peer) {
    return !stand.call->call.is_message() && std::ranges::any_of(lacking(stand), [&](int other) {
      return lists(report(other)->gone, peer);
    });
  };
  Ranks found;
  for (const int peer : peers) {
    const Report* const its = report(peer);
    const GroupReport* const theirs = group(peer, stand.group->id);
    const bool closed = theirs ? theirs->closed : its && its->left;
    const bool died = !closed && dead.contains(peer);
    if (((closed || died) && lists(stand.call->awaited, peer)) ||
        (died && died_before_it_began(peer)) ||
        (theirs && (closed || has_raised(peer, *stand.rank)) &&
         lacks(stand, peer, *theirs, closed))) {
      found.insert(peer);
    }
  }
  return from_any_source(stand) && found.size() < peers.size() ? Ranks() : found;
}

Ranks Scene::latecomers(const Stand& first) const {
  const auto behind = [&](const Stand& stand) {
    Ranks found = lacking(stand);
    for (const int peer : counterparts(stand)) {
      if (!group(peer, stand.group->id)) found.insert(peer);  // it has not even answered
    }
    return found;
  };
  Ranks seen{first.rank->rank}, late;
  for (std::vector<Stand> open{first}; !open.empty();) {
    const Stand stand = open.back();
    open.pop_back();
    for (const int peer : behind(stand)) {
      if (!seen.insert(peer).second) continue;
      const std::size_t before = open.size();
      for (const Stand& its : report(peer) ? stands(*report(peer)) : std::vector<Stand>()) {
        if (its.call->waiter != 0 && !behind(its).empty()) open.push_back(its);
      }
      if (open.size() == before) late.insert(peer);
    }
  }
  if (late.empty()) late = behind(first);
  if (late.empty()) late.insert(first.call->awaited.begin(), first.call->awaited.end());
  return late;
}

std::vector<Stand> Scene::disagreement() const {
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::vector<Stand>> by_collective;
  for (const Stand& stand : stands()) {
    const Call& call = stand.call->call;
    if (!call.is_message()) by_collective[{stand.group->id, call.sequence}].push_back(stand);
  }
  for (auto& [_, versions] : by_collective) {
    const Call& first = versions.front().call->call;
    const auto differs = [&](const Stand& stand) { return stand.call->call != first; };
    if (std::ranges::any_of(versions, differs)) return std::move(versions);
  }
  return {};
}

// A rank that waits can still make another call from another thread. It is taken not to if the
// thread that waits is alone, and is the one that last used the other group.
std::vector<Stand> Scene::deadlock(Proof proof) const {
  struct Wait {
    Stand stand;
    Ranks lacking;
  };
  std::multimap<int, Wait> stuck;
  for (const Stand& stand : stands()) {
    if (stand.call->waiter == 0 || !stand.group->stalled) continue;
    stuck.emplace(stand.rank->rank, Wait{stand, lacking(stand)});
  }
  const auto may_end = [&](const auto& entry) {
    const Wait& wait = entry.second;
    const auto is_held = [&](int peer) {
      const auto [begin, end] = stuck.equal_range(peer);
      return std::any_of(begin, end, [&](const auto& its) {
        const Pending& call = *its.second.stand.call;
        return proof == Proof::Timeout ||
               (call.alone && call.waiter == group(peer, wait.stand.group->id)->user);
      });
    };
    if (!from_any_source(wait.stand)) return std::ranges::none_of(wait.lacking, is_held);
    return wait.lacking.empty() || !std::ranges::all_of(wait.lacking, is_held);
  };
  while (std::erase_if(stuck, may_end) > 0) {
  }
  std::vector<Stand> found;
  for (const auto& [_, wait] : stuck) found.push_back(wait.stand);
  return found;
}

}  // namespace ring
