// A collective over the shortcuts: every rank gets every rank's input, and takes its result from
// those.
#pragma once

#include "collectives/replay.h"
#include "collectives/shortcuts.h"

namespace ring {

class ShortCall final : public Task {
 public:
  // Given a term for each rank, it leaves the result in the first.
  using Reduce = std::function<void(std::span<const Term>)>;

  // The most that one rank brings. Ranks that agree on the header find the same.
  static std::size_t largest_block(const Request& request, const Call& header, bool compressed);

  // It refers to `request`. Of an all-to-all, it only compares the headers.
  ShortCall(Shortcuts& shortcuts, int rank, int ranks, Request& request, const Call& header,
            bool compressed, Reduce reduce);

  Progress advance(Waits& waits) override;
  bool send_ahead() override { return exchange_.send_ahead(); }

 private:
  void deliver();
  void reduce();
  std::size_t own_offset() const;

  const int rank_;
  const int ranks_;
  Request& request_;
  const std::size_t bytes_;  // of the whole call
  const Reduce reduce_;
  BlockExchange exchange_;
};

}  // namespace ring
