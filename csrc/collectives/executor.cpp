#include "collectives/executor.h"

namespace ring {

Executor::Executor(const Caller& caller, int rank, std::span<Lane> lanes, RingCall call)
    : caller_(caller), call_(std::move(call)), element_(size_of(call_.header.dtype)) {
  runs_.reserve(call_.plan.lanes);
  for (std::size_t index = 0; index < call_.plan.lanes; ++index) {
    Schedule schedule(call_.plan, index, lanes[index].order, rank, lanes[index].bursts);
    if (call_.in_cells) lanes[index].bursts += schedule.bursts();
    const auto first = schedule.next();
    runs_.push_back({lanes[index], schedule, first});
  }
}

Progress Executor::advance(Waits& waits) {
  bool moved = false, done = true;
  for (Run& run : runs_) {
    const Progress progress = advance(run, waits);
    moved = moved || progress == Progress::Moved;
    done = done && progress == Progress::Done;
  }
  return done ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

// One fused step: receive, reduce, store and send, as far as the step asks for each.
Progress Executor::advance(Run& run, Waits& waits) {
  Receiver* const in = run.lane.in.get();
  Sender* const out = run.lane.out.get();
  if (!run.step) {
    return !out || out->settle(out->committed()) ? Progress::Done : wait_for(*out, waits);
  }
  const Step& step = *run.step;
  const Lane& lane = run.lane;
  const bool flushed = !out || out->flush();
  if (!input_ready(step)) return flushed ? Progress::Blocked : wait_for(*out, waits);

  const auto& compressor = call_.compressor;
  const std::size_t plain = call_.in_cells ? 0 : step.count * element_;
  const std::size_t arriving = compressor ? compressor->bytes_in(step, lane.hops) : plain;
  const std::size_t bytes = compressor ? compressor->bytes_out(step, lane.hops) : plain;
  const Span place = call_.in_cells || compressor ? Span() : resting_place(step);

  std::optional<Piece> piece;
  if (step.receive) {
    piece = in->peek(step.load ? Span() : place);
    if (!piece) {
      if (!flushed) wait_for(*out, waits);
      return wait_for(*in, waits);
    }
    if (piece->call != call_.header || piece->bytes != arriving) {
      throw caller_.mismatch(call_.header, in->peer(), piece->call);
    }
  }
  std::byte* slot = nullptr;
  if (step.send) {
    slot = out->reserve(bytes);
    if (!slot) return wait_for(*out, waits);
  }

  const bool borrowed = step.send && !place.empty() && out->borrows(bytes);
  const std::byte* const received = piece ? piece->data : nullptr;
  if (compressor) {
    compressor->compute(step, lane.hops, lane.origins.local, call_.output.spans, received, slot);
  } else if (call_.in_cells) {
    std::byte* const cell = lane.cells + step.cell * lane.cell_bytes;
    compute(step, lane, cell, step.send ? cell : nullptr);
  } else {
    compute(step, lane, received, borrowed ? nullptr : slot);
  }
  if (borrowed) {
    out->commit_borrowed(call_.header, place.data(), bytes);
  } else if (step.send) {
    out->commit(call_.header, bytes);
  }
  if (step.receive) in->release();
  run.step = run.schedule.next();
  return Progress::Moved;
}

Progress Executor::wait_for(LinkEnd& link, Waits& waits) const {
  waits.push_back(&link);
  return Progress::Blocked;
}

bool Executor::input_ready(const Step& step) const {
  if (!call_.after || !step.load) return true;
  const auto& upstream = call_.after->runs_.front().step;
  return !upstream || step.offset + step.count <= upstream->finished;
}

// Where the step's value lies, in one run, in the caller's memory; or nothing. It stays there long
// enough to be borrowed: an output is final, and an input is overwritten only by a result that
// the peer made after receiving it.
Span Executor::resting_place(const Step& step) const {
  if (step.count == 0 || (step.receive && !step.store)) return {};
  const std::size_t bytes = step.count * element_;
  const Span place = (step.store ? call_.output : call_.input).at(step.offset * element_, bytes);
  return place.size() == bytes ? place : Span();
}

void Executor::compute(const Step& step, const Lane& lane, const std::byte* received,
                       std::byte* outgoing) const {
  const std::size_t begin = step.offset * element_, bytes = step.count * element_;
  for (std::size_t done = 0, length; done < bytes; done += length) {
    length = bytes - done;
    const auto narrow_to = [&](const Buffer& buffer) {
      const Span part = buffer.at(begin + done, length);
      length = part.size();
      return part.data();
    };
    const std::byte* local = step.load ? narrow_to(call_.input) : nullptr;
    std::byte* stored = step.store ? narrow_to(call_.output) : nullptr;
    std::byte* sent = outgoing ? outgoing + done : nullptr;
    if (step.load && step.receive) {
      Flaws flaws;
      call_.reducer->fold({.out = stored ? stored : sent,
                           .copy = stored ? sent : nullptr,
                           .partial = received + done,
                           .local = local,
                           .bytes = length,
                           .flaws = call_.findings ? &flaws : nullptr},
                          step.terms);
      if (call_.findings) {
        // What a rank sends first it never folds, so the next rank answers for it.
        const int sender = step.terms == 2 ? lane.origins.partial : kNoRank;
        record(*call_.findings, flaws, {sender, lane.origins.local}, begin + done);
      }
    } else {
      const std::byte* value = step.load ? local : received + done;
      const auto copy = call_.in_cells && !step.send ? best_kernels().take : best_kernels().copy;
      if (sent && sent != value) copy(sent, value, length);
      if (stored && stored != value) copy(stored, value, length);
    }
  }
}

}  // namespace ring
