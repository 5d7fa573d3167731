#include <algorithm>
#include <cstring>
#include <deque>

#include "transport/tcp/frames.h"
#include "transport/tcp/tcp.h"

namespace ring {
namespace {

// Read along with a header, so that a small piece takes one system call.
constexpr std::size_t kLookahead = 8 * 1024;

// On a slow cable, one frame can take longer than the sender's patience, so progress is reported
// this often. But only to a sender that waits for the frame: one that has exited answers with a
// reset, and its host then drops what it had yet to send.
constexpr Seconds kProgressReports(1.2);

// Pieces are queueing if for this long one frame lasts, or every look finds some frame growing.
constexpr Seconds kBacklog(0.45);

// A piece as its parts come in.
struct Assembly {
  Call call{};
  std::size_t bytes = 0;
  std::byte* data = nullptr;  // null until the first part
  LineAligned buffer{};       // unless it is assembled in its home
  std::size_t filled = 0;
  std::uint32_t parts = 0;  // a bit for each that has been verified

  bool whole() const { return parts != 0 && filled == bytes; }
};

// One cable's present connection.
struct Inlet {
  Socket socket;
  Socket successor;  // the sender may yet keep to `socket`, so this counts from its first byte
  std::vector<std::byte> ahead;
  std::size_t begin = 0, end = 0;  // of what is unused in `ahead`

  std::optional<FrameHeader> header;
  std::byte* target = nullptr;  // null to skip a part that has come by another way
  std::size_t filled = 0;

  std::uint64_t read = 0;
  std::uint64_t reported = 0;
  std::uint64_t tended = 0;
  Seconds in_mid_frame{};  // since the last acknowledgement
  Seconds busy{};          // since it was last seen between frames
  bool damaged = false;

  bool open() const { return socket && !damaged; }
};

// A call reads no further than the piece that it needs, into a buffer that stays in the cache, and
// the kernel queues the others. Tending reads on, so that the sender can tell a slow rank from a
// dead cable.
class TcpReceiver final : public Receiver {
 public:
  TcpReceiver(Member peer, std::shared_ptr<Endpoint> endpoint, const Geometry& geometry)
      : Receiver(std::move(peer)), endpoint_(std::move(endpoint)), geometry_(geometry) {}

  void arm(std::vector<pollfd>& descriptors) override {
    for (const Inlet& inlet : inlets_) {
      if (inlet.open()) descriptors.push_back({inlet.socket.fd(), POLLIN, 0});
      if (inlet.successor) descriptors.push_back({inlet.successor.fd(), POLLIN, 0});
    }
  }

  void disarm() override {}

  bool on_wire() const override { return std::ranges::any_of(inlets_, &Inlet::open); }

  std::optional<Piece> peek(std::span<std::byte> home) override {
    if (endpoint_->has_news()) pick_up();
    for (Inlet& inlet : inlets_) {
      while (verified_ == taken_ && read_frame(inlet, home)) {
      }
    }
    if (verified_ == taken_) return std::nullopt;
    const Assembly& piece = pieces_.front();
    return Piece{piece.call, piece.data, piece.bytes};
  }

  void release() override {
    Assembly& piece = pieces_.front();
    held_ -= footprint(piece.bytes);
    unreported_ += footprint(piece.bytes);
    if (piece.buffer && spare_.size() <= geometry_.slots) spare_.push_back(std::move(piece.buffer));
    pieces_.pop_front();
    ++taken_;
    if (unreported_ < unreported_bytes(geometry_)) return;
    // On every cable, as any one may be dead.
    for (Inlet& inlet : inlets_) acknowledge(inlet);
  }

  std::size_t take_backlog() override { return std::exchange(backlog_, 0); }

  void tend(Seconds elapsed) override {
    pick_up();
    bool growing = false;
    for (Inlet& inlet : inlets_) {
      while (read_frame(inlet, {})) {
      }
      inlet.in_mid_frame = inlet.header ? inlet.in_mid_frame + elapsed : Seconds();
      inlet.busy = inlet.header ? inlet.busy + elapsed : Seconds();
      growing |= std::exchange(inlet.tended, inlet.read) < inlet.read && inlet.header;
      const bool due = inlet.in_mid_frame > kProgressReports && inlet.read > inlet.reported;
      if (due && inlet.header->wants_ack != 0) acknowledge(inlet);
    }
    growing_for_ = growing ? growing_for_ + elapsed : Seconds();
  }

