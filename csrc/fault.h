// The errors that end a world. Bad arguments are std::invalid_argument instead, and end nothing.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "call.h"

namespace ring {

// A rank as messages name it: by its rank in the world, whatever the group.
struct Member {
  int rank = kNoRank;
  std::string host;

  std::string label() const { return "rank " + std::to_string(rank) + " (" + host + ")"; }
};

class Fault : public std::runtime_error {
 public:
  enum class Kind { Local, Mismatch, PeerLost, Timeout, Corruption };

  Fault(Kind fault_kind, std::vector<int> at_fault, const std::string& message)
      : std::runtime_error(message), kind(fault_kind), ranks(std::move(at_fault)) {}

  Kind kind;
  std::vector<int> ranks;

  // Of Python's exception.
  const char* type_name() const {
    constexpr const char* kNames[] = {"RingError", "MismatchError", "PeerLostError",
                                      "RingTimeoutError", "CorruptionError"};
    return kNames[static_cast<int>(kind)];
  }

  bool operator==(const Fault& other) const {
    return kind == other.kind && ranks == other.ranks && std::string_view(what()) == other.what();
  }
};

// Who is making a call, and in which group: the context of a fault's message.
struct Caller {
  Member self;
  std::string group;

  Fault mismatch(const Call& mine, const Member& peer, const Call& theirs) const;
};

// `self` cannot reach `peer`. Whose fault that is, the diagnosis decides.
Fault lost(const Member& self, const Member& peer, const std::string& reason);

// As in "collective 412 of the default group".
std::string which(const Call& call, const std::string& group);
std::string in_seconds(double seconds);

inline constexpr char kSameCalls[] = "Every rank must make the same calls in the same order.";

}  // namespace ring
