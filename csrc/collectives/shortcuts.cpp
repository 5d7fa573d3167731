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

BlockExchange::BlockExchange(Shortcuts& shortcuts, const Call& header,
                             const std::function<std::size_t(int)>& bytes_of)
    : shortcuts_(shortcuts), header_(header), number_(++shortcuts.exchanges_) {
  for (const int rank : shortcuts_.behind_) bounds_.push_back(bounds_.back() + bytes_of(rank));
  memory_.reset(new std::byte[bounds_.back()]);
  begin_round();
}

Span BlockExchange::blocks(std::size_t first, std::size_t count) const {
  return {memory_.get() + bounds_[first], bounds_[first + count] - bounds_[first]};
}

Span BlockExchange::block(int rank) const {
  const auto& ranks = shortcuts_.behind_;
  return blocks(static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin()), 1);
}

void BlockExchange::begin_round() {
  const auto& round = shortcuts_.rounds_[round_++];
  const std::size_t held = round.front().distance;
  for (const auto& [distance, out, in] : round) {
    const std::size_t count = std::min(held, shortcuts_.behind_.size() - distance);
    sending_.push_back({out, blocks(0, count)});
    receiving_.push_back({in, blocks(distance, count)});
  }
}

Progress BlockExchange::advance(Waits& waits) {
  const bool sent = send(), received = receive();
  bool done = sending_.empty() && receiving_.empty();
  if (done && round_ < shortcuts_.rounds_.size()) {
    begin_round();
    return Progress::Moved;
  }
  for (const auto& message : sending_) waits.push_back(message.link);
  for (const auto& message : receiving_) waits.push_back(message.link);
  // A later exchange that has sent ahead settles for both: peers read on only once they are in it.
  const bool settles = done && number_ == shortcuts_.exchanges_;
  for (const auto& round : shortcuts_.rounds_) {
    for (const auto& pair : round) {
      if (settles ? pair.out->settle(pair.out->committed()) : pair.out->flush()) continue;
      waits.push_back(pair.out);
      done = false;
    }
  }
  return done ? Progress::Done : sent || received ? Progress::Moved : Progress::Blocked;
}

bool BlockExchange::send_ahead() {
  send();
  return sending_.empty() && round_ == shortcuts_.rounds_.size();
}

bool BlockExchange::send() {
  bool moved = false;
  std::erase_if(sending_, [&](Message<Sender>& message) {
    const std::size_t bytes = std::min(message.rest.size(), shortcuts_.piece_bytes_);
    std::byte* const slot = message.link->reserve(bytes);
    if (!slot) return false;
    std::copy_n(message.rest.data(), bytes, slot);
    message.link->commit_brief(header_, bytes);
    message.rest = message.rest.subspan(bytes);
    moved = true;
    return message.rest.empty();
  });
  return moved;
}

bool BlockExchange::receive() {
  bool moved = false;
  std::erase_if(receiving_, [&](Message<Receiver>& message) {
    const Span home = message.rest.first(std::min(message.rest.size(), shortcuts_.piece_bytes_));
    const auto piece = message.link->peek(home);
    if (!piece) return false;
    if (piece->call != header_ || piece->bytes != home.size()) {
      throw shortcuts_.caller_.mismatch(header_, message.link->peer(), piece->call);
    }
    if (piece->data != home.data()) std::copy_n(piece->data, home.size(), home.data());
    message.link->release();
    message.rest = message.rest.subspan(home.size());
    moved = true;
    return message.rest.empty();
  });
  return moved;
}

}  // namespace ring
