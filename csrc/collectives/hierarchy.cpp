#include "collectives/hierarchy.h"

#include <list>
#include <numeric>

namespace ring {
namespace {

// Above those of the flat lanes.
constexpr std::uint32_t kInwardChannel = 0x100, kAcrossChannel = 0x101, kOutwardChannel = 0x102;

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

Lane open_lane(GroupLinks& links, std::span<const int> ring, int rank, std::uint32_t channel) {
  const std::size_t n = ring.size();
  Lane lane;
  if (n == 1) return lane;
  const auto position = static_cast<std::size_t>(std::ranges::find(ring, rank) - ring.begin());
  const int previous = ring[(position + n - 1) % n], next = ring[(position + 1) % n];
  lane.in = links.expect(previous, channel);
  lane.out = links.dial(next, channel);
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
      geometry_(geometry),
      ranks_(links.ranks()),
      has_network_(!links.all_share_memory()) {
  // The schedule sees positions in place of ranks.
  const auto open = [&](const std::vector<int>& ring, std::uint32_t channel) {
    Lane lane = open_lane(links, ring, rank, channel);
    lane.order.resize(ring.size());
    std::iota(lane.order.begin(), lane.order.end(), 0);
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
  // A leader brings the sum of its host, which is its own data only if it is alone there.
  const auto origin = [](const auto& host) { return host.size() == 1 ? host.front() : kNoRank; };
  across_.origins = {.partial = origin(home == hosts.begin() ? hosts.back() : home[-1]),
                     .local = origin(*home)};
}

RingCall Hierarchy::within_host(Operation operation, const Call& header) const {
  return {header,
          {.operation = operation,
           .root = 0,
           .bounds = root_bounds(header.count, inward_.order.size(), 0),
           .piece = geometry_.piece_bytes / size_of(header.dtype),
           .burst = geometry_.slots / 2}};
}

RingCall Hierarchy::among_leaders(Request& request, const Call& header) const {
  const std::size_t hosts = across_.order.size();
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
  if (mates > 1) {
    RingCall reduce = within_host(Operation::Reduce, header);
    const bool averages = header.reduction == Reduction::Avg;
    reduce.reducer.emplace(header.dtype, averages ? Reduction::Sum : header.reduction, mates);
    add(place_, inward_, std::move(reduce));
  }
  if (place_ == 0) add(host_, across_, among_leaders(request, header));
  if (mates > 1) add(place_, outward_, within_host(Operation::Broadcast, header));
  return pipeline;
}

}  // namespace ring
