#include "collectives/engine.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "collectives/pair_call.h"

namespace ring {
namespace {

// Runs a task, and then whatever tasks its sequel starts, side by side.
class Then final : public Task {
 public:
  using Tasks = std::vector<std::unique_ptr<Task>>;

  Then(std::unique_ptr<Task> first, std::function<Tasks()> sequel)
      : first_(std::move(first)), sequel_(std::move(sequel)) {}

  Progress advance(Waits& waits) override {
    if (!first_) return advance_all(rest_, waits);
    const Progress progress = first_->advance(waits);
    if (progress != Progress::Done) return progress;
    first_.reset();
    rest_ = sequel_();
    return rest_.empty() ? Progress::Done : Progress::Moved;
  }

 private:
  std::unique_ptr<Task> first_;
  std::function<Tasks()> sequel_;
  Tasks rest_;
};

}  // namespace

Engine::Engine(const Caller& caller, const Layout& layout, GroupLinks& links)
    : caller_(caller),
      rank_(layout.rank),
      ranks_(links.ranks()),
      geometry_(layout.geometry),
      shortcut_bytes_(layout.shortcut_bytes),
      links_(links),
      mailbox_(caller, links_, rank_, static_cast<int>(ranks_), geometry_.piece_bytes),
      every_rank_(ranks_) {
  std::iota(every_rank_.begin(), every_rank_.end(), 0);
  if (geometry_.slots < 2 || geometry_.piece_bytes < 8) {
    throw std::invalid_argument("a link needs two slots or more, of 8 bytes or more");
  }
  for (const auto& order : layout.lanes) {
    if (!std::ranges::is_permutation(order, every_rank_)) {
      throw std::invalid_argument("a lane must visit every rank once");
    }
    const auto channel = static_cast<std::uint32_t>(lanes_.size());
    lanes_.emplace_back(open_lane(links_, order, rank_, channel, GroupLinks::Width::Wide)).order =
        order;
  }
  if (lanes_.empty()) throw std::invalid_argument("a group needs a lane");
  std::vector<int> housed;
  for (const auto& host : layout.hosts) {
    if (host.empty()) throw std::invalid_argument("a host needs a rank");
    housed.insert(housed.end(), host.begin(), host.end());
  }
  if (!housed.empty() && !std::ranges::is_permutation(housed, every_rank_)) {
    throw std::invalid_argument("the hosts must hold every rank once");
  }
  if (Hierarchy::helps(layout.hosts, ranks_)) {
    hierarchy_.emplace(caller_, rank_, layout.hosts, geometry_, links_);
  }
  if (shortcut_bytes_ > 0 && ranks_ > 1) {
    shortcuts_.emplace(caller_, rank_, lanes_.front(), links_, geometry_.piece_bytes, layout.radix);
  }
  if (rank_ == 0 && links_.all_share_memory()) {
    links_.hand_out_common_memory(lanes_.size() * cell_bytes_a_lane());
  }
}

std::unique_ptr<Task> Engine::start(Request& request, const Call& header) {
  switch (request.operation) {
    case Operation::Send: return mailbox_.send(request.root, header, SpanList(request.input));
    case Operation::Receive:
      return mailbox_.receive(request.root, header, SpanList(request.output));
    case Operation::AllToAll: return all_to_all(request, header);
    default: break;
  }
  if (takes_shortcuts(request, header)) return on_shortcuts(request, header);
  return request.operation == Operation::AllReduce ? all_reduce(request, header)
                                                   : on_ring(request, header);
}

bool Engine::compresses(const Call& header) const {
  return header.count > 0 && wire_format(header) != Compression::None && !links_.all_share_memory();
}

// The choice rests on the header and the ranks' places alone, so ranks that agree take the same
// way, and so does a rerun.
Engine::Way Engine::way_of(const Call& header) const {
  if (ranks_ == 1 || header.operation != Operation::AllReduce) return Way::Ring;
  const bool compressed = compresses(header);
  if (!compressed && header.count * size_of(header.dtype) <= geometry_.small_bytes / (ranks_ - 1)) {
    return Way::Small;
  }
  if (hierarchy_ && Hierarchy::can_run(header)) return Way::Hierarchy;
  return compressed ? Way::Compressed : Way::Ring;
}

std::unique_ptr<Task> Engine::all_reduce(Request& request, const Call& header) {
  switch (way_of(header)) {
    case Way::Small: return small_all_reduce(request, header);
    case Way::Hierarchy: return hierarchy_->all_reduce(request, header);
    case Way::Compressed:
      return every_hop_is_tcp_.has_value() ? execute(compressed_call(request, header))
                                           : after_comparing_hops(request, header);
    case Way::Ring: break;
  }
  return on_ring(request, header);
}

bool Engine::takes_shortcuts(const Request& request, const Call& header) const {
  if (!shortcuts_ || header.operation == Operation::AllToAll) return false;
  // Set-up's call is there to prove the lanes.
  if (header.purpose == Purpose::SetUp) return false;
  if (way_of(header) == Way::Compressed && every_hop_is_tcp_ != true) return false;
  // The shortcuts carry plain data, where the ring would carry a fraction of it.
  const bool compressed = compresses(header);
  return ShortCall::largest_block(request, header, compressed) <=
         shortcut_bytes_ / (compressed ? 4 : 1);
}

std::unique_ptr<Task> Engine::on_shortcuts(Request& request, const Call& header) {
  const auto reduce = [this, &request, header](std::span<const Term> terms) {
    replay_reduction(request, header, terms);
  };
  return std::make_unique<ShortCall>(*shortcuts_, rank_, static_cast<int>(ranks_), request, header,
                                     compresses(header), reduce);
}

void Engine::replay_reduction(Request& request, const Call& header,
                              std::span<const Term> terms) const {
  const Way way = way_of(header);
  if (way == Way::Hierarchy) return hierarchy_->replay_all_reduce(request, header, terms);
  RingCall call =
      way == Way::Compressed ? compressed_call(request, header) : plain_call(request, header);
  if (way == Way::Small) {  // rank order is that of a reduce to the last rank
    call.plan =
        plan(Operation::Reduce, header, root_bounds(header.count, ranks_, every_rank_.back()));
    call.plan.lanes = 1;
    return replay(call, 0, every_rank_, terms, request.gradient);
  }
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    replay(call, lane, lanes_[lane].order, terms, request.gradient);
  }
}

