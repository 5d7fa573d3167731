#include "transport/group_links.h"

#include <algorithm>
#include <stdexcept>

#include "transport/shm/shm.h"

namespace ring {

GroupLinks::GroupLinks(Connector* connector, std::shared_ptr<Wakeup> wakeup, Config config)
    : connector_(connector), wakeup_(std::move(wakeup)), config_(std::move(config)) {
  for (const Route& way : config_.routes) {
    if (way.paths.size() > kMostCables) {
      throw std::invalid_argument("a link can use " + std::to_string(kMostCables) +
                                  " cables at most; list fewer `interfaces`");
    }
  }
}

GroupLinks::~GroupLinks() {
  if (connector_) connector_->retire(config_.group);
}

LinkName GroupLinks::name(int peer, std::uint32_t channel) const {
  return {config_.group, route(peer).member.rank, channel};
}

std::unique_ptr<Sender> GroupLinks::dial(int peer, std::uint32_t channel) {
  const Route& way = route(peer);
  std::unique_ptr<Sender> out;
  if (way.transport == Transport::Tcp) {
    out = make_tcp_sender(way, connector_->dial(name(peer, channel), way, wakeup_),
                          config_.geometry, config_.policy);
  } else {
    const std::size_t bytes = shm_link_bytes(config_.geometry);
    const auto memory = std::make_shared<const Descriptor>(make_shared_memory(bytes));
    out = make_shm_sender(way.member, connector_->dial(name(peer, channel), way, wakeup_, memory),
                          std::make_shared<Mapping>(*memory, bytes), config_.geometry);
  }
  senders_.push_back(out.get());
  return out;
}

std::unique_ptr<Receiver> GroupLinks::expect(int peer, std::uint32_t channel) {
  auto early = unclaimed_.extract(name(peer, channel));
  return early ? std::move(early.mapped()) : open_receiver(peer, channel);
}

std::unique_ptr<Receiver> GroupLinks::open_receiver(int peer, std::uint32_t channel) {
  const Route& way = route(peer);
  auto endpoint = connector_->expect(name(peer, channel), wakeup_);
  auto in = way.transport == Transport::Tcp
                ? make_tcp_receiver(way.member, std::move(endpoint), config_.geometry)
                : make_shm_receiver(way.member, std::move(endpoint), config_.geometry);
  receivers_[name(peer, channel)] = in.get();
  return in;
}

bool GroupLinks::all_share_memory() const {
  const auto is_shm = [](const Route& way) { return way.transport == Transport::Shm; };
  return ranks() > 1 && std::ranges::all_of(config_.routes, is_shm);
}

void GroupLinks::hand_out_common_memory(std::size_t bytes) {
  common_memory_ = std::make_shared<const Descriptor>(make_shared_memory(bytes));
  for (int peer = 1; peer < static_cast<int>(ranks()); ++peer) {
    handouts_.push_back(
        connector_->dial(name(peer, kCommonMemory), route(peer), nullptr, common_memory_));
  }
}

bool GroupLinks::has_common_memory() {
  if (common_memory_ || !all_share_memory()) return true;
  for (Arrival& arrival : connector_->expect(name(0, kCommonMemory), wakeup_)->take()) {
    common_memory_ = std::make_shared<const Descriptor>(std::move(arrival.memory));
  }
  return static_cast<bool>(common_memory_);
}

const Descriptor& GroupLinks::common_memory() { return *common_memory_; }

void GroupLinks::tend(Seconds elapsed) {
  if (!connector_) return;
  std::erase_if(handouts_, [](const auto& endpoint) { return endpoint->has_news(); });
  // A peer may send long before this rank receives, and must not take that for a dead cable.
  for (const LinkName& link : connector_->waiting_links(config_.group)) {
    const auto from = std::ranges::find(config_.routes, link.peer,
                                        [](const Route& way) { return way.member.rank; });
    if (from == config_.routes.end() || from->transport != Transport::Tcp) continue;
    if (receivers_.contains(link)) continue;
    unclaimed_[link] = open_receiver(static_cast<int>(from - config_.routes.begin()), link.channel);
  }
  for (const auto& [link, in] : receivers_) in->tend(elapsed);
  for (Sender* out : senders_) out->tend(elapsed);
}

bool GroupLinks::delivered() const { return std::ranges::all_of(senders_, &Sender::delivered); }

std::uint64_t GroupLinks::wire_bytes() const {
  std::uint64_t total = 0;
  for (const Sender* out : senders_) total += out->wire_bytes();
  return total;
}

}  // namespace ring
