#include "health/monitor.h"

#include <algorithm>

#include "health/diagnosis.h"

namespace ring {
namespace {

// A call that stands still for this long is worth a report.
constexpr Seconds kStalled(0.3);
// A host goes on sending what a process wrote before it ended, and then closes the connection.
constexpr Seconds kLastBytes(3);

// The network's lag comes on top of each of these.
// For the reports that a long-waiting rank has asked for.
constexpr Seconds kToAnswer(0.7);
// How long an inquiry waits for a rank that is said to be lost, and for any other.
constexpr Seconds kForSuspects(0.4), kForOthers(1);
// After this, the rank that should have decided is taken to have failed too.
constexpr Seconds kForVerdict(2.5);

constexpr std::size_t kLongestException = 2000;

WaitGraph graph_of(const std::vector<Route>& routes) {
  WaitGraph graph;
  for (const Route& route : routes) graph.members.push_back(route.member);
  return graph;
}

std::uint64_t calls_in(const Report& report) {
  std::uint64_t calls = 0;
  for (const GroupReport& group : report.groups) {
    calls += group.entered;
    for (const Traffic& with : group.traffic)
      calls += with.sends + with.open_receives + with.received;
  }
  return calls;
}

}  // namespace

Monitor::Monitor(const Config& config, Connector& connector, std::shared_ptr<Wakeup> wakeup,
                 Notices& notices)
    : config_(config),
      connector_(connector),
      notices_(notices),
      gossip_(connector, std::move(wakeup), config.rank, config.routes, config.order,
              config.peer_timeout),
      graph_(graph_of(config.routes)),
      own_(graph_.reports[config.rank] = {config.rank}) {}

bool Monitor::listen(Seconds elapsed) {
  ticked_ = elapsed > Seconds();
  if (own_.knows_of_fault) inquiry_ += elapsed;
  bool heard = false;
  for (std::string& message : gossip_.receive(latest_news_)) {
    auto news = decode(message, static_cast<int>(config_.routes.size()));
    if (!news) continue;
    if (const auto* verdict = std::get_if<Fault>(&*news)) {
      set_verdict(*verdict);
      continue;
    }
    Report& report = std::get<Report>(*news);
    const Report* const known = graph_.report(report.rank);
    if (report.rank == own_.rank || (known && known->version >= report.version)) continue;
    hear(std::move(report), std::move(message));
    heard = true;
  }
  for (const int rank : ticked_ ? connector_.take_heard() : Ranks()) {
    gossip_.note_alive(rank);
    const Report* const its = graph_.report(rank);
    if (std::ranges::count(own_.gone, rank) != 0 || (its && its->left)) last_bytes_ = Clock::now();
  }
  for (const auto& loss : gossip_.check(elapsed)) act_on(loss);
  own_.round_trip = static_cast<std::uint16_t>(gossip_.round_trip() / kTick);
  // Routine news waits for the tick, or a stall of n ranks would cost each of them n reviews.
  return ticked_ || urgent_ || (heard && own_.knows_of_fault);
}

// The longest that a question and its answer may take, from one side of the ring to the other.
Seconds Monitor::lag() const {
  Seconds sum{};
  for (const auto& [_, report] : graph_.reports) sum += report.round_trip * kTick;
  return sum;
}

Clock::time_point Monitor::last_bytes_due() const {
  return std::max(last_departure_, last_bytes_) +
         std::chrono::ceil<Clock::duration>(kLastBytes + 4 * gossip_.round_trip());
}

void Monitor::hear(Report report, std::string message) {
  gossip_.spread(message);
  latest_news_[report.rank] = std::move(message);
  Report& known = graph_.reports[report.rank];
  asked_ = asked_ ||
           (report.long_wait == Report::LongWait::Asking && known.long_wait != report.long_wait);
  for (const GroupReport& group : report.groups) {
    const GroupReport* const before = known.group(group.id);
    if (!group.closed || (before && before->closed)) continue;
    // First, so that the links have acted on it by the time that a wait counts against the rank.
    if (group.all_finished()) connector_.note_finished(group.id, report.rank);
    last_departure_ = Clock::now();
  }
  if (report.knows_of_fault && !own_.knows_of_fault) own_.knows_of_fault = urgent_ = true;
  if (report.left) {
    gossip_.pass_over(report.rank);
    connector_.forget(report.rank);
  }
  known = std::move(report);
  for (const int rank : known.gone) note_gone(rank);
}

void Monitor::act_on(const Gossip::Loss& loss) {
  const Member& peer = graph_.members[static_cast<std::size_t>(loss.rank)];
  switch (loss.kind) {
    case Gossip::Loss::Kind::Gone: return note_gone(loss.rank);
    case Gossip::Loss::Kind::Barred: return;
    case Gossip::Loss::Kind::OtherSecret:
      own_.other_secret.push_back(loss.rank);
      urgent_ = true;
      return note_symptom(lost(self(), peer, "it holds another secret"));
    case Gossip::Loss::Kind::Silent:
      return note_symptom(lost(self(), peer,
                               "no heartbeat for " + in_seconds(config_.peer_timeout.count()) +
                                   (loss.detail.empty() ? "" : " (" + loss.detail + ")")));
  }
}

// Each rank repeats it, which dates its own counts after the death; see WaitGraph::departed.
void Monitor::note_gone(int rank) {
  if (std::ranges::count(own_.gone, rank) != 0) return;
  own_.gone.push_back(rank);
  urgent_ = true;
  last_departure_ = Clock::now();
  gossip_.pass_over(rank);
  connector_.forget(rank);
}

void Monitor::note_symptom(const Fault& fault) {
  if (own_.symptom) return;
  own_.symptom = fault;
  own_.knows_of_fault = urgent_ = true;
}

void Monitor::expect_alive(const std::vector<int>& members) {
  if (const auto fault = find_absentees(graph_, own_, members)) note_symptom(*fault);
}

void Monitor::expect_nobody_gave_up() {
  if (const auto fault = find_those_who_gave_up(graph_, own_)) note_symptom(*fault);
}

void Monitor::note_exception(const std::string& text, bool announced) {
  if (!announced && own_.failing) return;  // the first is the cause
  own_.exception = text.substr(0, kLongestException);
  entered_at_exception_.reset();
  if (!announced) return;
  ++own_.failures;
  own_.failing = urgent_ = true;
  calls_at_failure_.reset();
}

void Monitor::leave() { own_.left = urgent_ = true; }

void Monitor::see_farewell_through() {
  if (!own_.knows_of_fault && !verdict_) gossip_.drain();
}

Fault Monitor::own_failure(const std::string& what) const {
  return {
      Fault::Kind::Local, {own_.rank}, self().label() + " cannot keep its connections: " + what};
}

std::map<std::uint64_t, Fault> Monitor::aborted_groups() const {
  if (own_.knows_of_fault) return {};  // a verdict is on its way
  return find_aborted_groups(graph_, own_);
}

void Monitor::set_verdict(const Fault& verdict) {
  if (verdict_) return;
  verdict_ = verdict;
  gossip_.spread(latest_news_[kNoRank] = encode(verdict));
}

void Monitor::review(std::vector<Status> groups) {
  if (verdict_) return;
  own_.groups.clear();
  for (Status& status : groups) {
    status.report.stalled = status.still > kStalled;
    own_.groups.push_back(status.report);
  }
  age_exception();
  if (!own_.knows_of_fault) {
    if (const auto trouble = find_trouble(graph_, own_)) note_symptom(*trouble);
    check_long_waits(groups);
  }

  // While all goes well, nothing is sent but heartbeats.
  const auto noteworthy = [](const Report& report) {
    return report.knows_of_fault || report.failing ||
           std::ranges::any_of(report.groups, &GroupReport::stalled);
  };
  const auto closed = [](const Report& report) {
    std::vector<std::uint64_t> ids;
    for (const GroupReport& group : report.groups) {
      if (group.closed) ids.push_back(group.id);
    }
    return ids;
  };
  const bool changed = own_ != published_ && (noteworthy(own_) || noteworthy(published_));
  if (urgent_ || closed(own_) != closed(published_) || (ticked_ && (asked_ || changed))) publish();
  ticked_ = false;
  if (own_.knows_of_fault && may_decide()) set_verdict(diagnose(graph_));
}

// A rank is failing until its next call. Once a later collective has ended, it has recovered.
void Monitor::age_exception() {
  if (own_.failing) {
    if (!calls_at_failure_) calls_at_failure_ = calls_in(own_);
    own_.failing = *calls_at_failure_ == calls_in(own_);
  }
  if (own_.exception.empty()) return;
  if (!entered_at_exception_) {
    entered_at_exception_.emplace();
    for (const auto& group : own_.groups) (*entered_at_exception_)[group.id] = group.entered;
  }
  for (const GroupReport& group : own_.groups) {
    if (group.finished > (*entered_at_exception_)[group.id]) own_.exception.clear();
  }
}

void Monitor::publish() {
  ++own_.version;
  published_ = own_;
  urgent_ = asked_ = false;
  gossip_.spread(latest_news_[own_.rank] = encode(own_));
}

void Monitor::check_long_waits(const std::vector<Status>& groups) {
  using enum Report::LongWait;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const GroupReport& group = own_.groups[index];
    const Seconds overtime = groups[index].still - config_.warn_after;
    if (group.pending.empty() || overtime < Seconds()) continue;
    if (own_.long_wait == None) own_.long_wait = Asking;
    if (own_.long_wait != Asking || published_.long_wait == None ||
        overtime < kToAnswer + 2 * lag())
      return;

    own_.long_wait = Warned;
    const auto weight = [](const Pending& call) {
      return std::pair(call.waiter != 0, !call.call.is_message());
    };
    const OpenCall open{&own_, &group, &*std::ranges::max_element(group.pending, {}, weight)};
    return notices_.add_long_wait(describe_long_wait(graph_, open, config_.warn_after.count()));
  }
  own_.long_wait = None;
}

