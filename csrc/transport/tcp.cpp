#include "transport/tcp.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>

#include "kernels/kernels.h"

namespace ring {
namespace {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

// The header has a checksum of its own, so that a damaged length is never waited for.
struct FrameHeader {
  Call call;
  std::uint64_t number;  // counted from 1
  std::uint64_t bytes;
  std::uint64_t wants_ack;
  std::uint32_t payload_checksum;
  std::uint32_t checksum;
};
static_assert(sizeof(FrameHeader) == 64);

// The receiver has verified the first `pieces` pieces.
struct Ack {
  std::uint64_t pieces;
  std::uint64_t complement;
};

std::uint32_t checksum_of(const FrameHeader& header) {
  return best_kernels().checksum(reinterpret_cast<const std::byte*>(&header),
                                 offsetof(FrameHeader, checksum), 0);
}

std::uint32_t checksum_of(const FrameHeader& header, const std::byte* payload) {
  return best_kernels().checksum(payload, header.bytes, static_cast<std::uint32_t>(header.number));
}

Fault corruption(const Member& peer, const std::string& what) {
  return {Fault::Kind::Corruption,
          {peer.rank},
          what + " from " + peer.label() +
              " was altered on its TCP link.\nCheck the cables, switches and network cards."};
}

// What a piece takes of the sender's window: whole cache lines, and one even when empty.
std::size_t footprint(std::size_t bytes) { return bytes / 64 * 64 + 64; }

class LineAligned {
 public:
  explicit LineAligned(std::size_t bytes) : lines_(new Line[bytes / 64 + 1]) {}
  std::byte* data() const { return lines_[0].bytes; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
};

// Acknowledgements come only on request, so a small call costs one packet a hop. A call awaits
// those it asked for: closing a socket with one unread would reset the connection, and lose
// whatever the kernel had yet to deliver.
class TcpSender final : public Sender {
 public:
  TcpSender(Member peer, Socket socket, std::span<const std::byte> greeting, const Geometry& shape)
      : Sender(std::move(peer)),
        socket_(std::move(socket)),
        greeting_(greeting.begin(), greeting.end()),
        full_piece_(footprint(shape.piece_bytes)),
        // Besides the slots: pieces for which no acknowledgement is due yet, and the gap left
        // where the window wraps.
        capacity_((shape.slots + 3) * full_piece_),
        window_(capacity_) {}

  const std::string& closed() const override { return socket_.ended(); }

  void arm(std::vector<pollfd>& descriptors) override {
    const bool unsent = written_ < committed_ || !greeting_.empty();
    descriptors.push_back({socket_.fd(), static_cast<short>(POLLIN | (unsent ? POLLOUT : 0)), 0});
  }

  void disarm() override { read_acks(); }

  std::byte* reserve(std::size_t bytes) override {
    if (!closed().empty()) return nullptr;
    if (!find_room(bytes)) read_acks();
    return find_room(bytes) ? window_.data() + tail_ : nullptr;
  }

  void commit(const Call& call, std::size_t bytes) override {
    enqueue(call, window_.data() + tail_, bytes, false);
  }

  bool borrows(std::size_t bytes) const override { return bytes >= full_piece_ / 4; }

  void commit_borrowed(const Call& call, const std::byte* data, std::size_t bytes) override {
    enqueue(call, data, bytes, true);
  }

  bool flush() override {
    if (!greeting_.empty()) {
      const auto sent = static_cast<long>(socket_.write(greeting_.data(), greeting_.size()));
      greeting_.erase(greeting_.begin(), greeting_.begin() + sent);
      if (!greeting_.empty()) return false;
    }
    for (; written_ < committed_; ++written_, partial_ = 0) {
      Frame& frame = frames_[written_ - acked_];
      const std::size_t of_header = std::min(partial_, sizeof frame.header);
      const std::size_t of_payload = partial_ - of_header;
      const std::array<iovec, 2> parts{
          {{reinterpret_cast<std::byte*>(&frame.header) + of_header,
            sizeof frame.header - of_header},
           {const_cast<std::byte*>(frame.payload) + of_payload, frame.header.bytes - of_payload}}};
      partial_ += socket_.write(parts);
      if (partial_ < sizeof frame.header + frame.header.bytes) return false;
    }
    return true;
  }

  bool settle(std::uint64_t pieces) override {
    flush();
    const auto awaits_ack = [&] { return !requests_.empty() && requests_.front() <= pieces; };
    if (awaits_ack()) read_acks();
    return written_ >= pieces && !awaits_ack();
  }

 private:
  struct Frame {
    FrameHeader header;
    const std::byte* payload;
    std::size_t offset;  // in the window; a borrowed piece holds its place there too
  };

  // Moves tail_ to a free stretch of the circular window, if there is one.
  bool find_room(std::size_t bytes) {
    const std::size_t needed = footprint(bytes);
    if (frames_.empty()) {
      tail_ = 0;
      return true;
    }
    const std::size_t head = frames_.front().offset;
    if (tail_ <= head) return tail_ + needed <= head;
    if (tail_ + needed <= capacity_) return true;
    if (needed > head) return false;
    tail_ = 0;
    return true;
  }

  void enqueue(const Call& call, const std::byte* payload, std::size_t bytes, bool borrowed) {
    FrameHeader header{call, ++committed_, bytes, 0, 0, 0};
    unrequested_ += footprint(bytes);
    if (borrowed || unrequested_ >= full_piece_) {
      header.wants_ack = 1;
      requests_.push_back(header.number);
      unrequested_ = 0;
    }
    header.payload_checksum = checksum_of(header, payload);
    header.checksum = checksum_of(header);
    frames_.push_back({header, payload, tail_});
    tail_ += footprint(bytes);
    flush();
  }

