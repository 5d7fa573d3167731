// Links across the ring, by which every rank gets every other's block in few hops.
//
// In each round a rank sends all that it holds to radix - 1 ranks ahead of it, so it ends the round
// with radix times as much (Bruck's all-gather). An empty block still sends a header, and a rank
// passes on only what came under its own. So none finishes unless all have made the same call.
#pragma once

#include <functional>

#include "collectives/executor.h"
#include "transport/group_links.h"

namespace ring {

// One round up to 8 ranks and two up to 64, with at most 7 links each way a round.
inline constexpr std::size_t kRadix = 8;

// Round by round, how many places ahead in the ring a rank sends.
std::vector<std::vector<std::size_t>> shortcut_rounds(std::size_t ranks,
                                                      std::size_t radix = kRadix);

class Shortcuts {
 public:
  // It refers to `lane`, and reaches the neighbours by its links.
  Shortcuts(const Caller& caller, int rank, Lane& lane, GroupLinks& links, std::size_t piece_bytes,
            std::size_t radix);

 private:
  friend class BlockExchange;

  // To the rank that is `distance` ahead, and from the one that is as far behind.
  struct Pair {
    std::size_t distance;
    Sender* out;
    Receiver* in;
  };

  const Caller& caller_;
  const std::size_t piece_bytes_;
  std::vector<int> behind_;  // this rank, and the others by how far behind it they are
  std::vector<std::vector<Pair>> rounds_;
  std::vector<std::unique_ptr<LinkEnd>> own_links_;
  std::uint64_t exchanges_ = 0;  // that have begun
};

class BlockExchange final : public Task {
 public:
  // This rank's block is to be filled before it advances.
  BlockExchange(Shortcuts& shortcuts, const Call& header,
                const std::function<std::size_t(int rank)>& bytes_of);

  Span block(int rank) const;
  Progress advance(Waits& waits) override;
  bool send_ahead() override;

 private:
  template <class Link>
  struct Message {
    Link* link;
    Span rest;
  };

  Span blocks(std::size_t first, std::size_t count) const;
  void begin_round();
  // These two move a piece of each message, and say if any moved. An empty message is one piece.
  bool send();
  bool receive();

  Shortcuts& shortcuts_;
  const Call header_;
  const std::uint64_t number_;
  std::vector<std::size_t> bounds_{0};
  std::unique_ptr<std::byte[]> memory_;  // the blocks as in `behind_`, so a message is one run
  std::size_t round_ = 0;                // the next
  std::vector<Message<Sender>> sending_;
  std::vector<Message<Receiver>> receiving_;
};

}  // namespace ring
