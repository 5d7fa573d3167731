// How both ends of a new connection prove that they belong to this job. Three records of fixed
// size pass, and no length is read from the wire:
//
//   dialler   Hello      the first half of the job's token, whom it wants, and a nonce
//   listener  Challenge  the second half, a nonce, and its proof
//   dialler   Response   its proof, and on a local socket perhaps a descriptor
//
// A proof is an HMAC of the role, the Hello and both nonces, or zeros if the job has no secret.
#pragma once

#include <poll.h>

#include <array>
#include <compare>
#include <string>

#include "transport/connect/hmac.h"
#include "transport/system.h"

namespace ring {

// Raise this with any change to the handshake, the frames, the reports or the schedule.
inline constexpr std::uint32_t kProtocolVersion = 5;

// Random, and shared through the store.
using Token = std::array<std::uint8_t, 16>;

struct Credentials {
  int rank = 0;
  int ranks = 1;
  Token token{};
  std::string secret{};
};

// Names a link at one of its ends. Ranks are the world's.
struct LinkName {
  std::uint64_t group = 0;
  int peer = 0;
  std::uint32_t channel = 0;

  auto operator<=>(const LinkName&) const = default;
};

using HalfToken = std::array<std::uint8_t, 8>;
using Nonce = std::array<std::uint8_t, 16>;

struct Hello {
  HalfToken token;
  std::uint64_t group;
  std::uint32_t version;
  std::int32_t from;
  std::int32_t to;
  std::uint32_t channel;
  std::uint32_t cable;
  Nonce nonce;
  std::uint32_t checksum;
};

struct Challenge {
  HalfToken token;
  Nonce nonce;
  Digest proof;
  std::uint32_t retired;  // the listener has destroyed that group
  std::uint32_t checksum;
};

struct Response {
  Digest proof;
  std::uint32_t checksum;
};

// A record that arrives in any number of parts.
template <class Record>
struct Arriving {
  Record record{};
  std::size_t filled = 0;

  bool read(Socket& socket, Descriptor* passed = nullptr) {
    auto* const rest = reinterpret_cast<std::byte*>(&record) + filled;
    if (filled < sizeof record) filled += socket.read(rest, sizeof record - filled, passed);
    return filled == sizeof record;
  }
};

class Dialling {
 public:
  enum class Outcome { Pending, Connected, Failed, Retired, OtherSecret };

  Dialling(const Credentials& self, Socket socket, bool local, const LinkName& link,
           std::uint32_t cable);

  // `memory` goes with the last record.
  Outcome advance(const Descriptor* memory);

  pollfd watch() const { return {socket.fd(), static_cast<short>(greeted_ ? POLLIN : POLLOUT), 0}; }
  bool greeted() const { return greeted_; }

  Socket socket;

 private:
  const Credentials& self_;
  const bool local_;
  Hello hello_;
  bool greeted_ = false;
  Arriving<Challenge> challenge_;
};

class Answering {
 public:
  enum class Outcome { Pending, Greeted, Admitted, Refused };

  Answering(const Credentials& self, Socket accepted, bool local)
      : socket(std::move(accepted)), self_(self), local_(local) {}

  // After Greeted, the caller must `challenge`.
  Outcome advance();
  void challenge(bool retired);

  bool greeted() const { return greeted_; }
  // A link in shared memory is never dialled twice, and its dialler may think it made by now.
  bool may_be_dropped() const { return !(local_ && greeted_); }
  LinkName link() const { return {hello_.record.group, hello_.record.from, hello_.record.channel}; }
  std::uint32_t cable() const { return hello_.record.cable; }

  Socket socket;
  Descriptor memory;

 private:
  const Credentials& self_;
  const bool local_;
  Arriving<Hello> hello_;
  bool greeted_ = false;
  Nonce nonce_{};
  Arriving<Response> response_;
};

}  // namespace ring
