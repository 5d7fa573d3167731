// The wire format of a TCP link, and the sizes on which its two ends agree.
#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/sealed.h"

namespace ring {

// Comes before one part of a piece. It has a checksum of its own, so that a damaged length is never
// waited for.
struct FrameHeader {
  Call call{};
  std::uint64_t number = 0;  // of the piece, counted from 1; 0 for a probe, which has no payload
  std::uint32_t bytes = 0;   // of the piece
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
  std::uint8_t part = 0;
  std::uint8_t wants_ack = 0;
  std::uint16_t attempt = 0;  // of two copies on their way, the later one counts
  std::uint32_t payload_checksum = 0;
  std::uint32_t checksum = 0;
};
static_assert(sizeof(FrameHeader) == 64);

inline std::uint32_t payload_checksum(const FrameHeader& header, const std::byte* payload) {
  return best_kernels().checksum(payload, header.length, static_cast<std::uint32_t>(header.number));
}

struct Ack {
  std::uint64_t verified = 0;  // pieces that need not be sent again
  std::uint64_t taken = 0;     // pieces that no longer take room at the receiver
  std::uint64_t read = 0;      // bytes, of this connection
  std::uint32_t damaged = 0;   // the receiver reads no more of this connection
  std::uint32_t checksum = 0;
};

// What a piece takes of the window: whole cache lines, and one even when empty.
inline std::size_t footprint(std::size_t bytes) { return bytes / 64 * 64 + 64; }

// The room that a receiver may free without saying so.
inline std::size_t unreported_bytes(const Geometry& geometry) {
  return 2 * footprint(geometry.piece_bytes);
}

// Besides the slots: that room, and the gap left where the sender's buffer wraps.
inline std::size_t window_bytes(const Geometry& geometry) {
  return (geometry.slots + 1) * footprint(geometry.piece_bytes) + unreported_bytes(geometry);
}

// Not initialised, so pages that are never used cost nothing.
class LineAligned {
 public:
  LineAligned() = default;
  explicit LineAligned(std::size_t bytes) : lines_(new CacheLine[bytes / 64 + 1]), bytes_(bytes) {}

  std::byte* data() const { return lines_[0].bytes; }
  explicit operator bool() const { return static_cast<bool>(lines_); }
  bool holds(std::size_t bytes) const { return lines_ && bytes <= bytes_; }

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  std::unique_ptr<CacheLine[]> lines_;
  std::size_t bytes_ = 0;
};

}  // namespace ring