 private:
  void pick_up() {
    for (Arrival& arrival : endpoint_->take()) {
      if (inlets_.size() <= arrival.cable) inlets_.resize(arrival.cable + 1);
      Inlet& inlet = inlets_[arrival.cable];
      if (inlet.successor) try_successor(inlet);
      inlet.successor = std::move(arrival.socket);
      if (!inlet.open()) change_over(inlet);
    }
  }

  static void change_over(Inlet& inlet) {
    Socket next = std::move(inlet.successor);
    inlet = {};
    inlet.socket = std::move(next);
    inlet.ahead.resize(sizeof(FrameHeader) + kLookahead);
  }

  static void try_successor(Inlet& inlet) {
    std::byte first;
    if (inlet.successor.read(&first, 1) > 0) {
      change_over(inlet);
      inlet.ahead[inlet.end++] = first;
    } else if (inlet.successor.ended()) {
      inlet.successor = {};
    }
  }

  // True if it has finished a frame.
  bool read_frame(Inlet& inlet, std::span<std::byte> home) {
    if (inlet.successor) try_successor(inlet);
    if (!inlet.open() || !read_header(inlet, home) || !read_payload(inlet)) return false;
    const FrameHeader header = *std::exchange(inlet.header, std::nullopt);
    const std::uint64_t before = verified_;
    if (inlet.target) {
      if (header.payload_checksum != payload_checksum(header, inlet.target)) return reject(inlet);
      Assembly& piece = assembly(header.number);
      piece.filled += header.length;
      piece.parts |= 1u << header.part;
      while (verified_ - taken_ < pieces_.size() && assembly(verified_ + 1).whole()) ++verified_;
    }
    if (header.wants_ack != 0) wanted_ = std::max(wanted_, header.number);
    // A later piece may have asked first, on a faster cable.
    if (header.wants_ack != 0 || (verified_ > before && before < wanted_)) acknowledge(inlet);
    return true;
  }

  bool read_header(Inlet& inlet, std::span<std::byte> home) {
    if (inlet.header) return true;
    FrameHeader header;
    if (inlet.end - inlet.begin < sizeof header) {
      std::memmove(inlet.ahead.data(), inlet.ahead.data() + inlet.begin, inlet.end - inlet.begin);
      inlet.end -= std::exchange(inlet.begin, 0);
      inlet.end += receive(inlet, inlet.ahead.data() + inlet.end, inlet.ahead.size() - inlet.end);
      if (inlet.end < sizeof header) return false;
    }
    std::memcpy(&header, inlet.ahead.data() + inlet.begin, sizeof header);
    if (!intact(header) || !fits(header)) return reject(inlet);
    inlet.begin += sizeof header;
    inlet.read += sizeof header;
    inlet.filled = 0;
    inlet.target = header.number > verified_ ? place(header, home) : nullptr;
    inlet.header = header;
    return true;
  }

  // Whether a sender that keeps to its window could have sent this.
  bool fits(const FrameHeader& header) {
    if (header.bytes > geometry_.piece_bytes || header.offset > header.bytes ||
        header.length > header.bytes - header.offset || header.part >= kMostCables) {
      return false;
    }
    if (header.number <= verified_) return true;
    if (header.number - taken_ > window_bytes(geometry_) / footprint(0)) return false;
    if (header.number - taken_ <= pieces_.size()) {
      const Assembly& piece = assembly(header.number);
      if (piece.data) return piece.call == header.call && piece.bytes == header.bytes;
    }
    return held_ + footprint(header.bytes) <= window_bytes(geometry_);
  }