Plan Engine::plan(Operation operation, const Call& header, std::vector<std::size_t> bounds) const {
  return {.operation = operation,
          .root = header.root,
          .bounds = std::move(bounds),
          .lanes = lanes_.size(),
          .piece = geometry_.piece_bytes / size_of(header.dtype),
          .burst = burst()};
}

void Engine::map_cells() {
  if (cells_) return;
  cells_.emplace(links_.common_memory(), lanes_.size() * cell_bytes_a_lane());
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    lanes_[index].cells = cells_->data() + index * cell_bytes_a_lane();
    lanes_[index].cell_bytes = geometry_.piece_bytes;
  }
}

std::unique_ptr<Task> Engine::execute(RingCall call) {
  // Only now, so that the pieces do not depend on the width, which comes from a measurement.
  if (!call.in_cells) call.plan.burst = geometry_.wide().slots / 2;
  return std::make_unique<Executor>(caller_, rank_, lanes_, std::move(call));
}

RingCall Engine::plain_call(Request& request, const Call& header) const {
  using enum Operation;
  const Operation operation = request.operation;
  const std::size_t element = size_of(header.dtype);
  std::vector<std::size_t> bounds{0};
  if (operation == AllReduce || operation == Barrier) {
    bounds = even_bounds(header.count, ranks_);
  } else if (operation == Reduce || operation == Broadcast) {
    bounds = root_bounds(header.count, ranks_, header.root);
  } else {
    for (const std::size_t block : request.blocks)
      bounds.push_back(bounds.back() + block / element);
  }
  const std::size_t own_block = bounds[static_cast<std::size_t>(rank_)] * element;

  RingCall call{header, plan(operation, header, std::move(bounds))};
  call.input = {SpanList(request.source()),
                operation == AllGather || operation == Gather ? own_block : 0};
  call.output = {SpanList(request.output),
                 operation == ReduceScatter || operation == Scatter ? own_block : 0};
  if (header.reduction != Reduction::None) {
    call.reducer.emplace(header.dtype, header.reduction, ranks_);
  }
  if (request.gradient) call.findings = &request.gradient->findings;
  if (operation == AllReduce && !links_.all_share_memory()) fill_bursts(call.plan);
  call.in_cells = operation == AllReduce && header.sequence > 0 && links_.all_share_memory();
  return call;
}

std::unique_ptr<Task> Engine::on_ring(Request& request, const Call& header) {
  RingCall call = plain_call(request, header);
  if (call.in_cells) map_cells();
  return execute(std::move(call));
}

