// The script sends frames to a TCP receiver: in any order, twice, damaged or forged.
#include "transport/tcp/frames.h"

#include "harness.h"
#include "transport/tcp/tcp.h"

namespace ring::fuzz {
namespace {

class FrameSource {
 public:
  explicit FrameSource(Script& script) : script_(script) {
    for (std::uint32_t cable = 0; cable < cables_.size(); ++cable) connect(cable);
  }

  void step() {
    const auto cable = script_.below<std::uint32_t>(cables_.size());
    switch (script_.below(8)) {
      case 0: return script_.one_in(4) ? void(cables_[cable].socket = {}) : connect(cable);
      case 1: return receiver_->tend(kTick);
      case 2:
      case 3: return take();
      case 4: break;
      default: say_frame(cables_[cable]);
    }
    cables_[cable].send_some(script_);
  }

 private:
  // Larger than what the receiver reads along with a header.
  static constexpr Geometry kGeometry{9000, 2, 0};

  static std::uint32_t size_of_piece(std::uint64_t number) {
    return std::array<std::uint32_t, 5>{100, 0, 9000, 7, 9000}[number % 5];
  }

  void connect(std::uint32_t cable) { endpoint_->hand_over({cable, cables_[cable].connect()}); }

  void say_frame(Remote& cable) {
    FrameHeader header;
    header.call.sequence = header.number = taken_ + script_.below(script_.one_in(4) ? 12 : 3);
    header.bytes = size_of_piece(header.number);
    const std::uint32_t parts = header.bytes == 0 ? 1 : 1 + header.number % 2;
    header.part = script_.below<std::uint8_t>(parts);
    header.offset = header.bytes * header.part / parts;
    header.length = header.bytes * (header.part + 1u) / parts - header.offset;
    header.wants_ack = script_.one_in(2);
    header.attempt = script_.below<std::uint16_t>(3);
    const bool forges = script_.one_in(16);
    if (forges) header = script_.forge(header);
    honest_ = honest_ && !forges;

    const std::string_view piece = content(header.number, 2 * kGeometry.piece_bytes);
    std::string payload(piece.substr(header.offset % kGeometry.piece_bytes, header.length));
    if (payload.size() == header.length) {
      header.payload_checksum =
          payload_checksum(header, reinterpret_cast<const std::byte*>(payload.data()));
    }
    cable.say(sealed(header));
    cable.unsent += payload;
    if (script_.one_in(16)) script_.alter(cable.unsent);
  }

  void take() {
    if (home_.empty() && script_.one_in(2)) home_.resize(size_of_piece(taken_ + 1));
    const auto piece = receiver_->peek(home_);
    if (!piece) return;
    ++taken_;
    require(piece->bytes <= kGeometry.piece_bytes, "a piece fits its slot");
    const std::string copy(reinterpret_cast<const char*>(piece->data), piece->bytes);
    if (honest_) {
      require(piece->call.sequence == taken_ && copy == content(taken_, size_of_piece(taken_)),
              "pieces arrive once, in order and unaltered");
    }
    reached(piece->data == home_.data() ? "piece in its home" : "piece in a buffer");
    if (taken_ == 3) reached("three pieces");
    receiver_->release();
    home_ = std::vector<std::byte>();  // freed, so that a late write to it is caught
  }

  Script& script_;
  std::array<Remote, 2> cables_;
  std::vector<std::byte> home_;
  std::shared_ptr<Endpoint> endpoint_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::unique_ptr<Receiver> receiver_ = make_tcp_receiver({0, "there"}, endpoint_, kGeometry);
  std::uint64_t taken_ = 0;
  bool honest_ = true;
};

}  // namespace

void frames(Script& script) {
  FrameSource source(script);
  while (script.goes_on()) source.step();
}

}  // namespace ring::fuzz
