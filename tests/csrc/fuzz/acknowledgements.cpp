// The script answers a TCP sender. Whatever it claims, the sender must write only true frames.
#include <sys/socket.h>

#include <cstring>

#include "harness.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/tcp.h"

namespace ring::fuzz {
namespace {

class AckSource {
 public:
  explicit AckSource(Script& script) : script_(script), cables_(1 + script.below(2)) {
    const Route route{{1, "there"}, Transport::Tcp, std::vector(cables_.size(), Path{"nowhere"})};
    const auto warn = [](auto&, auto&) { reached("recovery"); };
    sender_ =
        make_tcp_sender(route, endpoint_, kGeometry, {{0, "here"}, Seconds(5), Seconds(1), warn});
    for (std::uint32_t cable = 0; cable < cables_.size(); ++cable) connect(cable);
  }

  void step() {
    Cable& cable = cables_[script_.below(cables_.size())];
    switch (script_.below(8)) {
      case 0: return script_.one_in(4) ? void(cable.remote.socket = {}) : redial();
      case 1: return sender_->tend(script_.below<int>(8) * kTick);
      case 2: return settle();
      case 3: return read_frames(cable);
      case 4:
      case 5: return acknowledge(cable);
      default: return commit();
    }
  }

 private:
  static constexpr Geometry kGeometry{6000, 2, 0};

  struct Cable {
    Remote remote;
    std::uint64_t read = 0;
  };

  void connect(std::uint32_t cable) {
    cables_[cable].read = 0;
    Socket socket = cables_[cable].remote.connect();
    const int little = 1;  // so that writes stop in the middle of a frame
    setsockopt(socket.fd(), SOL_SOCKET, SO_SNDBUF, &little, sizeof little);
    endpoint_->hand_over({cable, std::move(socket)});
  }

  void redial() {
    for (const auto& [cable, delay] : endpoint_->take_requests()) {
      if (delay) connect(cable);
    }
  }

  void commit() {
    const std::size_t bytes = script_.below(31) * kGeometry.piece_bytes / 30;
    std::byte* const room = sender_->reserve(bytes);
    if (!room) return reached("full window");
    const std::uint64_t number = sender_->committed() + 1;
    const std::string_view piece = content(number, bytes);
    if (sender_->borrows(bytes) && script_.one_in(2)) {
      const std::string& lent = lent_[number] = piece;
      return sender_->commit_borrowed({}, reinterpret_cast<const std::byte*>(lent.data()), bytes);
    }
    std::memcpy(room, piece.data(), bytes);
    sender_->commit({}, bytes);
  }

  // Frees the piece, so that a late read of it is caught.
  void settle() {
    sender_->flush();
    if (lent_.empty() || !sender_->settle(lent_.begin()->first)) return;
    lent_.erase(lent_.begin());
    reached("borrowed piece returned");
  }

  void read_frames(Cable& cable) {
    cable.remote.listen();
    std::string& heard = cable.remote.heard;
    for (FrameHeader header; heard.size() >= sizeof header;) {
      std::memcpy(&header, heard.data(), sizeof header);
      require(intact(header), "a frame starts where the last one ended");
      const std::size_t size = sizeof header + header.length;
      if (heard.size() < size) return;
      require(std::string_view(heard).substr(sizeof header, header.length) ==
                  content(header.number, header.bytes).substr(header.offset, header.length),
              "a piece stays unchanged for as long as it may be sent");
      if (header.attempt > 0) reached("sent again");
      heard.erase(0, size);
      cable.read += size;
    }
  }

  void acknowledge(Cable& cable) {
    const auto up_to = [&](std::uint64_t most) { return most - std::min(most, script_.below(3)); };
    const std::uint64_t verified = up_to(sender_->committed());
    const Ack ack = sealed(Ack{verified, up_to(verified), cable.read, script_.one_in(16)});
    cable.remote.say(script_.one_in(4) ? script_.forge(ack) : ack);
    cable.remote.send_some(script_);
  }

  Script& script_;
  std::vector<Cable> cables_;
  std::map<std::uint64_t, std::string> lent_;
  std::shared_ptr<Endpoint> endpoint_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::unique_ptr<Sender> sender_;
};

}  // namespace

void acknowledgements(Script& script) {
  AckSource source(script);
  try {
    while (script.goes_on()) source.step();
  } catch (const Fault& fault) {
    reached(fault.kind == Fault::Kind::Corruption ? "corruption" : "peer lost");
  }
}

}  // namespace ring::fuzz
