#include "transport/connect/connector.h"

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

std::vector<Arrival> Endpoint::take() {
  if (!has_news()) return {};
  const std::lock_guard lock(mutex_);
  news_.store(false);
  return std::exchange(arrivals_, {});
}

void Endpoint::add(DialRequest request) {
  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  if (connector_) connector_->notify();
}

Endpoint::Status Endpoint::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void Endpoint::hand_over(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  std::erase_if(arrivals_, [&](const Arrival& old) { return old.cable == arrival.cable; });
  arrivals_.push_back(std::move(arrival));
  status_ = {};
  news_.store(true);
  if (user_) user_->notify();
}

void Endpoint::set_user(std::shared_ptr<Wakeup> user) {
  const std::lock_guard lock(mutex_);
  user_ = std::move(user);
}

void Endpoint::set_status(Status status) {
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
}

std::vector<Endpoint::DialRequest> Endpoint::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

Connector::Connector(Credentials self, std::shared_ptr<Wakeup> wakeup)
    : self_(std::move(self)), wakeup_(std::move(wakeup)) {
  if (!self_.secret.empty()) hmac(self_.secret, self_.token);  // throws now if it cannot work
}

void Connector::listen(Listener listener, std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  listeners_.emplace(group, std::move(listener));
  wakeup_->notify();
}

std::shared_ptr<Endpoint> Connector::dial(const LinkName& link, const Route& route,
                                          std::shared_ptr<Wakeup> user,
                                          std::shared_ptr<const Descriptor> memory) {
  auto endpoint = std::make_shared<Endpoint>(std::move(user), wakeup_);
  const std::lock_guard lock(mutex_);
  outbound_.push_back({link, route, endpoint, std::move(memory)});
  for (std::uint32_t cable = 0; cable < route.paths.size(); ++cable) endpoint->redial(cable);
  return endpoint;
}

std::shared_ptr<Endpoint> Connector::expect(const LinkName& link, std::shared_ptr<Wakeup> user) {
  const std::lock_guard lock(mutex_);
  auto endpoint = inbound_endpoint(link);
  endpoint->set_user(std::move(user));
  return endpoint;
}

std::shared_ptr<Endpoint> Connector::inbound_endpoint(const LinkName& link) {
  auto& endpoint = endpoints_[link];
  if (!endpoint) endpoint = std::make_shared<Endpoint>(nullptr, nullptr);
  return endpoint;
}

std::vector<LinkName> Connector::waiting_links(std::uint64_t group) const {
  const std::lock_guard lock(mutex_);
  std::vector<LinkName> links;
  for (auto at = endpoints_.lower_bound({group});
       at != endpoints_.end() && at->first.group == group; ++at) {
    if (at->second->has_news()) links.push_back(at->first);
  }
  return links;
}

void Connector::retire(std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  retired_.insert(group);
  listeners_.erase(group);
  wakeup_->notify();  // a socket stays open for as long as a poll holds it
  std::erase_if(endpoints_, [&](const auto& entry) { return entry.first.group == group; });
  outbound_.remove_if([&](const Outbound& outbound) { return outbound.link.group == group; });
  std::erase_if(finished_, [&](const auto& entry) { return entry.first == group; });
}

void Connector::forget(int peer) {
  const std::lock_guard lock(mutex_);
  forgotten_.insert(peer);
}

void Connector::note_finished(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  if (!retired_.contains(group)) finished_.emplace(group, peer);
}

bool Connector::has_finished(std::uint64_t group, int peer) const {
  const std::lock_guard lock(mutex_);
  return finished_.contains({group, peer});
}

std::set<int> Connector::take_heard() {
  const std::lock_guard lock(mutex_);
  std::set<int> peers;
  for (const auto& [link, endpoint] : endpoints_) {
    if (endpoint->take_heard()) peers.insert(link.peer);
  }
  return peers;
}

void Connector::set_round_trip(Seconds seconds) {
  const std::lock_guard lock(mutex_);
  round_trip_ = seconds;
}

std::optional<std::system_error> Connector::shortage() const {
  const std::lock_guard lock(mutex_);
  return shortage_;
}