bool Monitor::may_decide() const {
  Ranks suspects;
  bool has_symptom = false;
  for (const auto& [_, report] : graph_.reports) {
    if (!report.symptom) continue;
    has_symptom = true;
    if (report.symptom->kind != Fault::Kind::PeerLost) continue;
    suspects.insert(report.symptom->ranks.begin(), report.symptom->ranks.end());
  }
  if (!has_symptom || own_.left) return false;
  if (inquiry_ > kForVerdict + 3 * lag()) return true;

  const Ranks gone = graph_.gone();
  Seconds needed{};
  for (const Member& member : graph_.present()) {
    const Report* const its = graph_.report(member.rank);
    if (gone.contains(member.rank) || (its && its->left)) continue;
    if (its && its->knows_of_fault) {
      if (member.rank < own_.rank) return false;
    } else {
      needed = std::max(needed, suspects.contains(member.rank) ? kForSuspects : kForOthers);
    }
  }
  // The majority is plain only once every rank has made its call.
  auto calls = graph_.disagreement();
  if (calls.empty()) calls = graph_.deadlock();
  const auto lacks_some = [&](const OpenCall& open) {
    return calls.size() < open.group->members.size();
  };
  if (std::ranges::any_of(calls, lacks_some)) needed = kForOthers;
  return needed == Seconds() || inquiry_ >= needed + 2 * lag();
}

}  // namespace ring
