#include "transport/connect/exchange.h"

#include <algorithm>
#include <system_error>

namespace ring {
namespace {

// Until a fresh try starts, besides the round trips.
constexpr Seconds kToConnect(1), kToShakeHands(5);
// For a handshake on the slowest of links.
constexpr Seconds kLongestHandshake(60);

// How long a connection may wait because this process has run out of descriptors.
constexpr Seconds kLongestShortage(10);

// Connections that have yet to prove themselves. Beyond it, a new one pushes out an old one.
constexpr std::size_t kMostUnproven = 128;

Clock::time_point after(Clock::time_point now, Seconds delay) {
  return now + std::chrono::duration_cast<Clock::duration>(delay);
}

Socket connect_by(Transport transport, const Path& path) {
  if (transport == Transport::Shm) return Socket::connect_local(path.address);
  return Socket::connect_tcp(path.address, path.port, path.pinned ? path.interface : "");
}

}  // namespace

std::vector<Arrival> Line::take() {
  if (!has_news()) return {};
  const std::lock_guard lock(mutex_);
  news_.store(false);
  return std::exchange(arrivals_, {});
}

void Line::wish(Wish wish) {
  const std::lock_guard lock(mutex_);
  wishes_.push_back(wish);
  if (exchange_) exchange_->ring();
}

Line::Status Line::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void Line::hand_over(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  std::erase_if(arrivals_, [&](const Arrival& old) { return old.cable == arrival.cable; });
  arrivals_.push_back(std::move(arrival));
  status_ = {};
  news_.store(true);
  if (user_) user_->ring();
}

void Line::set_user(std::shared_ptr<Alarm> user) {
  const std::lock_guard lock(mutex_);
  user_ = std::move(user);
}

void Line::set_status(Status status) {
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
}

std::vector<Line::Wish> Line::take_wishes() {
  const std::lock_guard lock(mutex_);
  return std::exchange(wishes_, {});
}

Exchange::Exchange(Credentials self, std::shared_ptr<Alarm> alarm)
    : self_(std::move(self)), alarm_(std::move(alarm)) {
  if (!self_.secret.empty()) hmac(self_.secret, self_.token);  // throws now if it cannot work
}

void Exchange::listen(Listener listener, std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  listeners_.emplace(group, std::move(listener));
  alarm_->ring();
}

std::shared_ptr<Line> Exchange::dial(const LinkName& link, const Route& route,
                                     std::shared_ptr<Alarm> user,
                                     std::shared_ptr<const Descriptor> memory) {
  auto line = std::make_shared<Line>(std::move(user), alarm_);
  const std::lock_guard lock(mutex_);
  outbound_.push_back({link, route, line, std::move(memory)});
  for (std::uint32_t cable = 0; cable < route.paths.size(); ++cable) line->redial(cable);
  return line;
}

std::shared_ptr<Line> Exchange::expect(const LinkName& link, std::shared_ptr<Alarm> user) {
  const std::lock_guard lock(mutex_);
  auto line = inbound_line(link);
  line->set_user(std::move(user));
  return line;
}

std::shared_ptr<Line> Exchange::inbound_line(const LinkName& link) {
  auto& line = lines_[link];
  if (!line) line = std::make_shared<Line>(nullptr, nullptr);
  return line;
}

std::vector<LinkName> Exchange::ringing(std::uint64_t group) const {
  const std::lock_guard lock(mutex_);
  std::vector<LinkName> links;
  for (auto at = lines_.lower_bound({group}); at != lines_.end() && at->first.group == group;
       ++at) {
    if (at->second->has_news()) links.push_back(at->first);
  }
  return links;
}

void Exchange::retire(std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  retired_.insert(group);
  listeners_.erase(group);
  alarm_->ring();  // a socket stays open for as long as a poll holds it
  std::erase_if(lines_, [&](const auto& entry) { return entry.first.group == group; });
  outbound_.remove_if([&](const Outbound& outbound) { return outbound.link.group == group; });
}

void Exchange::forget(int peer) {
  const std::lock_guard lock(mutex_);
  forgotten_.insert(peer);
}

std::set<int> Exchange::take_heard() {
  const std::lock_guard lock(mutex_);
  std::set<int> peers;
  for (const auto& [link, line] : lines_) {
    if (line->take_heard()) peers.insert(link.peer);
  }
  return peers;
}

void Exchange::set_round_trip(Seconds seconds) {
  const std::lock_guard lock(mutex_);
  round_trip_ = seconds;
}

std::optional<std::system_error> Exchange::shortage() const {
  const std::lock_guard lock(mutex_);
  return shortage_;
}

// What meets a shortage is not polled, or it would wake the thread at once.
void Exchange::advance(std::vector<pollfd>& descriptors) {
  const std::lock_guard lock(mutex_);
  const auto now = Clock::now();
  if (!std::exchange(shortage_, std::nullopt)) short_since_ = now;
  inbound_.remove_if([&](Inbound& inbound) { return advance(inbound, now); });
  for (const auto& [_, listener] : listeners_) {
    try {
      accept(listener, now);
      descriptors.push_back({listener.fd(), POLLIN, 0});
    } catch (const std::system_error& shortage) {
      shortage_ = shortage;
      drop_one_unproven();
    }
  }
  for (const Inbound& inbound : inbound_) {
    if (!shortage_) descriptors.push_back({inbound.answering.socket.fd(), POLLIN, 0});
  }
  outbound_.remove_if([&](Outbound& outbound) { return advance(outbound, now); });
  for (const Outbound& outbound : outbound_) {
    for (const Attempt& attempt : outbound.attempts) {
      for (const Try& each : attempt.tries) descriptors.push_back(each.dialling.watch());
    }
  }
  if (shortage_ && now - short_since_ > kLongestShortage) throw *shortage_;
}

// A few at a turn, so that a flood of them cannot hold up the heartbeats.
void Exchange::accept(const Listener& listener, Clock::time_point now) {
  for (std::size_t count = 0; count < kMostUnproven / 4; ++count) {
    Socket socket = listener.accept();
    if (!socket) return;
    inbound_.push_back({{self_, std::move(socket), listener.is_local()}, now});
    if (advance(inbound_.back(), now)) inbound_.pop_back();
    if (inbound_.size() > kMostUnproven) drop_one_unproven();
  }
}

void Exchange::drop_one_unproven() {
  auto victim = std::ranges::find_if(
      inbound_, [](const Inbound& inbound) { return !inbound.answering.greeted(); });
  if (victim == inbound_.end()) {
    victim = std::ranges::find_if(
        inbound_, [](const Inbound& inbound) { return inbound.answering.may_be_dropped(); });
  }
  if (victim != inbound_.end()) inbound_.erase(victim);
}

// These return true when there is nothing more to do.
bool Exchange::advance(Inbound& inbound, Clock::time_point now) {
  using enum Answering::Outcome;
  Answering& answering = inbound.answering;
  auto outcome = Pending;
  try {
    outcome = answering.advance();
  } catch (const std::system_error& shortage) {
    shortage_ = shortage;
  }
  const bool retired = answering.greeted() && retired_.contains(answering.link().group);
  if (outcome == Greeted) answering.challenge(retired);
  if (outcome == Admitted && !retired) {
    inbound_line(answering.link())
        ->hand_over({answering.cable(), std::move(answering.socket), std::move(answering.memory)});
  }
  const Seconds patience = answering.greeted() ? kLongestHandshake : kToShakeHands;
  const bool late = answering.may_be_dropped() && now - inbound.accepted_at > patience;
  return outcome == Admitted || outcome == Refused || retired || late;
}

bool Exchange::advance(Outbound& outbound, Clock::time_point now) {
  const auto line = outbound.line.lock();
  if (!line) return true;
  if (forgotten_.contains(outbound.link.peer)) line->set_status({Line::State::Ended});
  for (const Line::Wish& wish : line->take_wishes()) {
    outbound.attempts.remove_if([&](const Attempt& old) { return old.cable == wish.cable; });
    if (wish.delay) outbound.attempts.push_back({wish.cable, after(now, *wish.delay)});
  }
  if (line->status().state >= Line::State::Ended) return true;
  if (outbound.attempts.empty()) line->set_status({});
  outbound.attempts.remove_if(
      [&](Attempt& attempt) { return advance(outbound, attempt, *line, now); });
  line->set_round_trip(std::max(outbound.round_trip, round_trip_));
  return false;
}

// Only one try is carried through, so both ends take the same connection.
bool Exchange::advance(Outbound& outbound, Attempt& attempt, Line& line, Clock::time_point now) {
  using enum Dialling::Outcome;
  using State = Line::State;
  if (now >= attempt.next_at) start_try(outbound, attempt, line, now);
  for (auto at = attempt.tries.begin(); at != attempt.tries.end();) {
    Dialling& dialling = at->dialling;
    const Socket& socket = dialling.socket;
    const bool newest = std::next(at) == attempt.tries.end();
    switch (dialling.advance(outbound.memory.get())) {
      case Connected:
        outbound.round_trip = socket.round_trip();
        line.hand_over({attempt.cable, std::move(dialling.socket)});
        outbound.memory.reset();
        return true;
      case Retired: line.set_status({State::Ended}); return true;
      case OtherSecret: line.set_status({State::OtherSecret}); return true;
      case Failed:
        line.set_status({socket.refused() ? State::Refused : State::Trying,
                         socket.ended() ? socket.why_ended() : "something else answers there"});
        if (newest) attempt.next_at = now + kTick / 2;
        attempt.tries.erase(newest ? attempt.tries.begin() : at, std::next(at));
        return false;
      case Pending:
        if (dialling.greeted()) outbound.round_trip = socket.round_trip();
        if (!newest) break;
        const Seconds patience = dialling.greeted() ? kToShakeHands : kToConnect;
        attempt.next_at = after(at->began_at, patience + 3 * line.round_trip());
    }
    ++at;
  }
  return false;
}

void Exchange::start_try(const Outbound& outbound, Attempt& attempt, Line& line,
                         Clock::time_point now) {
  std::list<Try>& tries = attempt.tries;
  if (!tries.empty()) {
    const bool greeted = tries.back().dialling.greeted();
    // A refusal stands, as the next one may be only slow to come.
    if (line.status().state != Line::State::Refused) {
      line.set_status({Line::State::Trying, greeted ? "its host answers, but the rank does not"
                                                    : "its host does not answer"});
    }
    const bool outrun = greeted && !tries.front().dialling.greeted();
    if (outrun || now - tries.front().began_at > kLongestHandshake) tries.pop_front();
    if (tries.size() > 1) tries.pop_back();
  }
  const Transport transport = outbound.route.transport;
  try {
    tries.push_back({{self_, connect_by(transport, outbound.route.paths.at(attempt.cable)),
                      transport == Transport::Shm, outbound.link, attempt.cable},
                     now});
  } catch (const std::system_error& shortage) {
    shortage_ = shortage;
    line.set_status({Line::State::Trying, shortage.what()});
  }
}

}  // namespace ring