  void read_acks() {
    auto* const buffer = reinterpret_cast<std::byte*>(acks_.data());
    ack_bytes_ += socket_.read(buffer + ack_bytes_, sizeof acks_ - ack_bytes_);
    const std::size_t whole = ack_bytes_ / sizeof(Ack);
    for (const Ack& ack : std::span(acks_).first(whole)) {
      if (ack.complement != ~ack.pieces || ack.pieces > written_) {
        throw corruption(peer(), "an acknowledgement");
      }
      for (; acked_ < ack.pieces; ++acked_) frames_.pop_front();
      while (!requests_.empty() && requests_.front() <= acked_) requests_.pop_front();
    }
    ack_bytes_ %= sizeof(Ack);
    std::memmove(buffer, buffer + whole * sizeof(Ack), ack_bytes_);
  }

  Socket socket_;
  std::vector<std::byte> greeting_;
  const std::size_t full_piece_;
  const std::size_t capacity_;
  LineAligned window_;
  std::size_t tail_ = 0;
  std::deque<Frame> frames_;            // committed and not yet acknowledged
  std::deque<std::uint64_t> requests_;  // pieces whose acknowledgement is due
  std::size_t unrequested_ = 0;
  std::uint64_t acked_ = 0;
  std::uint64_t written_ = 0;
  std::size_t partial_ = 0;  // bytes written of the next frame
  std::array<Ack, 64> acks_{};
  std::size_t ack_bytes_ = 0;
};

// Holds one piece, in a buffer that stays in the cache. The kernel queues the others.
class TcpReceiver final : public Receiver {
 public:
  TcpReceiver(Member peer, Socket socket, const Geometry& geometry)
      : Receiver(std::move(peer)),
        socket_(std::move(socket)),
        piece_bytes_(geometry.piece_bytes),
        buffer_(sizeof(FrameHeader) + std::max(kLookahead, piece_bytes_)) {}

  const std::string& closed() const override { return socket_.ended(); }

  void arm(std::vector<pollfd>& descriptors) override {
    descriptors.push_back({socket_.fd(), POLLIN, 0});
  }

  void disarm() override {}

  std::optional<Piece> peek(std::span<std::byte> home) override {
    if (!verified_) {
      if (!read_header(home) || !read_payload()) return std::nullopt;
      if (header_->payload_checksum != checksum_of(*header_, payload_)) throw damaged();
      verified_ = true;
      if (header_->wants_ack != 0) acknowledge();
    }
    return Piece{header_->call, payload_, header_->bytes};
  }

  void release() override {
    // The buffer may already hold the start of the next frame.
    const std::size_t frame = sizeof(FrameHeader) + header_->bytes;
    filled_ -= frame;
    std::memmove(buffer_.data(), buffer_.data() + frame, filled_);
    header_.reset();
    verified_ = false;
    ++released_;
  }

 private:
  // Read along with a header, so that a small piece takes one system call.
  static constexpr std::size_t kLookahead = 8 * 1024;

  Fault damaged() const { return corruption(peer(), "piece " + std::to_string(released_ + 1)); }

  bool read_header(std::span<std::byte> home) {
    if (header_) return true;
    FrameHeader header;
    if (filled_ < sizeof header) {
      filled_ += socket_.read(buffer_.data() + filled_, sizeof header + kLookahead - filled_);
      if (filled_ < sizeof header) return false;
    }
    std::memcpy(&header, buffer_.data(), sizeof header);
    if (header.checksum != checksum_of(header) || header.number != released_ + 1 ||
        header.bytes > piece_bytes_) {
      throw damaged();
    }
    header_ = header;
    payload_ = buffer_.data() + sizeof header;
    if (home.size() == header.bytes && header.bytes > filled_ - sizeof header) {
      std::memcpy(home.data(), payload_, filled_ - sizeof header);
      payload_ = home.data();
    }
    return true;
  }

  bool read_payload() {
    const std::size_t have = filled_ - sizeof(FrameHeader);
    if (have < header_->bytes) filled_ += socket_.read(payload_ + have, header_->bytes - have);
    return filled_ >= sizeof(FrameHeader) + header_->bytes;
  }

  // The window bounds the unread acknowledgements to far less than any socket buffer, so this
  // write fails only on a broken connection, which the next read reports.
  void acknowledge() {
    const Ack ack{header_->number, ~header_->number};
    socket_.write(&ack, sizeof ack);
  }

  Socket socket_;
  const std::size_t piece_bytes_;
  LineAligned buffer_;
  std::size_t filled_ = 0;  // bytes read since the start of the current frame
  std::optional<FrameHeader> header_;
  std::byte* payload_ = nullptr;
  bool verified_ = false;
  std::uint64_t released_ = 0;
};

}  // namespace

std::unique_ptr<Sender> make_tcp_sender(Member peer, Socket socket,
                                        std::span<const std::byte> greeting,
                                        const Geometry& geometry) {
  return std::make_unique<TcpSender>(std::move(peer), std::move(socket), greeting, geometry);
}

std::unique_ptr<Receiver> make_tcp_receiver(Member peer, Socket socket, const Geometry& geometry) {
  return std::make_unique<TcpReceiver>(std::move(peer), std::move(socket), geometry);
}

}  // namespace ring
