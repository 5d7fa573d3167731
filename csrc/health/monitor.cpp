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
// For the reports that a worried rank has asked for.
constexpr Seconds kToAnswer(0.7);
// How long an inquiry waits for a rank that is said to be lost, and for any other.
constexpr Seconds kForSuspects(0.4), kForWitnesses(1);
// After this, the rank that should have decided is taken to have failed too.
constexpr Seconds kForVerdict(2.5);

constexpr std::size_t kLongestException = 2000;

Scene scene_of(const std::vector<Route>& routes) {
  Scene scene;
  for (const Route& route : routes) scene.members.push_back(route.member);
  return scene;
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

Monitor::Monitor(const Config& config, Exchange& exchange, std::shared_ptr<Alarm> alarm,
                 Notices& notices)
    : config_(config),
      exchange_(exchange),
      notices_(notices),
      gossip_(exchange, std::move(alarm), config.rank, config.routes, config.order,
              config.peer_timeout),
      scene_(scene_of(config.routes)),
      own_(scene_.reports[config.rank] = {config.rank}) {}

bool Monitor::listen(Seconds elapsed) {
  ticked_ = elapsed > Seconds();
  if (own_.testifies) inquiry_ += elapsed;
  bool heard = false;
  for (std::string& message : gossip_.receive(story_)) {
    auto news = decode(message, static_cast<int>(config_.routes.size()));
    if (!news) continue;
    if (const auto* verdict = std::get_if<Fault>(&*news)) {
      pronounce(*verdict);
      continue;
    }
    Report& report = std::get<Report>(*news);
    const Report* const known = scene_.report(report.rank);
    if (report.rank == own_.rank || (known && known->version >= report.version)) continue;
    hear(std::move(report), std::move(message));
    heard = true;
  }
  for (const int rank : ticked_ ? exchange_.take_heard() : Ranks()) {
    gossip_.note_alive(rank);
    const Report* const its = scene_.report(rank);
    if (std::ranges::count(own_.gone, rank) != 0 || (its && its->left)) last_bytes_ = Clock::now();
  }
  for (const auto& loss : gossip_.check(elapsed)) act_on(loss);
  own_.round_trip = static_cast<std::uint16_t>(gossip_.round_trip() / kTick);
  // Routine news waits for the tick, or a stall of n ranks would cost each of them n reviews.
  return ticked_ || urgent_ || (heard && own_.testifies);
}

// The longest that a question and its answer may take, from one side of the ring to the other.
Seconds Monitor::lag() const {
  Seconds sum{};
  for (const auto& [_, report] : scene_.reports) sum += report.round_trip * kTick;
  return sum;
}

Clock::time_point Monitor::last_bytes_due() const {
  return std::max(last_departure_, last_bytes_) +
         std::chrono::ceil<Clock::duration>(kLastBytes + 4 * gossip_.round_trip());
}

void Monitor::hear(Report report, std::string message) {
  gossip_.spread(message);
  story_[report.rank] = std::move(message);
  Report& known = scene_.reports[report.rank];
  asked_ = asked_ || (report.worry == Report::Worry::Asking && known.worry != report.worry);
  const auto newly_closed = [&](const GroupReport& group) {
    const GroupReport* const before = known.group(group.id);
    return group.closed && !(before && before->closed);
  };
  if (std::ranges::any_of(report.groups, newly_closed)) last_departure_ = Clock::now();
  if (report.testifies && !own_.testifies) own_.testifies = urgent_ = true;
  if (report.left) {
    gossip_.pass_over(report.rank);
    exchange_.forget(report.rank);
  }
  known = std::move(report);
  for (const int rank : known.gone) note_gone(rank);
}

void Monitor::act_on(const Gossip::Loss& loss) {
  const Member& peer = scene_.members[static_cast<std::size_t>(loss.rank)];
  switch (loss.kind) {
    case Gossip::Loss::Kind::Gone: return note_gone(loss.rank);
    case Gossip::Loss::Kind::Barred: return;
    case Gossip::Loss::Kind::OtherSecret:
      own_.other_secret.push_back(loss.rank);
      urgent_ = true;
      return complain(lost(self(), peer, "it holds another secret"));
    case Gossip::Loss::Kind::Silent:
      return complain(lost(self(), peer,
                           "no heartbeat for " + in_seconds(config_.peer_timeout.count()) +
                               (loss.detail.empty() ? "" : " (" + loss.detail + ")")));
  }
}

// Each rank repeats it, which dates its own counts after the death; see Scene::deserters.
void Monitor::note_gone(int rank) {
  if (std::ranges::count(own_.gone, rank) != 0) return;
  own_.gone.push_back(rank);
  urgent_ = true;
  last_departure_ = Clock::now();
  gossip_.pass_over(rank);
  exchange_.forget(rank);
}

void Monitor::complain(const Fault& fault) {
  if (own_.complaint) return;
  own_.complaint = fault;
  own_.testifies = urgent_ = true;
}

void Monitor::expect_alive(const std::vector<int>& members) {
  if (const auto fault = find_absentees(scene_, own_, members)) complain(*fault);
}

void Monitor::expect_nobody_gave_up() {
  if (const auto fault = find_those_who_gave_up(scene_, own_)) complain(*fault);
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

Fault Monitor::own_failure(const std::string& what) const {
  return {
      Fault::Kind::Local, {own_.rank}, self().label() + " cannot keep its connections: " + what};
}

std::map<std::uint64_t, Fault> Monitor::aborted_groups() const {
  if (own_.testifies) return {};  // a verdict is on its way
  return find_aborted_groups(scene_, own_);
}

void Monitor::pronounce(const Fault& verdict) {
  if (verdict_) return;
  verdict_ = verdict;
  gossip_.spread(story_[kNoRank] = encode(verdict));
}

void Monitor::review(std::vector<Status> groups) {
  if (verdict_) return;
  own_.groups.clear();
  for (Status& status : groups) {
    status.report.stalled = status.still > kStalled;
    own_.groups.push_back(status.report);
  }
  age_exception();
  if (!own_.testifies) {
    if (const auto trouble = find_trouble(scene_, own_)) complain(*trouble);
    worry(groups);
  }

  // While all goes well, nothing is sent but heartbeats.
  const auto noteworthy = [](const Report& report) {
    return report.testifies || report.failing ||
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
  if (own_.testifies && may_decide()) pronounce(diagnose(scene_));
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
  gossip_.spread(story_[own_.rank] = encode(own_));
}

void Monitor::worry(const std::vector<Status>& groups) {
  using enum Report::Worry;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const GroupReport& group = own_.groups[index];
    const Seconds overtime = groups[index].still - config_.warn_after;
    if (group.pending.empty() || overtime < Seconds()) continue;
    if (own_.worry == None) own_.worry = Asking;
    if (own_.worry != Asking || published_.worry == None || overtime < kToAnswer + 2 * lag())
      return;

    own_.worry = Warned;
    const auto weight = [](const Pending& call) {
      return std::pair(call.waiter != 0, !call.call.is_message());
    };
    const Stand stand{&own_, &group, &*std::ranges::max_element(group.pending, {}, weight)};
    return notices_.add_long_wait(describe_long_wait(scene_, stand, config_.warn_after.count()));
  }
  own_.worry = None;
}

bool Monitor::may_decide() const {
  Ranks suspects;
  bool complained = false;
  for (const auto& [_, report] : scene_.reports) {
    if (!report.complaint) continue;
    complained = true;
    if (report.complaint->kind != Fault::Kind::PeerLost) continue;
    suspects.insert(report.complaint->ranks.begin(), report.complaint->ranks.end());
  }
  if (!complained || own_.left) return false;
  if (inquiry_ > kForVerdict + 3 * lag()) return true;

  const Ranks gone = scene_.gone();
  Seconds needed{};
  for (const Member& member : scene_.present()) {
    const Report* const its = scene_.report(member.rank);
    if (gone.contains(member.rank) || (its && its->left)) continue;
    if (its && its->testifies) {
      if (member.rank < own_.rank) return false;
    } else {
      needed = std::max(needed, suspects.contains(member.rank) ? kForSuspects : kForWitnesses);
    }
  }
  // The majority is plain only once every rank has made its call.
  auto calls = scene_.disagreement();
  if (calls.empty()) calls = scene_.deadlock();
  const auto lacks_some = [&](const Stand& stand) {
    return calls.size() < stand.group->members.size();
  };
  if (std::ranges::any_of(calls, lacks_some)) needed = kForWitnesses;
  return needed == Seconds() || inquiry_ >= needed + 2 * lag();
}

}  // namespace ring
