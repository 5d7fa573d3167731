#include "health/report.h"

#include <algorithm>
#include <cstring>

namespace ring {
namespace {

// A Fault with room for its fields to be filled in.
struct FaultFields {
  std::uint8_t kind = 0;
  std::vector<int> ranks;
  std::string text;
};

// The format: each record's fields in this order. Numbers are as in memory, and a list or a text
// starts with its length.
void fields(auto& io, Pending& it) {
  io(it.call, it.source, it.peer, it.waiter, it.overdue, it.awaited, it.alone);
}
void fields(auto& io, Traffic& it) {
  io(it.peer, it.sends, it.sent, it.open_receives, it.received);
}
void fields(auto& io, FaultFields& it) { io(it.kind, it.ranks, it.text); }
void fields(auto& io, GroupReport& it) {
  io(it.id, it.name, it.members, it.closed, it.aborted, it.stalled, it.entered, it.finished,
     it.user, it.last, it.turn, it.pending, it.traffic);
}
void fields(auto& io, Report& it) {
  io(it.rank, it.version, it.knows_of_fault, it.left, it.failing, it.failures, it.exception,
     it.long_wait, it.round_trip, it.gone, it.other_secret, it.symptom, it.groups);
}

template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, Call>;

template <class T>
concept Sequence = requires(T sequence) { sequence.push_back(sequence.front()); };

class Writer {
 public:
  void operator()(auto&... values) { (put(values), ...); }
  std::string bytes;

 private:
  template <class T>
  void put(T& value) {
    if constexpr (Plain<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (Sequence<T>) {
      auto size = static_cast<std::uint32_t>(value.size());
      put(size);
      for (auto& item : value) put(item);
    } else {
      fields(*this, value);
    }
  }

  void put(std::optional<Fault>& fault) {
    std::vector<FaultFields> one;
    if (fault) one.push_back({static_cast<std::uint8_t>(fault->kind), fault->ranks, fault->what()});
    put(one);
  }
};

class Reader {
 public:
  Reader(std::string_view bytes, int ranks) : rest_(bytes), ranks_(ranks) {}

  void operator()(auto&... values) { (get(values), ...); }
  bool succeeded() const { return valid_ && rest_.empty(); }

 private:
  template <class T>
  void get(T& value) {
    if constexpr (Plain<T>) {
      valid_ = valid_ && rest_.size() >= sizeof value;
      if (!valid_) return;
      std::memcpy(static_cast<void*>(&value), rest_.data(), sizeof value);
      rest_.remove_prefix(sizeof value);
    } else if constexpr (Sequence<T>) {
      // Grown an item at a time, so that memory is bounded by the input and not by this claim.
      std::uint32_t size = 0;
      for (get(size); valid_ && size > 0; --size) {
        value.push_back({});
        get(value.back());
      }
    } else {
      fields(*this, value);
    }
    // Every int is a rank. Only a peer may be none.
    if constexpr (std::is_same_v<T, int>) valid_ = valid_ && value >= kNoRank && value < ranks_;
    if constexpr (std::is_same_v<T, std::vector<int>>) {
      valid_ = valid_ && std::ranges::count(value, kNoRank) == 0;
    }
  }

  void get(bool& flag) {
    std::uint8_t byte = 0;
    get(byte);
    flag = byte != 0;
  }

  void get(std::optional<Fault>& fault) {
    std::vector<FaultFields> one;
    get(one);
    for (const auto& [kind, ranks, text] : one) {
      valid_ = valid_ && kind <= static_cast<std::uint8_t>(Fault::Kind::Corruption);
      fault.emplace(static_cast<Fault::Kind>(kind), ranks, text);
    }
  }

  std::string_view rest_;
  const int ranks_;
  bool valid_ = true;
};

}  // namespace

Traffic GroupReport::with(int peer) const {
  const auto found = std::ranges::find(traffic, peer, &Traffic::peer);
  return found == traffic.end() ? Traffic{peer} : *found;
}

bool GroupReport::all_finished() const {
  const auto is_open = [](const Traffic& with) {
    return with.sent < with.sends || with.open_receives > 0;
  };
  return finished == entered && std::ranges::none_of(traffic, is_open);
}

const GroupReport* Report::group(std::uint64_t id) const {
  const auto found = std::ranges::find(groups, id, &GroupReport::id);
  return found == groups.end() ? nullptr : &*found;
}

// A verdict travels as the symptom of no rank.
std::string encode(const News& news) {
  const auto* verdict = std::get_if<Fault>(&news);
  Report report = verdict ? Report{.symptom = *verdict} : std::get<Report>(news);
  Writer writer;
  writer(report);
  return std::move(writer.bytes);
}

std::optional<News> decode(std::string_view bytes, int ranks) {
  Report report;
  Reader reader(bytes, ranks);
  reader(report);
  if (!reader.succeeded()) return std::nullopt;
  if (report.rank == kNoRank) {
    if (report.symptom) return *report.symptom;
    return std::nullopt;
  }
  // The diagnosis hears only ranks that know of the fault, and needs a symptom from one of them.
  if (report.symptom && !report.knows_of_fault) return std::nullopt;
  return report;
}

}  // namespace ring
