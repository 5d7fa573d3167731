// Who waits for whom, worked out from the latest report of each rank.
//
// Reports are of different ages. Every conclusion here rests on counts that only grow, so one that
// holds for old reports holds now.
#pragma once

#include <map>
#include <set>

#include "health/report.h"

namespace ring {

using Ranks = std::set<int>;

// One rank's unfinished call.
struct OpenCall {
  const Report* rank;
  const GroupReport* group;
  const Pending* call;
};

struct WaitGraph {
  std::vector<Member> members;  // by rank; kNoRank for one that is not in this world
  std::map<int, Report> reports{};

  std::vector<Member> present() const;
  const Report* report(int rank) const;
  const GroupReport* group(int rank, std::uint64_t id) const;
  static std::vector<OpenCall> open_calls(const Report& report);
  std::vector<OpenCall> open_calls() const;

  // Ended without a word, by some rank's account.
  Ranks gone() const;
  // It has announced a failure that the observer has not met too.
  bool has_raised(int rank, const Report& observer) const;

  // The ranks that are known not to have made the call that would match this one.
  Ranks lacking(const OpenCall& open) const;
  // The ranks that have gone, left or raised, and without which this call cannot end.
  Ranks departed(const OpenCall& open) const;
  // Who is awaited in the end, past ranks that only wait for others.
  Ranks stragglers(const OpenCall& open) const;

  // Every rank's version of the first collective on which two differ, or nothing.
  std::vector<OpenCall> disagreement() const;
  // The waits that can never end, as they wait for each other or for those that do.
  // That a waiting rank will make no other call is shown by its threads, or by the time it has had.
  enum class Proof { Threads, Timeout };
  std::vector<OpenCall> deadlock(Proof proof = Proof::Threads) const;
};

}  // namespace ring
