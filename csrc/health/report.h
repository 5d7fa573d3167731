// The health report that a rank sends to the others. A newer one replaces an older one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "call.h"
#include "fault.h"

namespace ring {

// Ranks are the world's throughout.
struct Pending {
  Call call{};
  std::string source{};        // as in "train.py:88"
  int peer = kNoRank;          // of a message
  std::uint64_t waiter = 0;    // a thread that does nothing until the call ends
  double overdue = 0;          // the timeout that it has passed, if it has
  std::vector<int> awaited{};  // the ranks at the other end of the links that hold it up
  bool alone = false;          // no thread but the waiter looks able to make a call

  bool operator==(const Pending&) const = default;
};

// Counts of the messages between the reporting rank and a peer, or any source.
struct Traffic {
  int peer = kNoRank;
  std::uint64_t sends = 0;
  std::uint64_t sent = 0;
  std::uint64_t open_receives = 0;
  std::uint64_t received = 0;

  bool operator==(const Traffic&) const = default;
};

struct GroupReport {
  std::uint64_t id = 0;
  std::string name{};
  std::vector<int> members{};
  bool closed = false;
  bool aborted = false;  // closed, and the others' unfinished calls are to fail without a fault
  bool stalled = false;
  std::uint64_t entered = 0;  // collectives
  std::uint64_t finished = 0;
  std::uint64_t user = 0;  // the thread that made the latest call
  Pending last{};          // the latest collective,
  std::uint64_t turn = 0;  // and its place among those of all the rank's groups
  std::vector<Pending> pending{};
  std::vector<Traffic> traffic{};

  Traffic with(int peer) const;
  bool all_finished() const;
  bool operator==(const GroupReport&) const = default;
};

struct Report {
  // Of a long wait: the rank wants fresh reports, and then says whom it waits for.
  enum class LongWait : std::uint8_t { None, Asking, Warned };

  int rank = kNoRank;
  std::uint64_t version = 0;
  bool knows_of_fault = false;  // made since the rank heard of a fault
  bool left = false;
  bool failing = false;  // it has announced a failure, and made no call since
  std::uint64_t failures = 0;
  std::string exception{};
  LongWait long_wait = LongWait::None;
  std::uint16_t round_trip = 0;     // in whole ticks; the longest to a neighbour
  std::vector<int> gone{};          // ranks whose process has ended without a word
  std::vector<int> other_secret{};  // ranks that failed this rank's challenge
  std::optional<Fault> symptom{};   // the fault as this rank alone sees it
  std::vector<GroupReport> groups{};

  const GroupReport* group(std::uint64_t id) const;
  bool operator==(const Report&) const = default;
};

// A Fault is the verdict, which every rank raises.
using News = std::variant<Report, Fault>;

std::string encode(const News& news);
// Nothing, unless it is well formed and names only ranks below `ranks`.
std::optional<News> decode(std::string_view bytes, int ranks);

}  // namespace ring
