#include "collectives/pair_call.h"

namespace ring {

Progress PairCall::advance(Waits& waits) {
  bool moved = false;
  const bool flushed = out_.flush();
  if (!sent_) moved = sent_ = send();
  if (sent_ && !received_ && receive()) moved = received_ = true;
  if (received_ && out_.settle(out_.committed())) return Progress::Done;
  if (moved) return Progress::Moved;
  const bool awaits_peer = sent_ && !received_;
  if (!awaits_peer || !flushed) waits.push_back(&out_);
  if (awaits_peer) waits.push_back(&in_);
  return Progress::Blocked;
}

bool PairCall::send() {
  std::byte* slot = out_.reserve(bytes_);
  if (!slot) return false;
  for (const Span span : request_.output) slot = std::ranges::copy(span, slot).out;
  out_.commit(header_, bytes_);
  out_.expect(bytes_);
  return true;
}

bool PairCall::receive() {
  const auto piece = in_.peek();
  if (!piece) return false;
  if (piece->call != header_ || piece->bytes != bytes_) {
    throw caller_.mismatch(header_, in_.peer(), piece->call);
  }
  const Reducer reducer(header_.dtype, header_.reduction, 2);
  std::size_t position = 0;
  for (const Span span : request_.output) {
    if (span.empty()) continue;
    const std::byte* const theirs = piece->data + position;
    Flaws flaws;
    reducer.fold({.out = span.data(),
                  .copy = nullptr,
                  .partial = rank_ == 0 ? span.data() : theirs,
                  .local = rank_ == 0 ? theirs : span.data(),
                  .bytes = span.size(),
                  .flaws = request_.gradient ? &flaws : nullptr},
                 2);
    if (request_.gradient) record(request_.gradient->findings, flaws, {0, 1}, position);
    position += span.size();
  }
  in_.release();
  return true;
}

}  // namespace ring
