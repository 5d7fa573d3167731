#include "collectives/replay.h"

namespace ring {
namespace {

// The terms of a step's elements, in the order of adding. Each of the two functions below leaves
// the result in the last.
using Chain = std::vector<const Term*>;

void fold_chain(const RingCall& call, const Step& step, const Chain& chain,
                std::optional<Gradient>& gradient) {
  const std::size_t element = size_of(call.header.dtype), begin = step.offset * element;
  for (std::size_t index = 1; index < chain.size(); ++index) {
    const Term &before = *chain[index - 1], &own = *chain[index];
    own.data.each(begin, step.count * element, [&](Span part, std::size_t position) {
      Flaws flaws;
      call.reducer->fold({.out = part.data(),
                          .copy = nullptr,
                          .partial = before.data.at(begin + position, part.size()).data(),
                          .local = part.data(),
                          .bytes = part.size(),
                          .flaws = gradient ? &flaws : nullptr},
                         index + 1);
      if (!gradient) return;
      const Origins origins{index == 1 ? before.origin : kNoRank, own.origin};
      record(gradient->findings, flaws, origins, begin + position);
    });
  }
}

void compress_chain(const RingCall& call, Step step, const Chain& chain, Gradient& gradient) {
  constexpr Compressor::Hops kEncoded{.in = true, .out = true};
  std::vector<std::byte> wire(call.compressor->bytes_out(step, kEncoded));
  const Span own_residual = gradient.residual;
  for (std::size_t index = 0; index < chain.size(); ++index) {
    step.receive = index > 0;
    step.store = index + 1 == chain.size();
    step.send = true;
    step.terms = index + 1;
    const Term& term = *chain[index];
    gradient.residual = term.residual;  // where the compressor looks for it
    call.compressor->compute(step, kEncoded, term.origin, term.data, wire.data(), wire.data());
  }
  gradient.residual = own_residual;
}

}  // namespace

void replay(const RingCall& call, std::size_t lane, std::span<const int> order,
            std::span<const Term> terms, std::optional<Gradient>& gradient) {
  const std::size_t n = order.size(), element = size_of(call.header.dtype);
  Chain chain(n);
  // The first rank loads each element once, and its place in the sum shows who began that.
  Schedule schedule(call.plan, lane, order, order.front());
  while (const auto step = schedule.next()) {
    if (!step->load) continue;
    for (std::size_t index = 0; index < n; ++index) {
      chain[index] = &terms[static_cast<std::size_t>(order[(n + 1 - step->terms + index) % n])];
    }
    call.compressor ? compress_chain(call, *step, chain, *gradient)
                    : fold_chain(call, *step, chain, gradient);
    if (chain.back() == &terms.front()) continue;
    const std::size_t begin = step->offset * element;
    terms.front().data.each(begin, step->count * element, [&](Span part, std::size_t position) {
      chain.back()->data.read(begin + position, part.size(), part.data());
    });
  }
}

}  // namespace ring
