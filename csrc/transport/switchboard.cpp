#include "transport/switchboard.h"

#include <algorithm>
#include <stdexcept>

#include "transport/shm.h"
#include "transport/tcp.h"

namespace ring {

Listeners::Listeners(const std::string& local_name, const std::string& tcp_address) {
  if (!local_name.empty()) local = Socket::listen_local(local_name);
  if (!tcp_address.empty()) tcp = Socket::listen_tcp(tcp_address);
}

// Stands for a link until its sender has dialled, and forwards to it from then on.
class Switchboard::Expected final : public Receiver {
 public:
  Expected(Switchboard& board, int peer, std::uint32_t channel)
      : Receiver(board.routes_.at(static_cast<std::size_t>(peer)).member),
        board_(board),
        link_(board.admitted_[{peer, channel}]) {}

  const std::string& closed() const override { return link_ ? link_->closed() : closed_; }

  void arm(std::vector<pollfd>& descriptors) override {
    if (link_) return link_->arm(descriptors);
    // poll skips the negative descriptor of a listener that is not open.
    descriptors.push_back({board_.listeners_.local.fd(), POLLIN, 0});
    descriptors.push_back({board_.listeners_.tcp.fd(), POLLIN, 0});
    for (const auto& arrival : board_.arrivals_) {
      descriptors.push_back({arrival.socket.fd(), POLLIN, 0});
    }
  }

  void disarm() override {
    if (link_) link_->disarm();
  }

  std::optional<Piece> peek(std::span<std::byte> home) override {
    if (!link_) board_.answer();
    return link_ ? link_->peek(home) : std::nullopt;
  }

  void release() override { link_->release(); }

 private:
  Switchboard& board_;
  std::unique_ptr<Receiver>& link_;
};

Switchboard::Switchboard(Listeners listeners, std::vector<Route> routes, int rank, Token token,
                         Geometry geometry)
    : listeners_(std::move(listeners)),
      routes_(std::move(routes)),
      rank_(rank),
      token_(token),
      geometry_(geometry) {
  if (all_share_memory()) listeners_.tcp = Socket();
}

// Until a link has greeted, its receiver cannot tell whose it is, and would not see this rank exit.
// A connection that takes longer than this greets with its first piece.
static void greet(Sender& out) {
  constexpr int kMilliseconds = 1000;
  if (out.flush()) return;
  std::vector<pollfd> descriptors;
  out.arm(descriptors);
  poll(descriptors.data(), descriptors.size(), kMilliseconds);
  out.disarm();
  out.flush();
}

std::unique_ptr<Sender> Switchboard::dial(int peer, std::uint32_t channel) {
  auto out = connect(peer, channel);
  greet(*out);
  if (channel == 0) next_ = out.get();
  return out;
}

const Member* Switchboard::departed_neighbour() {
  if (!next_) return nullptr;
  next_->disarm();  // reads the socket
  return next_->closed().empty() ? nullptr : &next_->peer();
}

std::unique_ptr<Sender> Switchboard::connect(int peer, std::uint32_t channel) const {
  const Route& route = routes_.at(static_cast<std::size_t>(peer));
  const Greeting greeting{token_, kProtocolVersion, rank_, peer, channel};
  if (route.transport == Transport::Tcp) {
    return make_tcp_sender(route.member, Socket::connect_tcp(route.address, route.port),
                           std::as_bytes(std::span(&greeting, 1)), geometry_);
  }
  const std::size_t bytes = shm_link_bytes(geometry_);
  const Descriptor memory = make_shared_memory(bytes);
  Socket bell = Socket::connect_local(route.address);
  bell.write(&greeting, sizeof greeting, &memory);  // an empty socket always has room for it
  return make_shm_sender(route.member, std::move(bell), std::make_shared<Mapping>(memory, bytes),
                         geometry_);
}

std::unique_ptr<Receiver> Switchboard::expect(int peer, std::uint32_t channel) {
  return std::make_unique<Expected>(*this, peer, channel);
}

bool Switchboard::all_share_memory() const {
  const auto is_shm = [](const Route& route) { return route.transport == Transport::Shm; };
  return routes_.size() > 1 && std::ranges::all_of(routes_, is_shm);
}

void Switchboard::hand_out_common_memory(std::size_t bytes) {
  common_memory_ = make_shared_memory(bytes);
  for (std::size_t peer = 1; peer < routes_.size(); ++peer) {
    const Greeting greeting{token_, kProtocolVersion, rank_, static_cast<int>(peer), kCommonMemory};
    Socket::connect_local(routes_[peer].address).write(&greeting, sizeof greeting, &common_memory_);
  }
}

const Descriptor& Switchboard::common_memory() {
  if (!common_memory_) answer();
  if (!common_memory_) throw std::runtime_error("the group's shared memory did not arrive");
  return common_memory_;
}

void Switchboard::answer() {
  while (Socket socket = listeners_.local ? listeners_.local.accept() : Socket()) {
    if (socket.peer_is_same_user()) arrivals_.push_back({std::move(socket), Transport::Shm});
  }
  while (Socket socket = listeners_.tcp ? listeners_.tcp.accept() : Socket()) {
    arrivals_.push_back({std::move(socket), Transport::Tcp});
  }
  arrivals_.remove_if([this](Arrival& arrival) {
    auto* const rest = reinterpret_cast<std::byte*>(&arrival.greeting) + arrival.filled;
    arrival.filled += arrival.socket.read(rest, sizeof(Greeting) - arrival.filled, &arrival.memory);
    if (arrival.filled < sizeof(Greeting)) return !arrival.socket.ended().empty();
    admit(arrival);
    return true;
  });
}

void Switchboard::admit(Arrival& arrival) {
  const Greeting& greeting = arrival.greeting;
  const auto from = static_cast<std::size_t>(greeting.from);
  if (greeting.token != token_ || greeting.version != kProtocolVersion || greeting.to != rank_ ||
      from >= routes_.size()) {
    return;
  }
  if (greeting.channel == kCommonMemory) {
    common_memory_ = std::move(arrival.memory);
    return;
  }
  auto& link = admitted_[{greeting.from, greeting.channel}];
  if (link) return;
  const Member& peer = routes_[from].member;
  if (arrival.transport == Transport::Tcp) {
    link = make_tcp_receiver(peer, std::move(arrival.socket), geometry_);
  } else {
    auto memory = std::make_shared<Mapping>(arrival.memory, shm_link_bytes(geometry_));
    link = make_shm_receiver(peer, std::move(arrival.socket), std::move(memory), geometry_);
  }
}

}  // namespace ring
