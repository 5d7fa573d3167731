#include "collectives/short_call.h"

#include <numeric>

namespace ring {
namespace {

bool gathers_blocks(Operation operation) {
  return operation == Operation::AllGather || operation == Operation::Gather;
}

bool starts_at_root(Operation operation) {
  return operation == Operation::Broadcast || operation == Operation::Scatter;
}

}  // namespace

// The residual follows the data, as the other ranks need it to repeat this one's rounding.
std::size_t ShortCall::largest_block(const Request& request, const Call& header, bool compressed) {
  if (gathers_blocks(header.operation)) return std::ranges::max(request.blocks);
  const bool with_residual = compressed && carries_error(header.compression());
  return header.count * (size_of(header.dtype) + (with_residual ? sizeof(float) : 0));
}

ShortCall::ShortCall(Shortcuts& shortcuts, int rank, int ranks, Request& request,
                     const Call& header, bool compressed, Reduce reduce)
    : rank_(rank),
      ranks_(ranks),
      request_(request),
      bytes_(header.count * size_of(header.dtype)),
      reduce_(std::move(reduce)),
      exchange_(shortcuts, header, [&](int owner) {
        if (gathers_blocks(header.operation))
          return request.blocks[static_cast<std::size_t>(owner)];
        const bool brings_none = starts_at_root(header.operation) && owner != header.root;
        return brings_none ? 0 : largest_block(request, header, compressed);
      }) {
  const Span own = exchange_.block(rank_);
  SpanList(request.source()).read(0, std::min(own.size(), bytes_), own.data());
  if (own.size() > bytes_) {
    const auto copied = std::ranges::copy(request.gradient->residual, own.subspan(bytes_).begin());
    std::fill(copied.out, own.end(), std::byte{0});
  }
}

Progress ShortCall::advance(Waits& waits) {
  const Progress progress = exchange_.advance(waits);
  if (progress == Progress::Done && bytes_ > 0) deliver();
  return progress;
}

void ShortCall::deliver() {
  using enum Operation;
  const Operation operation = request_.operation;
  const bool is_root = request_.root == rank_;
  if (is_root ? operation == Broadcast : operation == Reduce || operation == Gather) return;

  const SpanList output(request_.output);
  if (gathers_blocks(operation)) {
    std::size_t at = 0;
    for (int owner = 0; owner < ranks_; ++owner) {
      const Span block = exchange_.block(owner);
      output.write(std::exchange(at, at + block.size()), block.size(), block.data());
    }
    return;
  }
  if (!starts_at_root(operation)) reduce();
  const Span whole = exchange_.block(starts_at_root(operation) ? request_.root : 0);
  output.write(0, output.bytes(), whole.data() + own_offset());
}

void ShortCall::reduce() {
  std::vector<Term> terms;
  for (int owner = 0; owner < ranks_; ++owner) {
    const Span block = exchange_.block(owner);
    std::vector<Span> spans{block.first(bytes_)};
    if (request_.gradient) {  // a finding names a span
      spans.clear();
      std::size_t at = 0;
      for (const Span span : request_.output) {
        spans.push_back(block.subspan(std::exchange(at, at + span.size()), span.size()));
      }
    }
    terms.push_back({SpanList(spans), owner, block.subspan(bytes_)});
  }
  reduce_(terms);
  const Span residual = terms[static_cast<std::size_t>(rank_)].residual;
  if (!residual.empty() && !request_.gradient->residual.empty()) {
    std::ranges::copy(residual, request_.gradient->residual.begin());
  }
}

std::size_t ShortCall::own_offset() const {
  const Operation operation = request_.operation;
  if (operation != Operation::ReduceScatter && operation != Operation::Scatter) return 0;
  return std::accumulate(request_.blocks.begin(), request_.blocks.begin() + rank_, std::size_t{0});
}

}  // namespace ring
