// Scattered memory, addressed as one run of bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace ring {

using Span = std::span<std::byte>;

class SpanList {
 public:
  SpanList() = default;
  explicit SpanList(std::span<const Span> spans) {
    entries_.reserve(spans.size());
    for (const Span span : spans) {
      bytes_ += span.size();
      if (!span.empty()) entries_.push_back({span, bytes_});
    }
  }
  explicit SpanList(const Span& span) : SpanList(std::span(&span, 1)) {}

  std::size_t bytes() const { return bytes_; }

  // The contiguous memory from `offset`, at most `limit` bytes. Needs offset < bytes().
  Span at(std::size_t offset, std::size_t limit) const {
    const auto entry = std::ranges::upper_bound(entries_, offset, {}, &Entry::end);
    const Span rest = entry->span.last(entry->end - offset);
    return rest.first(std::min(limit, rest.size()));
  }

  // Calls visit(part, position) for each contiguous part; positions count from `offset`.
  template <class Visit>
  void each(std::size_t offset, std::size_t length, Visit visit) const {
    for (std::size_t position = 0; position < length;) {
      const Span part = at(offset + position, length - position);
      visit(part, position);
      position += part.size();
    }
  }

  void read(std::size_t offset, std::size_t length, std::byte* to) const {
    each(offset, length, [to](Span part, std::size_t position) {
      best_kernels().copy(to + position, part.data(), part.size());
    });
  }

  void write(std::size_t offset, std::size_t length, const std::byte* from) const {
    each(offset, length, [from](Span part, std::size_t position) {
      best_kernels().copy(part.data(), from + position, part.size());
    });
  }

 private:
  struct Entry {
    Span span;
    std::size_t end;
  };
  std::vector<Entry> entries_;
  std::size_t bytes_ = 0;
};

}  // namespace ring
