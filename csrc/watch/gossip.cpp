#include "watch/gossip.h"

#include <algorithm>
#include <cstring>

#include "transport/sealed.h"
#include "transport/tcp.h"

namespace ring {
namespace {

constexpr std::uint64_t kGossipGroup = 0;

// A silent connection is dialled afresh. The listener waits longer, in case it is not.
constexpr Seconds kDiallerPatience(1.5), kListenerPatience(10);

// A port that refuses for this long has no process behind it. A moment of it may be a firewall's.
constexpr Seconds kRefusalsOfTheDead(1);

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

std::vector<std::string> Wire::exchange() {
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

pollfd Wire::watch() const {
  return {socket_.fd(), static_cast<short>(POLLIN | (out_.empty() ? 0 : POLLOUT)), 0};
}

Gossip::Gossip(Exchange& exchange, std::shared_ptr<Alarm> alarm, int rank,
               std::vector<Route> routes, std::vector<int> order, Seconds peer_timeout)
    : exchange_(exchange),
      alarm_(std::move(alarm)),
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
        neighbours_.emplace(peer,
                            Neighbour{exchange_.dial({kGossipGroup, peer}, route, alarm_), proven});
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

std::vector<std::string> Gossip::receive(const std::map<int, std::string>& story) {
  const auto greet = [&](int peer, Line& line, bool dialled) {
    for (Arrival& arrival : line.take()) {
      contacts_.push_back({peer, arrival.cable, dialled, Wire(std::move(arrival.socket))});
      contacts_.back().wire.send("");
      for (const auto& [_, message] : story) contacts_.back().wire.send(message);
    }
  };
  for (auto& [peer, neighbour] : neighbours_) greet(peer, *neighbour.line, true);
  for (const LinkName& link : exchange_.ringing(kGossipGroup)) {
    greet(link.peer, *exchange_.expect(link, nullptr), false);
  }

  std::vector<std::string> news;
  for (Contact& contact : contacts_) {
    for (std::string& message : contact.wire.exchange()) {
      contact.silence = {};
      if (const auto found = neighbours_.find(contact.peer); found != neighbours_.end()) {
        found->second = {found->second.line, true};
      }
      if (!message.empty()) news.push_back(std::move(message));
    }
  }
  drop_contacts();
  return news;
}

void Gossip::drop_contacts() {
  contacts_.remove_if([&](const Contact& contact) {
    const Seconds patience = contact.dialled ? kDiallerPatience : kListenerPatience;
    if (!contact.wire.broken() && contact.silence < patience) return false;
    const auto found = neighbours_.find(contact.peer);
    if (contact.dialled && found != neighbours_.end()) found->second.line->redial(contact.cable);
    return true;
  });
}

void Gossip::spread(std::string_view message) {
  for (Contact& contact : contacts_) contact.wire.send(message);
}

std::vector<Gossip::Loss> Gossip::check(Seconds elapsed) {
  if (elapsed > Seconds()) spread("");
  for (Contact& contact : contacts_) contact.silence += elapsed;
  std::vector<Loss> losses;
  for (auto& [rank, neighbour] : neighbours_) {
    if (auto loss = examine(rank, neighbour, elapsed)) losses.push_back(std::move(*loss));
  }
  for (const Loss& loss : losses) pass_over(loss.rank);
  return losses;
}

std::optional<Gossip::Loss> Gossip::examine(int rank, Neighbour& neighbour, Seconds elapsed) const {
  const Line::Status status = neighbour.line->status();
  if (status.state == Line::State::OtherSecret) return Loss{rank, Loss::Kind::OtherSecret};

  const bool refused = status.state == Line::State::Refused;
  neighbour.refusing = refused ? neighbour.refusing + elapsed : Seconds();
  // Its last words may still be unread.
  const bool in_contact = std::ranges::count(contacts_, rank, &Contact::peer) != 0;
  const bool local = routes_[static_cast<std::size_t>(rank)].transport == Transport::Shm;
  if (refused && !in_contact && (local || neighbour.refusing > kRefusalsOfTheDead)) {
    return Loss{rank, neighbour.must_answer ? Loss::Kind::Gone : Loss::Kind::Barred};
  }

  neighbour.silence += elapsed;
  if (!neighbour.must_answer || neighbour.silence < peer_timeout_ + kToRedial) return std::nullopt;
  return Loss{rank, Loss::Kind::Silent, status.reason};
}

void Gossip::watch(std::vector<pollfd>& descriptors) const {
  for (const Contact& contact : contacts_) descriptors.push_back(contact.wire.watch());
}

}  // namespace ring
