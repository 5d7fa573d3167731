#include "group/call_tracker.h"

#include <algorithm>

namespace ring {
namespace {

// Calls that a report lists, besides those that a thread waits for.
constexpr std::size_t kListedCalls = 16;

std::string text_of(const Source& source) {
  return source.file ? *source.file + ":" + std::to_string(source.line) : "";
}

std::uint64_t next_number() {
  static std::atomic<std::uint64_t> last = 0;
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

}  // namespace

std::uint64_t this_thread_number() {
  thread_local const std::uint64_t number = next_number();
  return number;
}

CallTracker::CallTracker(std::uint64_t id, std::string name, std::vector<int> members)
    : counts_{.id = id, .name = std::move(name), .members = std::move(members)} {}

void CallTracker::enter(const std::shared_ptr<Work>& work) {
  Call& call = work->header_;
  counts_.user = this_thread_number();
  if (call.is_message()) {
    const int peer = work->request_.root;
    if (peer != kNoRank) work->peer_ = counts_.members[static_cast<std::size_t>(peer)];
    Traffic& with = traffic_[work->peer_];
    ++(call.operation == Operation::Send ? with.sends : with.open_receives);
  } else {
    call.sequence = counts_.entered++;
    counts_.last.call = call;
    counts_.turn = next_number();
    last_made_at_ = work->made_at_;
  }
  unfinished_.push_back(work);
}

void CallTracker::finish(Work& work) {
  if (work.header_.operation == Operation::Send) {
    ++traffic_[work.peer_].sent;
  } else if (work.header_.operation == Operation::Receive) {
    --traffic_[work.peer_].open_receives;
    ++traffic_[counts_.members[static_cast<std::size_t>(work.source())]].received;
  } else {
    ++counts_.finished;
  }
  work.done_.store(true);
  unfinished_.erase(
      std::ranges::find(unfinished_, &work, [](const auto& each) { return each.get(); }));
}

void CallTracker::fail_all(const Fault& fault) {
  for (const auto& work : std::exchange(unfinished_, {})) {
    work->fault_ = fault;
    work->done_.store(true);
  }
}

bool CallTracker::expects_progress() const {
  return std::ranges::any_of(unfinished_, [](const auto& work) {
    return !work->header_.is_message() || work->awaited_at_ != Clock::time_point();
  });
}

GroupReport CallTracker::report(Awaited listed) const {
  GroupReport report = counts_;
  report.last.source = text_of(last_made_at_);
  for (const auto& [peer, counts] : traffic_) report.traffic.emplace_back(counts).peer = peer;
  for (const auto& work : unfinished_) {
    const bool running = !work->header_.is_message() && work->header_.sequence == counts_.finished;
    const bool awaited = work->waiter_ != 0 || work->awaited_at_ != Clock::time_point();
    const bool notable = running || awaited || work->overdue_ != 0;
    if (report.pending.size() >= kListedCalls && !notable) continue;
    std::vector<int> ranks = listed == Awaited::None ? std::vector<int>() : work->awaited_;
    if (listed != Awaited::All) {
      for (const int rank : work->awaited_on_wire_) std::erase(ranks, rank);
    }
    report.pending.push_back({work->header_, text_of(work->made_at_), work->peer_, work->waiter_,
                              work->overdue_, std::move(ranks), work->alone_});
  }
  return report;
}

}  // namespace ring
