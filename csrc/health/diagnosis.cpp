#include "health/diagnosis.h"

#include <algorithm>
#include <array>

namespace ring {
namespace {

using Kind = Fault::Kind;

Fault blame(Kind kind, const Ranks& ranks, const std::string& text) {
  return {kind, {ranks.begin(), ranks.end()}, text};
}

const Member& member_of(const WaitGraph& graph, int rank) {
  return graph.members.at(static_cast<std::size_t>(rank));
}

// As in "rank 2 (node-b)" and "ranks 0, 1, 4-9".
std::string listed(const WaitGraph& graph, const Ranks& ranks) {
  if (ranks.size() == 1) return member_of(graph, *ranks.begin()).label();
  std::string text = "ranks ";
  for (auto at = ranks.begin(); at != ranks.end(); ++at) {
    text += (at == ranks.begin() ? "" : ", ") + std::to_string(*at);
    int last = *at;
    while (ranks.contains(last + 1)) ++last;
    if (last - *at < 3) continue;
    text.append("-").append(std::to_string(last));
    at = ranks.find(last);
  }
  return text;
}

std::string source_of(const Pending& call) {
  return call.source.empty() ? "" : " at " + call.source;
}

// As in "barrier() at train.py:88, collective 3 of the default group".
std::string call_in(const GroupReport& group, const Pending& call) {
  return describe(call.call) + source_of(call) + ", " + which(call.call, group.name);
}

// Rows of ranks with their call and its source line, in columns.
class CallTable {
 public:
  void add(int rank, const std::string& call, const std::string& source) {
    rows_[{call, source}].insert(rank);
    sides_[call].insert(rank);
  }

  // All but the majority, or all if there is none.
  Ranks at_fault() const {
    Ranks all;
    for (const auto& [_, side] : sides_) all.insert(side.begin(), side.end());
    for (const auto& [_, side] : sides_) {
      if (2 * side.size() <= all.size() || side.size() == all.size()) continue;
      std::erase_if(all, [&ranks = side](int rank) { return ranks.contains(rank); });
      break;
    }
    return all;
  }

  std::string text(const WaitGraph& graph) const {
    std::multimap<int, std::array<std::string, 3>> lines;
    std::array<std::size_t, 2> widths{};
    for (const auto& [key, ranks] : rows_) {
      const std::array cells{listed(graph, ranks), key.first, key.second};
      lines.emplace(*ranks.begin(), cells);
      widths = {std::max(widths[0], cells[0].size()), std::max(widths[1], cells[1].size())};
    }
    std::string text;
    for (auto& [_, cells] : lines) {
      cells[0].resize(widths[0], ' ');
      if (!cells[2].empty()) cells[1].resize(widths[1] + 2, ' ');
      text += "  " + cells[0] + "  " + cells[1] + cells[2] + "\n";
    }
    return text;
  }

