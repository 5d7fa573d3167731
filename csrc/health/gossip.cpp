#include "health/gossip.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "transport/sealed.h"
#include "transport/tcp/tcp.h"

namespace ring {
namespace {

constexpr std::uint64_t kGossipGroup = 0;
constexpr std::uint32_t kLivenessChannel = 1;

// After this much silence, besides the round trips, another connection is dialled. The old one may
// be only slow, and is kept until then.
constexpr Seconds kDiallerPatience(1.5);
// Beyond peer_timeout, until a silent connection that nothing has replaced is closed.
constexpr Seconds kLastHope(10);

// A port that refuses for this long, once the liveness socket has gone, has no process behind it.
constexpr Seconds kRefusalsOfTheDead(1);

// Time for TCP to send a lost packet again five times, at intervals that double from 0.2 s.
constexpr Seconds kToDrain(7);

std::uint32_t checksum_of_text(std::string_view text) {
  return best_kernels().checksum(reinterpret_cast<const std::byte*>(text.data()), text.size(), 0);
}

}  // namespace

void Wire::send(std::string_view message) {
  if (message.size() > kLongest) return;
  const auto envelope =
      sealed(Envelope{static_cast<std::uint32_t>(message.size()), checksum_of_text(message), 0});
  out_.append(reinterpret_cast<const char*>(&envelope), sizeof envelope).append(message);
  flush();
  broken_ = broken_ || out_.size() > 4 * std::size_t{kLongest};
}

void Wire::flush() {
  if (!out_.empty()) out_.erase(0, socket_.write(out_.data(), out_.size()));
}

std::vector<std::string> Wire::pump() {
  flush();
  char buffer[16 * 1024];
  for (std::size_t bytes = sizeof buffer; bytes == sizeof buffer && in_.size() < 2 * kLongest;) {
    bytes = socket_.read(buffer, sizeof buffer);
    in_.append(buffer, bytes);
    broken_ = broken_ || (bytes == 0 && socket_.ended());
  }

  std::vector<std::string> messages;
  std::string_view rest = in_;
  for (Envelope envelope; rest.size() >= sizeof envelope;) {
    std::memcpy(&envelope, rest.data(), sizeof envelope);
    const bool sound = intact(envelope) && envelope.length <= kLongest;
    const std::string_view message = rest.substr(sizeof envelope, envelope.length);
    if (sound && message.size() < envelope.length) break;
    if (!sound || checksum_of_text(message) != envelope.payload_checksum) {
      broken_ = true;
      break;
    }
    messages.emplace_back(message);
    rest.remove_prefix(sizeof envelope + message.size());
  }
  in_.erase(0, in_.size() - rest.size());
  return messages;
}

bool Wire::delivered() const {
  return out_.empty() && socket_.flight().value_or(Socket::Flight{}).unacknowledged == 0;
}

pollfd Wire::watch() const {
  return {socket_.fd(), static_cast<short>(POLLIN | (out_.empty() ? 0 : POLLOUT)), 0};
}

Gossip::Gossip(Connector& connector, std::shared_ptr<Wakeup> wakeup, int rank,
               std::vector<Route> routes, std::vector<int> order, Seconds peer_timeout)
    : connector_(connector),
      wakeup_(std::move(wakeup)),
      rank_(rank),
      routes_(std::move(routes)),
      order_(std::move(order)),
      peer_timeout_(peer_timeout) {
  choose_neighbours();
}

void Gossip::choose_neighbours() {
  const std::size_t ranks = order_.size();
  const auto own = static_cast<std::size_t>(std::ranges::find(order_, rank_) - order_.begin());
  for (const std::size_t stride : {std::size_t{1}, ranks - 1}) {
    for (std::size_t steps = 1; steps < ranks; ++steps) {
      const int peer = order_[(own + steps * stride) % ranks];
      const Route& route = routes_.at(static_cast<std::size_t>(peer));
      if (passed_over_.contains(peer) || route.paths.empty()) continue;
      if (!neighbours_.contains(peer)) {
        if (steps == 1) proven_addresses_.insert(route.paths.front().address);
        const bool proven = route.transport == Transport::Shm ||
                            proven_addresses_.contains(route.paths.front().address);
        LivenessSocket liveness;
        if (route.transport == Transport::Tcp) {
          liveness = LivenessSocket(
              connector_.dial({kGossipGroup, peer, kLivenessChannel}, route, nullptr));
        }
        neighbours_.emplace(peer, Neighbour{connector_.dial({kGossipGroup, peer}, route, wakeup_),
                                            std::move(liveness), proven});
      }
      break;
    }
  }
}

void Gossip::pass_over(int rank) {
  if (!passed_over_.insert(rank).second) return;
  neighbours_.erase(rank);
  choose_neighbours();
}

std::vector<std::string> Gossip::receive(const std::map<int, std::string>& latest_news) {
  const auto greet = [&](int peer, Endpoint& endpoint, bool dialled) {
    for (Arrival& arrival : endpoint.take()) {
      for (Contact& old : contacts_) {
        if (old.peer == peer && old.cable == arrival.cable && old.dialled == dialled)
          old.replaced = true;
      }
      contacts_.push_back({peer, arrival.cable, dialled, Wire(std::move(arrival.socket))});
      contacts_.back().wire.send("");
      for (const auto& [_, message] : latest_news) contacts_.back().wire.send(message);
    }
  };
  for (auto& [peer, neighbour] : neighbours_) greet(peer, *neighbour.endpoint, true);
  for (const LinkName& link : connector_.waiting_links(kGossipGroup)) {
    // A liveness socket needs only to stay open, which it does in its endpoint.
    if (link.channel != kLivenessChannel)
      greet(link.peer, *connector_.expect(link, nullptr), false);
  }

  std::vector<std::string> news;
  for (Contact& contact : contacts_) {
    for (std::string& message : contact.wire.pump()) {
      contact.silence = {};
      if (const auto found = neighbours_.find(contact.peer); found != neighbours_.end()) {
        Neighbour& neighbour = found->second;
        neighbour.must_answer = true;
        neighbour.silence = neighbour.refusing = {};
        if (std::exchange(contact.doubted, false)) neighbour.endpoint->stop_dialling(contact.cable);
      }
      if (!message.empty()) news.push_back(std::move(message));
    }
  }
  drop_contacts();
  return news;
}

void Gossip::drop_contacts() {
  contacts_.remove_if([&](Contact& contact) {
    if (contact.replaced) return true;
    const auto found = neighbours_.find(contact.peer);
    if (contact.dialled && found != neighbours_.end() && !contact.doubted) {
      Endpoint& endpoint = *found->second.endpoint;
      contact.doubted =
          contact.wire.broken() || contact.silence > kDiallerPatience + 2 * endpoint.round_trip();
      if (contact.doubted) endpoint.redial(contact.cable);
    }
    return contact.wire.broken() || contact.silence > peer_timeout_ + kLastHope;
  });
}

// A peer's figure outlives its connections, as it is needed most when they have failed.
void Gossip::measure_round_trip() {
  for (const Contact& contact : contacts_) round_trips_[contact.peer] = {};
  for (const Contact& contact : contacts_) {
    round_trips_[contact.peer] = std::max(round_trips_[contact.peer], contact.wire.round_trip());
  }
  round_trip_ = {};
  for (const auto& [_, seconds] : round_trips_) round_trip_ = std::max(round_trip_, seconds);
  connector_.set_round_trip(round_trip_);
}

void Gossip::note_alive(int rank) {
  if (const auto found = neighbours_.find(rank); found != neighbours_.end())
    found->second.silence = {};
}

void Gossip::spread(std::string_view message) {
  for (Contact& contact : contacts_) contact.wire.send(message);
}

void Gossip::drain() {
  std::set<int> done = passed_over_;
  const auto is_done = [&](const Contact& contact) {
    return contact.wire.broken() || done.contains(contact.peer);
  };
  for (const auto start = Clock::now(); Clock::now() - start < kToDrain;) {
    for (Contact& contact : contacts_) {
      contact.wire.pump();
      if (!contact.wire.broken() && contact.wire.delivered()) done.insert(contact.peer);
    }
    if (std::ranges::all_of(contacts_, is_done)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<Gossip::Loss> Gossip::check(Seconds elapsed) {
  if (elapsed > Seconds()) {
    spread("");
    measure_round_trip();
    for (auto& [_, neighbour] : neighbours_) neighbour.liveness.tend();
  }
  for (Contact& contact : contacts_) contact.silence += elapsed;
  std::vector<Loss> losses;
  for (auto& [rank, neighbour] : neighbours_) {
    if (auto loss = examine(rank, neighbour, elapsed)) losses.push_back(std::move(*loss));
  }
  for (const Loss& loss : losses) pass_over(loss.rank);
  return losses;
}

std::optional<Gossip::Loss> Gossip::examine(int rank, Neighbour& neighbour, Seconds elapsed) const {
  const Endpoint::Status status = neighbour.endpoint->status();
  if (status.state == Endpoint::State::OtherSecret) return Loss{rank, Loss::Kind::OtherSecret};

  const bool refused = status.state == Endpoint::State::Refused;
  neighbour.refusing = refused ? neighbour.refusing + elapsed : Seconds();
  // Its last words may still be unread.
  const bool in_contact = std::ranges::any_of(contacts_, [&](const Contact& contact) {
    return contact.peer == rank && contact.silence < kDiallerPatience + 2 * round_trip_;
  });
  const bool local = routes_[static_cast<std::size_t>(rank)].transport == Transport::Shm;
  const bool dead =
      local || (neighbour.refusing > kRefusalsOfTheDead && !neighbour.liveness.holds());
  if (refused && !in_contact && dead) {
    return Loss{rank, neighbour.must_answer ? Loss::Kind::Gone : Loss::Kind::Barred};
  }

  neighbour.silence += elapsed;
  const Seconds patience = peer_timeout_ + kToRedial + 3 * neighbour.endpoint->round_trip();
  if (!neighbour.must_answer || neighbour.silence < patience) return std::nullopt;
  return Loss{rank, Loss::Kind::Silent, status.reason};
}

void Gossip::watch(std::vector<pollfd>& descriptors) const {
  for (const Contact& contact : contacts_) descriptors.push_back(contact.wire.watch());
}

}  // namespace ring