  // Where the part goes, or null if another copy of it counts.
  std::byte* place(const FrameHeader& header, std::span<std::byte> home) {
    if (pieces_.size() < header.number - taken_) pieces_.resize(header.number - taken_);
    Assembly& piece = assembly(header.number);
    if (!piece.data) {
      piece.call = header.call;
      piece.bytes = header.bytes;
      held_ += footprint(piece.bytes);
      const bool at_home =
          header.number == taken_ + 1 && !home.empty() && home.size() == piece.bytes;
      if (!at_home) piece.buffer = buffer_for(piece.bytes);
      piece.data = at_home ? home.data() : piece.buffer.data();
    }
    if ((piece.parts >> header.part & 1) != 0) return nullptr;
    for (Inlet& rival : inlets_) {
      const auto& other = rival.header;
      if (!other || !rival.target || other->number != header.number || other->part != header.part) {
        continue;
      }
      if (static_cast<std::int16_t>(other->attempt - header.attempt) > 0) return nullptr;
      rival.target = nullptr;
    }
    return piece.data + header.offset;
  }

  bool read_payload(Inlet& inlet) {
    const std::size_t length = inlet.header->length;
    if (inlet.header->number <= verified_) inlet.target = nullptr;
    while (inlet.filled < length) {
      const std::size_t missing = length - inlet.filled;
      std::size_t bytes = std::min(missing, inlet.end - inlet.begin);
      if (bytes > 0) {
        if (inlet.target)
          std::memcpy(inlet.target + inlet.filled, &inlet.ahead[inlet.begin], bytes);
        inlet.begin += bytes;
      } else if (inlet.target) {
        bytes = receive(inlet, inlet.target + inlet.filled, missing);
      } else {
        bytes = receive(inlet, inlet.ahead.data(), std::min(missing, inlet.ahead.size()));
      }
      if (bytes == 0) return false;
      // Both ends of a broken path could keep sending repeats.
      if (std::max(inlet.busy, growing_for_) > kBacklog && inlet.header->attempt == 0)
        backlog_ += bytes;
      inlet.filled += bytes;
      inlet.read += bytes;
    }
    return true;
  }

  // The sender dials again, and its new connection takes this one's place.
  std::size_t receive(Inlet& inlet, std::byte* to, std::size_t limit) {
    const std::size_t bytes = inlet.socket.read(to, limit);
    if (bytes > 0) endpoint_->note_bytes();
    if (bytes == 0 && inlet.socket.ended()) change_over(inlet);
    return bytes;
  }

  // It stays open, or the sender might never read why.
  bool reject(Inlet& inlet) {
    inlet.damaged = true;
    inlet.header.reset();
    acknowledge(inlet);
    return false;
  }

  // The window bounds the unread acknowledgements to far less than any socket buffer, so this
  // write fails only on a broken connection.
  void acknowledge(Inlet& inlet) {
    if (!inlet.socket) return;
    const Ack ack = sealed(Ack{verified_, taken_, inlet.read, inlet.damaged});
    inlet.socket.write(&ack, sizeof ack);
    inlet.reported = inlet.read;
    inlet.in_mid_frame = {};
    unreported_ = 0;
  }

  Assembly& assembly(std::uint64_t number) { return pieces_[number - taken_ - 1]; }

  LineAligned buffer_for(std::size_t bytes) {
    if (spare_.empty()) return LineAligned(bytes);
    LineAligned buffer = std::move(spare_.back());
    spare_.pop_back();
    return buffer.holds(bytes) ? std::move(buffer) : LineAligned(geometry_.piece_bytes);
  }

  const std::shared_ptr<Endpoint> endpoint_;
  const Geometry geometry_;
  std::vector<Inlet> inlets_;  // by cable
  std::deque<Assembly> pieces_;
  std::vector<LineAligned> spare_;
  std::uint64_t taken_ = 0;
  std::uint64_t verified_ = 0;
  std::uint64_t wanted_ = 0;  // the last piece that asked for an acknowledgement
  std::size_t held_ = 0;
  std::size_t unreported_ = 0;
  std::size_t backlog_ = 0;
  Seconds growing_for_{};
};

}  // namespace

std::unique_ptr<Receiver> make_tcp_receiver(Member peer, std::shared_ptr<Endpoint> endpoint,
                                            const Geometry& geometry) {
  return std::make_unique<TcpReceiver>(std::move(peer), std::move(endpoint), geometry);
}

}  // namespace ring
