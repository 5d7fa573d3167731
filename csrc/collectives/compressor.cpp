#include "collectives/compressor.h"

#include <array>

namespace ring {
namespace {

// Elements that go through all of a step's passes together, and stay in the first-level cache.
constexpr std::size_t kTile = 4 * kCodecBlock;

// Adding them changes no value, not even a zero.
alignas(64) constexpr auto kMinusZeros = [] {
  std::array<float, kTile> zeros{};
  zeros.fill(-0.0f);
  return zeros;
}();

std::byte* bytes_of(float* values) { return reinterpret_cast<std::byte*>(values); }

// Asks for the next tile's memory between this one's passes, which leave the memory bus idle.
struct Lookahead {
  static constexpr std::size_t kParts = 4, kLine = 64;
  Span data{}, residual{};

  [[gnu::always_inline]] void fetch(std::size_t first, std::size_t last) const {
    for (const Span span : {data, residual}) {
      const std::size_t part = span.size() / kParts;
      for (std::size_t at = first * part; at < last * part; at += kLine) {
        __builtin_prefetch(span.data() + at);
      }
    }
  }
};

}  // namespace

Compression wire_format(const Call& header) {
  const bool narrow = header.dtype == DType::BFloat16 || header.dtype == DType::Float16;
  const bool shrinks =
      header.dtype == DType::Float32 || (narrow && header.compression() >= Compression::Int8);
  return shrinks ? header.compression() : Compression::None;
}

Compressor::Compressor(const Call& header, Gradient& gradient, std::size_t ranks,
                       std::size_t contributors)
    : dtype_(header.dtype),
      element_(size_of(dtype_)),
      format_(wire_format(header)),
      reducer_(DType::Float32, header.reduction, ranks, contributors),
      result_to_sum_(header.reduction == Reduction::Avg ? static_cast<float>(contributors) : 1),
      gradient_(gradient) {}

Compression Compressor::format_in(const Step& step, Hops hops) const {
  return hops.in || !step.load ? format_ : Compression::None;
}

Compression Compressor::format_out(const Step& step, Hops hops) const {
  return hops.out || step.store ? format_ : Compression::None;
}

std::size_t Compressor::bytes_in(const Step& step, Hops hops) const {
  return encoded_bytes(format_in(step, hops), step.count);
}

std::size_t Compressor::bytes_out(const Step& step, Hops hops) const {
  return encoded_bytes(format_out(step, hops), step.count);
}

std::byte* Compressor::residual_at(std::size_t element) const {
  if (!carries_error(format_) || gradient_.residual.empty()) return nullptr;
  return gradient_.residual.data() + element * sizeof(float);
}

void Compressor::compute(const Step& step, Hops hops, int own, const SpanList& data,
                         const std::byte* received, std::byte* outgoing) const {
  const Compression in = format_in(step, hops), out = format_out(step, hops);
  alignas(64) float sum[kTile], decoded[kTile];
  Step tile = step;
  for (std::size_t done = 0; done < step.count; done += kTile) {
    tile.offset = step.offset + done;
    tile.count = std::min(kTile, step.count - done);
    const std::byte* const source = step.receive ? received + encoded_bytes(in, done) : nullptr;
    std::byte* const target = step.send ? outgoing + encoded_bytes(out, done) : nullptr;
    Lookahead next;
    if (done + 2 * kTile <= step.count) {
      next.data = data.at((tile.offset + kTile) * element_, kTile * element_);
      std::byte* const residual = step.load ? residual_at(tile.offset + kTile) : nullptr;
      if (residual) next.residual = {residual, kTile * sizeof(float)};
    }
    if (step.load) {
      next.fetch(0, 1);
      if (source) codecs_.decode(in, source, sum, tile.count);
      add_own(tile, own, data, sum, decoded);
      next.fetch(1, 2);
      codecs_.encode(out, sum, target, tile.count);
      std::byte* const residual = residual_at(tile.offset);
      next.fetch(2, 3);
      if (residual || step.store) codecs_.decode(out, target, decoded, tile.count);
      next.fetch(3, 4);
      if (residual) {
        codecs_.keep_error(sum, decoded, step.store ? result_to_sum_ : 1, residual, tile.count);
      }
    } else {
      next.fetch(0, 4);
      codecs_.decode(in, source, decoded, tile.count);
      if (target) best_kernels().copy(target, source, encoded_bytes(in, tile.count));
    }
    if (!step.store) continue;
    data.each(tile.offset * element_, tile.count * element_, [&](Span part, std::size_t position) {
      codecs_.narrow(dtype_, decoded + position / element_, part.data(), part.size() / element_);
    });
  }
}

void Compressor::add_own(const Step& tile, int own, const SpanList& data, float* sum,
                         float* spare) const {
  const std::byte* const residual = residual_at(tile.offset);
  const std::byte* so_far = bytes_of(sum);
  if (!tile.receive) {
    so_far = residual ? residual : std::as_bytes(std::span(kMinusZeros)).data();
  } else if (residual) {
    add_({bytes_of(sum), nullptr, so_far, residual, tile.count * sizeof(float)});
  }
  const std::size_t begin = tile.offset * element_;
  data.each(begin, tile.count * element_, [&](Span part, std::size_t position) {
    const std::size_t count = part.size() / element_;
    const bool wide = dtype_ == DType::Float32;
    if (!wide) codecs_.widen(dtype_, part.data(), spare, count);
    const std::size_t at = position / element_ * sizeof(float);
    Flaws flaws;
    reducer_.fold({.out = bytes_of(sum) + at,
                   .copy = nullptr,
                   .partial = so_far + at,
                   .local = wide ? part.data() : bytes_of(spare),
                   .bytes = count * sizeof(float),
                   .flaws = &flaws},
                  tile.terms);
    record(gradient_.findings, flaws, {.local = own}, begin + position);
  });
}

}  // namespace ring
