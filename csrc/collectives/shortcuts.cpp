#include "collectives/shortcuts.h"

#include <stdexcept>

namespace ring {
namespace {

constexpr std::uint32_t kShortcutChannel = 0x200;  // above the hierarchy's

}  // namespace

std::vector<std::vector<std::size_t>> shortcut_rounds(std::size_t ranks, std::size_t radix) {
  if (radix < 2) throw std::invalid_argument("shortcuts need a radix of 2 or more");
  std::vector<std::vector<std::size_t>> rounds;
  for (std::size_t held = 1; held < ranks; held *= radix) {
    auto& round = rounds.emplace_back();
    for (std::size_t distance = held; distance < std::min(ranks, held * radix); distance += held) {
      round.push_back(distance);
    }
  }
  return rounds;
}

class Shortcuts::Exchange final : public Task {
 public:
  Exchange(Shortcuts& shortcuts, const Call& header) : shortcuts_(shortcuts), header_(header) {}

  Progress advance(Waits& waits) override {
    if (sending_.empty() && receiving_.empty() && round_ < shortcuts_.rounds_.size()) begin_round();
    bool moved = false;
    std::erase_if(sending_, [&](auto& message) { return send(message, moved, waits); });
    std::erase_if(receiving_, [&](auto& message) { return receive(message, moved, waits); });

    const bool ended = sending_.empty() && receiving_.empty();
    bool done = ended && round_ == shortcuts_.rounds_.size();
    const bool settling = done;
    for (const auto& round : shortcuts_.rounds_) {
      for (const Pair& pair : round) {
        if (settling ? pair.out->settle(pair.out->committed()) : pair.out->flush()) continue;
        waits.push_back(pair.out);
        done = false;
      }
    }
    return done ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
  }

 private:
  template <class Link>
  struct Message {
    Link* link;
    Span rest;
  };

  void begin_round() {
    const auto& round = shortcuts_.rounds_[round_++];
    const std::size_t held = round.front().distance;
    for (const Pair& pair : round) {
      const std::size_t count = std::min(held, shortcuts_.behind_.size() - pair.distance);
      sending_.push_back({pair.out, shortcuts_.blocks(0, count)});
      receiving_.push_back({pair.in, shortcuts_.blocks(pair.distance, count)});
    }
  }

  // These two move one piece, and return true after the last. An empty message is one empty piece.
  bool send(Message<Sender>& message, bool& moved, Waits& waits) const {
    const std::size_t bytes = std::min(message.rest.size(), shortcuts_.piece_bytes_);
    std::byte* const slot = message.link->reserve(bytes);
    if (!slot) {
      waits.push_back(message.link);
      return false;
    }
    std::copy_n(message.rest.data(), bytes, slot);
    message.link->commit_brief(header_, bytes);
    message.rest = message.rest.subspan(bytes);
    moved = true;
    return message.rest.empty();
  }

  bool receive(Message<Receiver>& message, bool& moved, Waits& waits) const {
    const Span home = message.rest.first(std::min(message.rest.size(), shortcuts_.piece_bytes_));
    const auto piece = message.link->peek(home);
    if (!piece) {
      waits.push_back(message.link);
      return false;
    }
    if (piece->call != header_ || piece->bytes != home.size()) {
      throw shortcuts_.caller_.mismatch(header_, message.link->peer(), piece->call);
    }
    if (piece->data != home.data()) std::copy_n(piece->data, home.size(), home.data());
    message.link->release();
    message.rest = message.rest.subspan(home.size());
    moved = true;
    return message.rest.empty();
  }

  Shortcuts& shortcuts_;
  const Call header_;
  std::size_t round_ = 0;  // the next
  std::vector<Message<Sender>> sending_;
  std::vector<Message<Receiver>> receiving_;
};

Shortcuts::Shortcuts(const Caller& caller, int rank, Lane& lane, GroupLinks& links,
                     std::size_t piece_bytes, std::size_t radix)
    : caller_(caller), piece_bytes_(piece_bytes), behind_(lane.order.rbegin(), lane.order.rend()) {
  std::ranges::rotate(behind_, std::ranges::find(behind_, rank));
  const auto keep = [&](auto link) {
    auto* const kept = link.get();
    own_links_.push_back(std::move(link));
    return kept;
  };
  for (const auto& distances : shortcut_rounds(behind_.size(), radix)) {
    auto& round = rounds_.emplace_back();
    for (const std::size_t distance : distances) {
      const int ahead = behind_[behind_.size() - distance];
      round.push_back(distance == 1
                          ? Pair{distance, lane.out.get(), lane.in.get()}
                          : Pair{distance, keep(links.dial(ahead, kShortcutChannel)),
                                 keep(links.expect(behind_[distance], kShortcutChannel))});
    }
  }
}

void Shortcuts::lay_out(const std::function<std::size_t(int)>& bytes_of) {
  bounds_.assign(1, 0);
  for (const int rank : behind_) bounds_.push_back(bounds_.back() + bytes_of(rank));
  if (memory_.size() < bounds_.back()) memory_.resize(bounds_.back());
}

Span Shortcuts::blocks(std::size_t first, std::size_t count) {
  return Span(memory_).subspan(bounds_[first], bounds_[first + count] - bounds_[first]);
}

Span Shortcuts::block(int rank) {
  return blocks(static_cast<std::size_t>(std::ranges::find(behind_, rank) - behind_.begin()), 1);
}

std::unique_ptr<Task> Shortcuts::exchange(const Call& header) {
  return std::make_unique<Exchange>(*this, header);
}

}  // namespace ring
