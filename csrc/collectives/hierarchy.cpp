#include "collectives/hierarchy.h"

#include <list>
#include <numeric>

namespace ring {
namespace {

// Above those of the flat lanes.
constexpr std::uint32_t kInwardChannel = 0x100, kAcrossChannel = 0x101, kOutwardChannel = 0x102;

std::vector<int> positions(std::size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// A leader brings the sum of its host, which is its own data only if it is alone there.
int origin_of(const std::vector<int>& host) { return host.size() == 1 ? host.front() : kNoRank; }

class Pipeline final : public Task {
 public:
  explicit Pipeline(const Caller& caller) : caller_(caller) {}

  // The new stage loads an element only once the stage before has finished it.
  void add(int position, Lane& lane, RingCall call) {
    if (!stages_.empty()) call.after = &stages_.back();
    running_.push_back(
        &stages_.emplace_back(caller_, position, std::span(&lane, 1), std::move(call)));
  }

  Progress advance(Waits& waits) override { return advance_all(running_, waits); }

 private:
  const Caller& caller_;
  std::list<Executor> stages_;
  std::vector<Task*> running_;
};

}  // namespace

Lane open_lane(GroupLinks& links, std::span<const int> ring, int rank, std::uint32_t channel,
               GroupLinks::Width width) {
  const std::size_t n = ring.size();
  Lane lane;
  if (n == 1) return lane;
  const auto position = static_cast<std::size_t>(std::ranges::find(ring, rank) - ring.begin());
  const int previous = ring[(position + n - 1) % n], next = ring[(position + 1) % n];
  lane.in = links.expect(previous, channel, width);
  lane.out = links.dial(next, channel, width);
  lane.origins = {.partial = previous, .local = rank};
  lane.hops = {.in = links.transport(previous) == Transport::Tcp,
               .out = links.transport(next) == Transport::Tcp};
  return lane;
}

bool Hierarchy::helps(const Hosts& hosts, std::size_t ranks) {
  return hosts.size() > 1 && hosts.size() < ranks;
}

bool Hierarchy::can_run(const Call& header) {
  return header.dtype != DType::Float16 || header.reduction != Reduction::Avg;
}

Hierarchy::Hierarchy(const Caller& caller, int rank, const Hosts& hosts, const Geometry& geometry,
                     GroupLinks& links)
    : caller_(caller),
      hosts_(hosts),
      geometry_(geometry),
      ranks_(links.ranks()),
      has_network_(!links.all_share_memory()) {
  // The schedule sees positions in place of ranks.
  const auto open = [&](const std::vector<int>& ring, std::uint32_t channel) {
    using enum GroupLinks::Width;
    Lane lane = open_lane(links, ring, rank, channel, channel == kAcrossChannel ? Wide : Usual);
    lane.order = positions(ring.size());
    return lane;
  };
  const auto home = std::ranges::find_if(
      hosts, [&](const auto& host) { return std::ranges::count(host, rank) != 0; });
  host_ = static_cast<int>(home - hosts.begin());
  place_ = static_cast<int>(std::ranges::find(*home, rank) - home->begin());
  inward_ = open(*home, kInwardChannel);
  outward_ = open(*home, kOutwardChannel);
  if (place_ != 0) return;

  std::vector<int> leaders;
  for (const auto& host : hosts) leaders.push_back(host.front());
  across_ = open(leaders, kAcrossChannel);
  across_.hops = {.in = true, .out = true};
  across_.origins = {.partial = origin_of(home == hosts.begin() ? hosts.back() : home[-1]),
                     .local = origin_of(*home)};
}

RingCall Hierarchy::within_host(Operation operation, const Call& header, std::size_t mates) const {
  RingCall call{header,
                {.operation = operation,
                 .root = 0,
                 .bounds = root_bounds(header.count, mates, 0),
                 .piece = geometry_.piece_bytes / size_of(header.dtype),
                 .burst = geometry_.slots / 2}};
  if (operation == Operation::Reduce) {
    const bool averages = header.reduction == Reduction::Avg;
    call.reducer.emplace(header.dtype, averages ? Reduction::Sum : header.reduction, mates);
  }
  return call;
}

RingCall Hierarchy::among_leaders(Request& request, const Call& header) const {
  const std::size_t hosts = hosts_.size();
  RingCall call{header,
                {.operation = Operation::AllReduce,
                 .bounds = even_bounds(header.count, hosts),
                 .piece = geometry_.piece_bytes / size_of(header.dtype),
                 .burst = geometry_.slots / 2,
                 .woven = true}};
  call.reducer.emplace(header.dtype, header.reduction, hosts, ranks_);
  if (has_network_ && wire_format(header) != Compression::None) {
    call.compressor.emplace(header, *request.gradient, hosts, ranks_);
    call.plan.piece = encoded_capacity(wire_format(header), geometry_.piece_bytes);
  }
  fill_bursts(call.plan);
  // Only now, as the pieces decide who adds what, and the width comes from a measurement.
  call.plan.burst = geometry_.wide().slots / 2;
  return call;
}

std::unique_ptr<Task> Hierarchy::all_reduce(Request& request, const Call& header) {
  auto pipeline = std::make_unique<Pipeline>(caller_);
  const Buffer data{SpanList(request.output)};
  const auto add = [&](int position, Lane& lane, RingCall call) {
    call.input = call.output = data;
    if (request.gradient) call.findings = &request.gradient->findings;
    pipeline->add(position, lane, std::move(call));
  };
  const std::size_t mates = inward_.order.size();
  if (mates > 1) add(place_, inward_, within_host(Operation::Reduce, header, mates));
  if (place_ == 0) add(host_, across_, among_leaders(request, header));
  if (mates > 1) add(place_, outward_, within_host(Operation::Broadcast, header, mates));
  return pipeline;
}

void Hierarchy::replay_all_reduce(Request& request, const Call& header,
                                  std::span<const Term> terms) const {
  std::vector<Term> leaders;
  for (const auto& host : hosts_) {
    std::vector<Term> mates;
    for (const int rank : host) mates.push_back(terms[static_cast<std::size_t>(rank)]);
    if (host.size() > 1) {
      replay(within_host(Operation::Reduce, header, host.size()), 0, positions(host.size()), mates,
             request.gradient);
    }
    leaders.emplace_back(std::move(mates.front())).origin = origin_of(host);
  }
  replay(among_leaders(request, header), 0, positions(hosts_.size()), leaders, request.gradient);
  if (hosts_.front().front() == 0) return;
  const SpanList& result = terms.front().data;
  result.each(0, result.bytes(), [&](Span part, std::size_t position) {
    leaders.front().data.read(position, part.size(), part.data());
  });
}

}  // namespace ring