// What meets a shortage is not polled, or it would wake the thread at once.
void Connector::advance(std::vector<pollfd>& descriptors) {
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
void Connector::accept(const Listener& listener, Clock::time_point now) {
  for (std::size_t count = 0; count < kMostUnproven / 4; ++count) {
    Socket socket = listener.accept();
    if (!socket) return;
    inbound_.push_back({{self_, std::move(socket), listener.is_local()}, now});
    if (advance(inbound_.back(), now)) inbound_.pop_back();
    if (inbound_.size() > kMostUnproven) drop_one_unproven();
  }
}

void Connector::drop_one_unproven() {
  auto victim = std::ranges::find_if(
      inbound_, [](const Inbound& inbound) { return !inbound.answering.greeted(); });
  if (victim == inbound_.end()) {
    victim = std::ranges::find_if(
        inbound_, [](const Inbound& inbound) { return inbound.answering.may_be_dropped(); });
  }
  if (victim != inbound_.end()) inbound_.erase(victim);
}

// These return true when there is nothing more to do.
bool Connector::advance(Inbound& inbound, Clock::time_point now) {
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
    inbound_endpoint(answering.link())
        ->hand_over({answering.cable(), std::move(answering.socket), std::move(answering.memory)});
  }
  const Seconds patience = answering.greeted() ? kLongestHandshake : kToShakeHands;
  const bool late = answering.may_be_dropped() && now - inbound.accepted_at > patience;
  return outcome == Admitted || outcome == Refused || retired || late;
}

bool Connector::advance(Outbound& outbound, Clock::time_point now) {
  const auto endpoint = outbound.endpoint.lock();
  if (!endpoint) return true;
  if (forgotten_.contains(outbound.link.peer)) endpoint->set_status({Endpoint::State::Ended});
  for (const Endpoint::DialRequest& request : endpoint->take_requests()) {
    outbound.attempts.remove_if([&](const Attempt& old) { return old.cable == request.cable; });
    if (request.delay) outbound.attempts.push_back({request.cable, after(now, *request.delay)});
  }
  if (endpoint->status().state >= Endpoint::State::Ended) return true;
  if (outbound.attempts.empty()) endpoint->set_status({});
  outbound.attempts.remove_if(
      [&](Attempt& attempt) { return advance(outbound, attempt, *endpoint, now); });
  endpoint->set_round_trip(std::max(outbound.round_trip, round_trip_));
  return false;
}

// Only one try is carried through, so both ends take the same connection.
bool Connector::advance(Outbound& outbound, Attempt& attempt, Endpoint& endpoint,
                        Clock::time_point now) {
  using enum Dialling::Outcome;
  using State = Endpoint::State;
  if (now >= attempt.next_at) start_try(outbound, attempt, endpoint, now);
  for (auto at = attempt.tries.begin(); at != attempt.tries.end();) {
    Dialling& dialling = at->dialling;
    const Socket& socket = dialling.socket;
    const bool newest = std::next(at) == attempt.tries.end();
    switch (dialling.advance(outbound.memory.get())) {
      case Connected:
        outbound.round_trip = socket.round_trip();
        endpoint.hand_over({attempt.cable, std::move(dialling.socket)});
        outbound.memory.reset();
        return true;
      case Retired: endpoint.set_status({State::Ended}); return true;
      case OtherSecret: endpoint.set_status({State::OtherSecret}); return true;
      case Failed:
        endpoint.set_status({socket.refused() ? State::Refused : State::Trying,
                             socket.ended() ? socket.why_ended() : "something else answers there"});
        if (newest) attempt.next_at = now + kTick / 2;
        attempt.tries.erase(newest ? attempt.tries.begin() : at, std::next(at));
        return false;
      case Pending:
        if (dialling.greeted()) outbound.round_trip = socket.round_trip();
        if (!newest) break;
        const Seconds patience = dialling.greeted() ? kToShakeHands : kToConnect;
        attempt.next_at = after(at->began_at, patience + 3 * endpoint.round_trip());
    }
    ++at;
  }
  return false;
}

void Connector::start_try(const Outbound& outbound, Attempt& attempt, Endpoint& endpoint,
                          Clock::time_point now) {
  std::list<Try>& tries = attempt.tries;
  if (!tries.empty()) {
    const bool greeted = tries.back().dialling.greeted();
    // A refusal stands, as the next one may be only slow to come.
    if (endpoint.status().state != Endpoint::State::Refused) {
      endpoint.set_status({Endpoint::State::Trying, greeted
                                                        ? "its host answers, but the rank does not"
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
    endpoint.set_status({Endpoint::State::Trying, shortage.what()});
  }
}

}  // namespace ring