 private:
  std::map<std::pair<std::string, std::string>, Ranks> rows_;
  std::map<std::string, Ranks> sides_;
};

Fault disagreement_of(const WaitGraph& graph, const std::vector<OpenCall>& versions) {
  CallTable table;
  std::map<std::string, std::vector<std::uint32_t>> partitions;
  for (const auto& [rank, _, pending] : versions) {
    std::string call = describe(pending->call);
    auto& seen = partitions[call];
    const auto index = std::ranges::find(seen, pending->call.partition) - seen.begin();
    if (index == std::ssize(seen)) seen.push_back(pending->call.partition);
    if (index > 0) call += hidden_difference(pending->call);
    if (index > 1) call += " (" + std::to_string(index) + ")";
    table.add(rank->rank, call, pending->source);
  }
  const OpenCall& first = versions.front();
  Ranks absent(first.group->members.begin(), first.group->members.end());
  for (const OpenCall& open : versions) absent.erase(open.rank->rank);
  const std::string rest =
      absent.empty() ? "" : "  " + listed(graph, absent) + " had not made it\n";
  return blame(Kind::Mismatch, table.at_fault(),
               "ranks disagree on " + which(first.call->call, first.group->name) + "\n" +
                   table.text(graph) + rest + kSameCalls);
}

Fault deadlock_of(const WaitGraph& graph, const std::vector<OpenCall>& waits) {
  CallTable table;
  for (const auto& [rank, group, pending] : waits) {
    std::string call = describe(pending->call);
    if (pending->peer != kNoRank) call += " with rank " + std::to_string(pending->peer);
    table.add(rank->rank, call + ", " + which(pending->call, group->name), pending->source);
  }
  return blame(Kind::Mismatch, table.at_fault(),
               "ranks wait for each other in different calls\n" + table.text(graph) + kSameCalls);
}

std::string last_collective_of(const WaitGraph& graph, int rank) {
  const Report* const report = graph.report(rank);
  if (!report) return "It does not answer, so it may be frozen or cut off.";
  // A group's first collective is part of its set-up.
  const auto turn = [](const GroupReport& group) { return group.entered > 1 ? group.turn : 0; };
  const auto group = std::ranges::max_element(report->groups, {}, turn);
  if (group == report->groups.end() || turn(*group) == 0) return "It has made no collective.";
  return "Its last collective was " + call_in(*group, group->last) + ".";
}

// A line a rank, for the first few.
std::string about_each(const Ranks& ranks, const auto& line) {
  constexpr std::size_t kMost = 8;
  std::string text;
  std::size_t count = 0;
  for (const int rank : ranks) {
    if (count++ == kMost) return text + "\n  and " + std::to_string(ranks.size() - kMost) + " more";
    text += "\n  " + line(rank);
  }
  return text;
}

std::string fate_of(const WaitGraph& graph, int rank, const GroupReport* group) {
  const Report* const its = graph.report(rank);
  const GroupReport* const theirs = group ? graph.group(rank, group->id) : nullptr;
  const std::string who = member_of(graph, rank).label();
  const std::string last = last_collective_of(graph, rank);
  if (its && !its->exception.empty()) return who + " raised " + its->exception;
  if (its && its->left) return who + " left the job while the others went on. " + last;
  if (theirs && theirs->closed) return who + " has destroyed " + group->name + ". " + last;
  return who + " has ended without a word: it was killed, crashed, or left by os._exit.";
}

Fault departure_fault(const WaitGraph& graph, const Ranks& ranks, const OpenCall* open) {
  const auto fate = [&](int rank) { return fate_of(graph, rank, open ? open->group : nullptr); };
  const std::string during =
      open ? " in " + call_in(*open->group, *open->call) : " while making a group";
  return blame(Kind::PeerLost, ranks,
               "lost " + listed(graph, ranks) + during + about_each(ranks, fate) +
                   "\nLook at the output of " +
                   (ranks.size() == 1 ? "that rank." : "those ranks."));
}

// Whether these ranks have aborted the call's group, and are otherwise well.
bool only_aborted(const WaitGraph& graph, const Ranks& ranks, const OpenCall& open) {
  return std::ranges::all_of(ranks, [&](int rank) {
    const GroupReport* const theirs = graph.group(rank, open.group->id);
    return theirs && theirs->aborted && !graph.report(rank)->left &&
           !graph.has_raised(rank, *open.rank);
  });
}

std::string wait_of(const WaitGraph& graph, const OpenCall& open, const Ranks& late,
                    double seconds) {
  const auto whereabouts = [&](int rank) {
    return member_of(graph, rank).label() + ": " + last_collective_of(graph, rank);
  };
  return in_seconds(seconds) + " for " + listed(graph, late) + " in " +
         call_in(*open.group, *open.call) + about_each(late, whereabouts);
}

class Diagnosis {
 public:
  explicit Diagnosis(WaitGraph graph) : graph_(std::move(graph)) {
    std::erase_if(graph_.reports, [](const auto& entry) {
      const Report& report = entry.second;
      return !report.knows_of_fault && !report.left && !report.failing;
    });
    for (auto& [rank, report] : graph_.reports) {
      if (report.knows_of_fault && !report.left) heard_.insert(rank);
    }
    // A firewall can make a living rank look dead.
    for (auto& [_, report] : graph_.reports) {
      std::erase_if(report.gone, [&](int rank) {
        const Report* const its = graph_.report(rank);
        return heard_.contains(rank) && std::ranges::count(its->gone, rank) != 0;
      });
    }
  }

  // Causes come before their effects.
  Fault verdict() const {
    for (const auto find : {&Diagnosis::secret, &Diagnosis::corruption, &Diagnosis::silence,
                            &Diagnosis::mismatch, &Diagnosis::departure, &Diagnosis::timeout}) {
      if (auto fault = (this->*find)()) return *fault;
    }
    return first_hand();
  }

 private:
  using MaybeFault = std::optional<Fault>;

  std::vector<const Report*> with_symptom(Kind kind) const {
    std::vector<const Report*> found;
    for (const auto& [_, report] : graph_.reports) {
      if (report.symptom && report.symptom->kind == kind) found.push_back(&report);
    }
    return found;
  }

