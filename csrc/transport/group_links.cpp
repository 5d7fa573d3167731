#include "transport/group_links.h"

#include <algorithm>
#include <stdexcept>

#include "transport/shm/shm.h"

namespace ring {
namespace {

// The link takes each stream for a cable, and so spreads its pieces over them.
Route with_streams(Route route, std::size_t streams) {
  const std::vector<Path> cables = route.paths;
  for (std::size_t count = 2;
       count <= std::min(streams, kMostStreams) && count * cables.size() <= kMostCables; ++count) {
    route.paths.insert(route.paths.end(), cables.begin(), cables.end());
  }
  return route;
}

}  // namespace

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

std::unique_ptr<Sender> GroupLinks::dial(int peer, std::uint32_t channel, Width width) {
  const Route& way = route(peer);
  std::unique_ptr<Sender> out;
  if (way.transport == Transport::Tcp) {
    const Route all = with_streams(way, width == Width::Wide ? config_.geometry.streams : 1);
    out = make_tcp_sender(all, connector_->dial(name(peer, channel), all, wakeup_), geometry(width),
                          config_.policy);
  } else {
    const std::size_t bytes = shm_link_bytes(geometry(width));
    const auto memory = std::make_shared<const Descriptor>(make_shared_memory(bytes));
    out = make_shm_sender(way.member, connector_->dial(name(peer, channel), way, wakeup_, memory),
                          std::make_shared<Mapping>(*memory, bytes), geometry(width));
  }
  senders_.push_back(out.get());
  return out;
}

std::unique_ptr<Receiver> GroupLinks::expect(int peer, std::uint32_t channel, Width width) {
  auto early = unclaimed_.extract(name(peer, channel));
  return early ? std::move(early.mapped()) : open_receiver(peer, channel, width);
}

// A TCP receiver holds only what it is sent, so a wide one suits any sender.
std::unique_ptr<Receiver> GroupLinks::open_receiver(int peer, std::uint32_t channel, Width width) {
  const Route& way = route(peer);
  auto endpoint = connector_->expect(name(peer, channel), wakeup_);
  auto in = way.transport == Transport::Tcp
                ? make_tcp_receiver(way.member, std::move(endpoint), geometry(Width::Wide))
                : make_shm_receiver(way.member, std::move(endpoint), geometry(width));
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
    unclaimed_[link] =
        open_receiver(static_cast<int>(from - config_.routes.begin()), link.channel, Width::Wide);
  }
  for (const auto& [link, in] : receivers_) {
    in->tend(elapsed);
    const std::size_t backlog = in->take_backlog();
    if (backlog == 0) continue;
    for (Sender* out : senders_) {
      if (out->peer().rank == link.peer) out->expect_answer_behind(backlog);
    }
  }
  for (Sender* out : senders_) {
    // Its last acknowledgement may have been lost with a connection. A call that it never entered
    // still cannot end, as each needs a piece from it.
    if (connector_->has_finished(config_.group, out->peer().rank)) out->expect_no_answer();
    out->tend(elapsed);
  }
}

bool GroupLinks::delivered() const { return std::ranges::all_of(senders_, &Sender::delivered); }

std::uint64_t GroupLinks::wire_bytes() const {
  std::uint64_t total = 0;
  for (const Sender* out : senders_) total += out->wire_bytes();
  return total;
}

}  // namespace ring
