#include "transport/exchange.h"

#include <algorithm>
#include <system_error>

namespace ring {
namespace {

// A fresh attempt finds a mended link sooner than the kernel's back-off does.
constexpr Seconds kToConnect(1), kToShakeHands(5);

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

void Line::redial(std::uint32_t cable, Seconds delay) {
  const std::lock_guard lock(mutex_);
  wishes_.emplace_back(cable, delay);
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

std::vector<std::pair<std::uint32_t, Seconds>> Line::take_wishes() {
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

void Exchange::advance(std::vector<pollfd>& descriptors) {
  const std::lock_guard lock(mutex_);
  const auto now = Clock::now();
  inbound_.remove_if([&](Inbound& inbound) { return advance(inbound, now); });
  bool accepted_all = true;
  for (const auto& [_, listener] : listeners_) {
    try {
      accept(listener, now);
      descriptors.push_back({listener.fd(), POLLIN, 0});
    } catch (const std::system_error&) {
      if (now - accepted_all_at_ > kLongestShortage) throw;
      drop_one_unproven();
      accepted_all = false;  // and it is not polled, or it would wake the thread at once
    }
  }
  if (accepted_all) accepted_all_at_ = now;
  for (const Inbound& inbound : inbound_) {
    descriptors.push_back({inbound.answering.socket.fd(), POLLIN, 0});
  }
  outbound_.remove_if([&](Outbound& outbound) { return advance(outbound, now); });
  for (const Outbound& outbound : outbound_) {
    for (const Attempt& attempt : outbound.attempts) {
      if (attempt.dialling) descriptors.push_back(attempt.dialling->watch());
    }
  }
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
  const auto outcome = answering.advance();
  const bool retired = answering.greeted() && retired_.contains(answering.link().group);
  if (outcome == Greeted) answering.challenge(retired);
  if (outcome == Admitted && !retired) {
    inbound_line(answering.link())
        ->hand_over({answering.cable(), std::move(answering.socket), std::move(answering.memory)});
  }
  const bool late = answering.may_be_dropped() && now - inbound.accepted_at > kToShakeHands;
  return outcome == Admitted || outcome == Refused || retired || late;
}

bool Exchange::advance(Outbound& outbound, Clock::time_point now) {
  const auto line = outbound.line.lock();
  if (!line) return true;
  if (forgotten_.contains(outbound.link.peer)) line->set_status({Line::State::Ended});
  for (const auto& [cable, delay] : line->take_wishes()) {
    outbound.attempts.push_back({cable, after(now, delay)});
  }
  if (line->status().state >= Line::State::Ended) return true;
  outbound.attempts.remove_if(
      [&](Attempt& attempt) { return advance(outbound, attempt, *line, now); });
  return false;
}

bool Exchange::advance(Outbound& outbound, Attempt& attempt, Line& line, Clock::time_point now) {
  using enum Dialling::Outcome;
  using State = Line::State;
  if (now < attempt.at) return false;
  const Transport transport = outbound.route.transport;
  if (!attempt.dialling) {
    attempt.at = now;
    try {
      attempt.dialling.emplace(self_, connect_by(transport, outbound.route.paths.at(attempt.cable)),
                               transport == Transport::Shm, outbound.link, attempt.cable);
    } catch (const std::system_error& shortage) {
      attempt.short_since = std::min(attempt.short_since, now);
      if (now - attempt.short_since > kLongestShortage) throw;
      line.set_status({State::Trying, shortage.what()});
      return false;
    }
    attempt.short_since = Clock::time_point::max();
  }
  Dialling& dialling = *attempt.dialling;
  const Socket& socket = dialling.socket;
  switch (dialling.advance(outbound.memory.get())) {
    case Connected:
      line.hand_over({attempt.cable, std::move(dialling.socket)});
      outbound.memory.reset();
      return true;
    case Retired: line.set_status({State::Ended}); return true;
    case OtherSecret: line.set_status({State::OtherSecret}); return true;
    case Failed:
      line.set_status({socket.refused() ? State::Refused : State::Trying,
                       socket.ended() ? socket.why_ended() : "something else answers there"});
      attempt.at = now + kTick / 2;
      break;
    case Pending:
      if (now - attempt.at < (dialling.greeted() ? kToShakeHands : kToConnect)) return false;
      line.set_status({State::Trying, dialling.greeted() ? "its host answers, but the rank does not"
                                                         : "its host does not answer"});
      alarm_->ring();
      break;
  }
  attempt.dialling.reset();
  return false;
}

}  // namespace ring
