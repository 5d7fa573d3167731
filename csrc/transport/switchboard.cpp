#include "transport/switchboard.h"

#include <algorithm>
#include <stdexcept>

#include "transport/shm/shm.h"

namespace ring {

Switchboard::Switchboard(Exchange* exchange, std::shared_ptr<Alarm> alarm, Config config)
    : exchange_(exchange), alarm_(std::move(alarm)), config_(std::move(config)) {
  for (const Route& way : config_.routes) {
    if (way.paths.size() > kMostCables) {
      throw std::invalid_argument("a link can use " + std::to_string(kMostCables) +
                                  " cables at most; list fewer `interfaces`");
    }
  }
}

Switchboard::~Switchboard() {
  if (exchange_) exchange_->retire(config_.group);
}

LinkName Switchboard::name(int peer, std::uint32_t channel) const {
  return {config_.group, route(peer).member.rank, channel};
}

std::unique_ptr<Sender> Switchboard::dial(int peer, std::uint32_t channel) {
  const Route& way = route(peer);
  std::unique_ptr<Sender> out;
  if (way.transport == Transport::Tcp) {
    out = make_tcp_sender(way, exchange_->dial(name(peer, channel), way, alarm_), config_.geometry,
                          config_.policy);
  } else {
    const std::size_t bytes = shm_link_bytes(config_.geometry);
    const auto memory = std::make_shared<const Descriptor>(make_shared_memory(bytes));
    out = make_shm_sender(way.member, exchange_->dial(name(peer, channel), way, alarm_, memory),
                          std::make_shared<Mapping>(*memory, bytes), config_.geometry);
  }
  senders_.push_back(out.get());
  return out;
}

std::unique_ptr<Receiver> Switchboard::expect(int peer, std::uint32_t channel) {
  auto early = unclaimed_.extract(name(peer, channel));
  return early ? std::move(early.mapped()) : open_receiver(peer, channel);
}

std::unique_ptr<Receiver> Switchboard::open_receiver(int peer, std::uint32_t channel) {
  const Route& way = route(peer);
  auto line = exchange_->expect(name(peer, channel), alarm_);
  auto in = way.transport == Transport::Tcp
                ? make_tcp_receiver(way.member, std::move(line), config_.geometry)
                : make_shm_receiver(way.member, std::move(line), config_.geometry);
  receivers_[name(peer, channel)] = in.get();
  return in;
}

bool Switchboard::all_share_memory() const {
  const auto is_shm = [](const Route& way) { return way.transport == Transport::Shm; };
  return ranks() > 1 && std::ranges::all_of(config_.routes, is_shm);
}

void Switchboard::hand_out_common_memory(std::size_t bytes) {
  common_memory_ = std::make_shared<const Descriptor>(make_shared_memory(bytes));
  for (int peer = 1; peer < static_cast<int>(ranks()); ++peer) {
    handouts_.push_back(
        exchange_->dial(name(peer, kCommonMemory), route(peer), nullptr, common_memory_));
  }
}

bool Switchboard::has_common_memory() {
  if (common_memory_ || !all_share_memory()) return true;
  for (Arrival& arrival : exchange_->expect(name(0, kCommonMemory), alarm_)->take()) {
    common_memory_ = std::make_shared<const Descriptor>(std::move(arrival.memory));
  }
  return static_cast<bool>(common_memory_);
}

const Descriptor& Switchboard::common_memory() { return *common_memory_; }

void Switchboard::tend(Seconds elapsed) {
  if (!exchange_) return;
  std::erase_if(handouts_, [](const auto& line) { return line->has_news(); });
  // A peer may send long before this rank receives, and must not take that for a dead cable.
  for (const LinkName& link : exchange_->ringing(config_.group)) {
    const auto from = std::ranges::find(config_.routes, link.peer,
                                        [](const Route& way) { return way.member.rank; });
    if (from == config_.routes.end() || from->transport != Transport::Tcp) continue;
    if (receivers_.contains(link)) continue;
    unclaimed_[link] = open_receiver(static_cast<int>(from - config_.routes.begin()), link.channel);
  }
  for (const auto& [link, in] : receivers_) in->tend(elapsed);
  for (Sender* out : senders_) out->tend(elapsed);
}

bool Switchboard::delivered() const { return std::ranges::all_of(senders_, &Sender::delivered); }

std::uint64_t Switchboard::wire_bytes() const {
  std::uint64_t total = 0;
  for (const Sender* out : senders_) total += out->wire_bytes();
  return total;
}

}  // namespace ring
