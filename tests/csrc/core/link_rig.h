// A TCP link whose cables the test carries, on one thread and by a clock of its own.
#pragma once

#include <cstring>

#include "ranks.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/tcp.h"

namespace ring::test::link_rig {

using Bytes = std::vector<std::byte>;

inline constexpr Geometry kShape{.piece_bytes = 256, .slots = 2, .small_bytes = 0};

inline Bytes content(std::uint64_t number, std::size_t bytes) {
  Bytes data(bytes);
  for (std::size_t at = 0; at < bytes; ++at)
    data[at] = static_cast<std::byte>(number * 41 + at * 3);
  return data;
}

// One direction of a cable.
struct Flow {
  Bytes held;
  std::size_t passed = 0;
  std::size_t flip_at = SIZE_MAX;  // in this connection's stream

  std::size_t carry(Socket& from, Socket& to, std::size_t limit) {
    std::byte buffer[4096];
    held.insert(held.end(), buffer, buffer + from.read(buffer, sizeof buffer));
    const std::size_t bytes = std::min(limit, held.size());
    if (flip_at - passed < bytes) {
      held[flip_at - passed] ^= std::byte{1} << flip_at % 8;
      flip_at = SIZE_MAX;
    }
    const std::size_t written = bytes > 0 ? to.write(held.data(), bytes) : 0;
    held.erase(held.begin(), held.begin() + static_cast<long>(written));
    passed += written;
    return written;
  }

  // The bytes before the first frame of a piece.
  std::size_t probes() const {
    std::size_t end = 0;
    for (FrameHeader header; end + sizeof header <= held.size(); end += sizeof header) {
      std::memcpy(&header, &held[end], sizeof header);
      if (header.number != 0) break;
    }
    return end;
  }
};

struct Cable {
  Socket to_sender, to_receiver;
  Flow frames, acks;
  bool wanted = true;
  bool cut = false;
  bool narrow = false;  // like a path with too small an MTU, it connects and carries only probes
  std::size_t always_flip_at = SIZE_MAX;
  std::size_t carried = 0;

  void reset() { to_sender = Socket(), to_receiver = Socket(); }
};

class Rig {
 public:
  // `count` connections in all, of which each cable has `streams`.
  explicit Rig(std::size_t count = 1, std::size_t streams = 1) : cables(count) {
    const TcpPolicy policy{.self = {3, "from"},
                           .warn = [this](auto&, const auto& text) { warnings.push_back(text); }};
    std::vector paths(count, Path{"there"});
    for (std::size_t index = 0; index < count; ++index) {
      if (const auto cable = index % (count / streams))
        paths[index].interface = field("cable", cable);
    }
    out = make_tcp_sender({{4, "to"}, Transport::Tcp, paths}, dialled_, kShape, policy);
    in = make_tcp_receiver({3, "from"}, answered_, kShape);
    carry();
  }

  void carry(std::size_t limit = SIZE_MAX) {
    for (const auto& [cable, delay] : dialled_->take_requests()) cables[cable].wanted = !!delay;
    for (std::uint32_t index = 0; index < cables.size(); ++index) {
      Cable& cable = cables[index];
      if (cable.cut) continue;
      if (std::exchange(cable.wanted, false)) connect(index);
      if (!cable.to_sender) continue;
      if (cable.narrow) cable.frames.carry(cable.to_sender, cable.to_receiver, 0);
      const std::size_t most = cable.narrow ? cable.frames.probes() : limit;
      const std::size_t forth = cable.frames.carry(cable.to_sender, cable.to_receiver, most);
      cable.carried += forth;
      moved_ += forth + cable.acks.carry(cable.to_receiver, cable.to_sender, limit);
    }
  }

  void tick() {
    in->tend(kTick);
    out->tend(kTick);
    time += kTick;
  }

  // Sends and receives once, if it can. A lent piece is spoilt as soon as the link is done with it.
  void step(std::uint64_t pieces) {
    if (lent_ && out->settle(lent_number_)) lent_.reset();
    const std::uint64_t number = out->committed();
    std::byte* const slot = number < pieces ? out->reserve(size_of(number)) : nullptr;
    if (slot && !lent_ && out->borrows(size_of(number)) && number % 2 == 0) {
      lent_ = content(number, size_of(number));
      out->commit_borrowed({.sequence = number}, lent_->data(), lent_->size());
      lent_number_ = out->committed();
    } else if (slot) {
      std::ranges::copy(content(number, size_of(number)), slot);
      out->commit({.sequence = number}, size_of(number));
    }
    out->flush();

    if (!home_) home_.emplace(received % 3 == 0 ? size_of(received) : 0);
    if (const auto piece = in->peek(*home_)) {
      CHECK(piece->call.sequence == received);
      CHECK(Bytes(piece->data, piece->data + piece->bytes) == content(received, size_of(received)));
      in->release();
      home_.reset();
      ++received;
    }
  }

  // Until that many pieces have crossed in all. Time passes while nothing moves, and for a dial.
  void run_to(std::uint64_t pieces, std::size_t limit = SIZE_MAX) {
    for (int idle = 0; received < pieces || !out->delivered();) {
      const auto before = std::pair(received, moved_);
      step(pieces);
      carry(limit);
      idle = before == std::pair(received, moved_) ? idle + 1 : 0;
      if (idle > 4 || std::exchange(dialled_again_, false)) tick();
      CHECK(time < Seconds(600));
    }
  }

  // A second connection on a cable whose first is still carried. The receiver gets it at once.
  Socket dial_beside(std::uint32_t index) {
    auto [sender, receiver] = connected(Transport::Shm);
    answered_->hand_over({index, std::move(receiver)});
    return std::move(sender);
  }

  void hand_to_sender(std::uint32_t index, Socket socket) {
    dialled_->hand_over({index, std::move(socket)});
  }

  static std::size_t size_of(std::uint64_t number) {
    constexpr std::size_t kSizes[] = {70, 256, 0, 256, 200, 1, 256};
    return kSizes[number % std::size(kSizes)];
  }

  std::vector<Cable> cables;
  std::vector<std::string> warnings;
  Seconds time{};
  std::uint64_t received = 0;
  std::unique_ptr<Sender> out;
  std::unique_ptr<Receiver> in;

 private:
  void connect(std::uint32_t index) {
    auto [sender, upstream] = connected(Transport::Shm);  // delivers at once, unlike loopback
    auto [downstream, receiver] = connected(Transport::Shm);
    dialled_->hand_over({index, std::move(sender)});
    answered_->hand_over({index, std::move(receiver)});
    Cable& cable = cables[index];
    cable.to_sender = std::move(upstream);
    cable.to_receiver = std::move(downstream);
    cable.frames = {.held = {}, .flip_at = cable.always_flip_at};
    cable.acks = {};
    dialled_again_ = true;
  }

  std::shared_ptr<Endpoint> dialled_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::shared_ptr<Endpoint> answered_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::optional<Bytes> lent_, home_;
  std::uint64_t lent_number_ = 0;
  std::size_t moved_ = 0;
  bool dialled_again_ = false;
};

inline bool says(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

}  // namespace ring::test::link_rig