  MaybeFault secret() const {
    Ranks others;
    for (const auto& [_, report] : graph_.reports) {
      others.insert(report.other_secret.begin(), report.other_secret.end());
    }
    if (others.empty()) return std::nullopt;
    const std::size_t all = graph_.present().size();
    Ranks culprits = 2 * heard_.size() < all ? heard_ : others;
    if (2 * heard_.size() == all) culprits.insert(heard_.begin(), heard_.end());
    return blame(Kind::Mismatch, culprits,
                 "ranks disagree on LIGHTNING_RING_SECRET: " + listed(graph_, heard_) + " and " +
                     listed(graph_, others) + " hold different ones.\nGive every rank the same.");
  }

  MaybeFault corruption() const {
    const auto found = with_symptom(Kind::Corruption);
    return found.empty() ? MaybeFault() : found.front()->symptom;
  }

  MaybeFault silence() const {
    const Ranks gone = graph_.gone();
    Ranks silent;
    std::string evidence;
    for (const Report* report : with_symptom(Kind::PeerLost)) {
      for (const int rank : report->symptom->ranks) {
        if (graph_.report(rank) || gone.contains(rank) || !silent.insert(rank).second) continue;
        evidence += std::string("\n  ") + report->symptom->what();
      }
    }
    if (silent.empty()) return std::nullopt;

    // Only the ends of a lost host have neighbours to miss them.
    const auto ours = hosts_of(heard_), theirs = hosts_of(silent);
    Ranks unheard;
    for (const Member& member : graph_.present()) {
      if (graph_.report(member.rank) || gone.contains(member.rank)) continue;
      unheard.insert(member.rank);
      if (theirs.contains(member.host) && !ours.contains(member.host)) silent.insert(member.rank);
    }
    auto beyond = hosts_of(unheard);
    beyond.erase(*ours.begin());
    if (ours.size() == 1 && beyond.size() > 1) {
      return blame(Kind::PeerLost, heard_,
                   "lost " + listed(graph_, heard_) + ": no other host can be reached from " +
                       *ours.begin() + evidence + "\nCheck the network of that host.");
    }
    return blame(Kind::PeerLost, silent,
                 "lost " + listed(graph_, silent) + ": frozen, or cut off from the network" +
                     evidence + "\nCheck the host and its cables, or raise `peer_timeout`.");
  }

  MaybeFault mismatch() const {
    const auto versions = graph_.disagreement(), waits = graph_.deadlock();
    if (versions.empty() && waits.empty()) return std::nullopt;
    const Fault fault =
        versions.empty() ? deadlock_of(graph_, waits) : disagreement_of(graph_, versions);
    // A rank that cleans up after an exception makes calls that the others do not.
    const auto& involved = versions.empty() ? waits : versions;
    const auto failures = [](const OpenCall& open) { return open.rank->failures; };
    const OpenCall& healthy = *std::ranges::min_element(involved, {}, failures);
    Ranks raised;
    for (const OpenCall& open : involved) {
      const bool recovered = open.rank->exception.empty();
      if (!recovered && failures(open) > failures(healthy)) raised.insert(open.rank->rank);
    }
    return raised.empty() ? fault : departure_fault(graph_, raised, &healthy);
  }

  MaybeFault departure() const {
    Ranks all;
    std::optional<OpenCall> first;
    for (const OpenCall& open : graph_.open_calls()) {
      const Ranks departed = graph_.departed(open);
      if (!first && !departed.empty()) first = open;
      all.insert(departed.begin(), departed.end());
    }
    return first ? departure_fault(graph_, all, &*first) : MaybeFault();
  }

  MaybeFault timeout() const {
    for (const OpenCall& open : graph_.open_calls()) {
      if (open.call->overdue == 0) continue;
      const auto waits = graph_.deadlock(WaitGraph::Proof::Timeout);
      if (std::ranges::count(waits, open.call, &OpenCall::call) != 0)
        return deadlock_of(graph_, waits);
      const Ranks late = graph_.stragglers(open);
      return blame(Kind::Timeout, late,
                   member_of(graph_, open.rank->rank).label() +
                       " timed out: it waited its timeout of " +
                       wait_of(graph_, open, late, open.call->overdue) +
                       "\nCheck that every rank makes this call, or raise `timeout`.");
    }
    return std::nullopt;
  }

