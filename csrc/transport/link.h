// A link is a one-way bounded queue of pieces. None of its methods blocks.
//
// A link whose peer has gone just stands still. Saying who has gone, and why, is the monitor's job.
#pragma once

#include <poll.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "call.h"
#include "clock.h"
#include "fault.h"

namespace ring {

// The same on every rank of a group.
struct Geometry {
  std::size_t piece_bytes;
  std::size_t slots;        // full pieces that a link holds; two at least
  std::size_t small_bytes;  // an all-reduce that sends no more than this takes the short path
  // For the rings that cross a far network, which holds more bytes in flight.
  std::size_t wide_slots = 0;
  std::size_t streams = 1;  // connections on each cable, as the kernel bounds the window of one

  Geometry wide() const { return {piece_bytes, std::max(slots, wide_slots), small_bytes}; }
};

struct Piece {
  Call call;
  const std::byte* data;
  std::size_t bytes;
};

class LinkEnd {
 public:
  explicit LinkEnd(Member peer) : peer_(std::move(peer)) {}
  LinkEnd(const LinkEnd&) = delete;
  LinkEnd& operator=(const LinkEnd&) = delete;
  virtual ~LinkEnd() = default;

  const Member& peer() const { return peer_; }

  // To sleep: arm, try the link once more, poll the descriptors, disarm.
  virtual void arm(std::vector<pollfd>& descriptors) = 0;
  virtual void disarm() = 0;

  // Whether bytes may still arrive though the peer has ended.
  virtual bool on_wire() const { return false; }

  // Upkeep, about once a tick, whether or not a call is running. Throws Fault.
  virtual void tend(Seconds /*elapsed*/) {}

 private:
  Member peer_;
};

// The link ends that keep a task from going on.
using Waits = std::vector<LinkEnd*>;

class Sender : public LinkEnd {
 public:
  using LinkEnd::LinkEnd;

  // Room for the next piece, or null while the link is full. A commit of that size follows.
  virtual std::byte* reserve(std::size_t bytes) = 0;
  virtual void commit(const Call& call, std::size_t bytes) = 0;

  // As commit, for a call so short that it must not wait a round trip to settle.
  virtual void commit_brief(const Call& call, std::size_t bytes) { commit(call, bytes); }

  // A hint that the next piece may be of this size.
  virtual void expect(std::size_t /*bytes*/) {}

  // Whether a piece of this size is better sent from where it lies. If so, commit_borrowed may
  // stand for commit, and the bytes must stay as they are until the peer has them.
  virtual bool borrows(std::size_t /*bytes*/) const { return false; }
  virtual void commit_borrowed(const Call&, const std::byte* /*data*/, std::size_t /*bytes*/) {}

  // Moves committed pieces along. False while some still need this rank's attention.
  virtual bool flush() { return true; }

  // True once the first `pieces` pieces will arrive even if this rank exits.
  virtual bool settle(std::uint64_t /*pieces*/) { return true; }

  // False while the peer may still need a piece to be sent again.
  virtual bool delivered() const { return true; }

  // The peer has left with all its calls finished, so every piece counts as settled.
  virtual void expect_no_answer() {}
  // Its answer may be waiting behind the peer's own pieces, of which this much has just arrived.
  virtual void expect_answer_behind(std::size_t /*bytes*/) {}

  std::uint64_t committed() const { return committed_; }
  // Of the committed pieces, if they cross a network.
  std::uint64_t wire_bytes() const { return wire_bytes_; }

 protected:
  std::uint64_t committed_ = 0;
  std::uint64_t wire_bytes_ = 0;
};

class Receiver : public LinkEnd {
 public:
  using LinkEnd::LinkEnd;

  // The oldest piece, valid until release. If `home` has its size, the link may assemble it there
  // and save the caller a copy; the caller then offers the same memory until the piece is whole.
  virtual std::optional<Piece> peek(std::span<std::byte> home = {}) = 0;
  virtual void release() = 0;

  // The bytes of pieces that have crossed a network since the last call, if they were queueing.
  virtual std::size_t take_backlog() { return 0; }
};

}  // namespace ring