RingCall Engine::compressed_call(Request& request, const Call& header) const {
  RingCall call{header, plan(Operation::AllReduce, header, even_bounds(header.count, ranks_))};
  call.plan.piece = encoded_capacity(wire_format(header), geometry_.piece_bytes);
  if (!*every_hop_is_tcp_) {
    call.plan.piece = std::min(call.plan.piece, geometry_.piece_bytes / sizeof(float));
  }
  fill_bursts(call.plan);
  call.output = {SpanList(request.output)};
  call.compressor.emplace(header, *request.gradient, ranks_, ranks_);
  return call;
}

// A piece can hold more elements if no hop carries it as float32. A rank knows only its own hops,
// so before their first compressed call the ranks tell each other.
std::unique_ptr<Task> Engine::after_comparing_hops(Request& request, const Call& header) {
  const bool on_tcp = std::ranges::all_of(lanes_, [](const Lane& lane) { return lane.hops.out; });
  scratch_.assign(ranks_ * size_of(header.dtype), std::byte{on_tcp});
  RingCall call{header, plan(Operation::AllGather, header, even_bounds(ranks_, ranks_))};
  call.plan.lanes = 1;
  call.input = call.output = {SpanList(Span(scratch_))};
  return std::make_unique<Then>(execute(std::move(call)), [this, &request, header] {
    every_hop_is_tcp_ = std::ranges::count(scratch_, std::byte{0}) == 0;
    Then::Tasks tasks;
    tasks.push_back(execute(compressed_call(request, header)));
    return tasks;
  });
}

// Half the hops: gather every rank's data, then reduce it in rank order, as every rank does.
std::unique_ptr<Task> Engine::small_all_reduce(Request& request, const Call& header) {
  const std::size_t bytes = header.count * size_of(header.dtype);
  if (ranks_ == 2 && bytes > 0 && bytes <= geometry_.piece_bytes) {
    return std::make_unique<PairCall>(caller_, rank_, lanes_.front(), request, header);
  }
  if (scratch_.size() < bytes * ranks_) scratch_.resize(bytes * ranks_);
  RingCall call{header,
                plan(Operation::AllGather, header, even_bounds(header.count * ranks_, ranks_))};
  call.plan.lanes = 1;
  call.input = {SpanList(request.output), bytes * static_cast<std::size_t>(rank_)};
  call.output = {SpanList(Span(scratch_)), 0};
  return std::make_unique<Then>(execute(std::move(call)), [this, &request] {
    const Reducer reducer(request.dtype, request.reduction, ranks_);
    const SpanList result(request.output);
    result.each(0, result.bytes(), [&](Span part, std::size_t position) {
      const std::byte* const first = scratch_.data() + position;
      for (std::size_t rank = 1; rank < ranks_; ++rank) {
        Flaws flaws;
        reducer.fold({.out = part.data(),
                      .copy = nullptr,
                      .partial = rank == 1 ? first : part.data(),
                      .local = first + rank * result.bytes(),
                      .bytes = part.size(),
                      .flaws = request.gradient ? &flaws : nullptr},
                     rank + 1);
        if (!request.gradient) continue;
        const Origins origins{rank == 1 ? 0 : kNoRank, static_cast<int>(rank)};
        record(request.gradient->findings, flaws, origins, position);
      }
    });
    return Then::Tasks();
  });
}

// The header goes first as a barrier's would, so that a rank that is making another call meets it.
std::unique_ptr<Task> Engine::all_to_all(Request& request, const Call& header) {
  auto agree = shortcuts_
                   ? on_shortcuts(request, header)
                   : execute({header, plan(Operation::Barrier, header, even_bounds(0, ranks_))});
  return std::make_unique<Then>(std::move(agree), [this, &request, header] {
    const auto part = [&](Span span) {
      Call call = header;
      call.count = span.size() / size_of(header.dtype);
      return call;
    };
    Then::Tasks tasks;
    for (int& peer : every_rank_) {
      const Span input = request.input[static_cast<std::size_t>(peer)];
      const Span output = request.output[static_cast<std::size_t>(peer)];
      if (peer == rank_) {
        if (input.data() != output.data()) std::ranges::copy(input, output.begin());
      } else {
        tasks.push_back(mailbox_.send(peer, part(input), SpanList(input)));
        tasks.push_back(mailbox_.receive(peer, part(output), SpanList(output)));
      }
    }
    return tasks;
  });
}

}  // namespace ring