  // What only the ranks concerned can see: a link between two living ranks, or a message's size.
  Fault first_hand() const {
    const Report& report = std::ranges::find_if(graph_.reports, [](const auto& entry) {
                             return entry.second.symptom.has_value();
                           })->second;
    const Fault& symptom = *report.symptom;
    Ranks ranks(symptom.ranks.begin(), symptom.ranks.end());
    std::string text = symptom.what();
    const auto is_well = [&](int rank) {
      return heard_.contains(rank) && !graph_.has_raised(rank, report);
    };
    if (symptom.kind == Kind::PeerLost && std::ranges::all_of(ranks, is_well)) {
      ranks.insert(report.rank);
      text += "\nBoth are alive, so check the network between them: run `lightning-ring doctor`.";
    }
    if (symptom.kind == Kind::Mismatch) text += sources_of_messages(ranks);
    return blame(symptom.kind, ranks, text);
  }

  std::string sources_of_messages(const Ranks& ranks) const {
    std::string text;
    for (const auto& [rank, _, pending] : graph_.open_calls()) {
      const bool between = pending->peer == kNoRank || ranks.contains(pending->peer);
      if (!ranks.contains(rank->rank) || !between || pending->source.empty()) continue;
      text += "\n  rank " + std::to_string(rank->rank) + " is in " + describe(pending->call) +
              source_of(*pending);
    }
    return text;
  }

  std::set<std::string> hosts_of(const Ranks& ranks) const {
    std::set<std::string> hosts;
    for (const int rank : ranks) hosts.insert(member_of(graph_, rank).host);
    return hosts;
  }

  WaitGraph graph_;
  Ranks heard_;
};

}  // namespace

std::optional<Fault> find_trouble(const WaitGraph& graph, const Report& own) {
  for (const OpenCall& open : WaitGraph::open_calls(own)) {
    const Ranks departed = graph.departed(open);
    if (!only_aborted(graph, departed, open)) return departure_fault(graph, departed, &open);
  }
  if (std::ranges::none_of(own.groups, &GroupReport::stalled)) return std::nullopt;
  if (const auto versions = graph.disagreement(); !versions.empty()) {
    return disagreement_of(graph, versions);
  }
  if (const auto waits = graph.deadlock(); !waits.empty()) return deadlock_of(graph, waits);
  return std::nullopt;
}

std::map<std::uint64_t, Fault> find_aborted_groups(const WaitGraph& graph, const Report& own) {
  std::map<std::uint64_t, Fault> found;
  for (const OpenCall& open : WaitGraph::open_calls(own)) {
    // The calls ahead of a queued one may still end, and other ranks count on that.
    const Call& call = open.call->call;
    if (!call.is_message() && call.sequence != open.group->finished) continue;
    const Ranks departed = graph.departed(open);
    if (departed.empty() || !only_aborted(graph, departed, open)) continue;
    found.emplace(open.group->id, departure_fault(graph, departed, &open));
  }
  return found;
}

std::optional<Fault> find_absentees(const WaitGraph& graph, const Report& own,
                                    const std::vector<int>& members) {
  const Ranks gone = graph.gone();
  Ranks absent;
  for (const int rank : members) {
    const Report* const its = graph.report(rank);
    if (gone.contains(rank) || (its && its->left) || graph.has_raised(rank, own))
      absent.insert(rank);
  }
  absent.erase(own.rank);
  if (absent.empty()) return std::nullopt;
  return departure_fault(graph, absent, nullptr);
}

std::optional<Fault> find_those_who_gave_up(const WaitGraph& graph, const Report& own) {
  const Ranks gone = graph.gone();
  const auto is_ahead = [&](const GroupReport& theirs) {
    const GroupReport* const mine = own.group(theirs.id);
    return mine && !mine->closed && mine->entered < theirs.entered;
  };
  for (const auto& [rank, its] : graph.reports) {
    if (rank == own.rank || !(its.left || gone.contains(rank))) continue;
    if (!graph.has_raised(rank, own) && std::ranges::none_of(its.groups, is_ahead)) continue;
    return blame(Kind::PeerLost, {rank},
                 "lost " + listed(graph, {rank}) + " while " + listed(graph, {own.rank}) +
                     " made no call\n  " + fate_of(graph, rank, nullptr));
  }
  return std::nullopt;
}

Fault diagnose(WaitGraph graph) { return Diagnosis(std::move(graph)).verdict(); }

std::string describe_long_wait(const WaitGraph& graph, const OpenCall& open, double seconds) {
  const Member& self = member_of(graph, open.rank->rank);
  const std::string text =
      self.label() + " has waited " + wait_of(graph, open, graph.stragglers(open), seconds);
  const auto goes_first = [&](const auto& entry) {
    return entry.first < self.rank && entry.second.long_wait != Report::LongWait::None &&
           member_of(graph, entry.first).host == self.host;
  };
  if (std::ranges::any_of(graph.reports, goes_first)) return text.substr(0, text.find('\n'));
  return text + "\nIt waits on, up to `timeout`.";
}

}  // namespace ring
