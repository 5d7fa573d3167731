#include "collectives/mailbox.h"

#include <algorithm>

namespace ring {
namespace {

constexpr std::uint32_t kMailChannel = 0xffffffff;  // lanes count up from 0

Call as_kind(Call call, std::uint8_t kind) {
  call.reserved = kind;
  return call;
}

}  // namespace

class Mailbox::Outgoing final : public Task {
 public:
  Outgoing(Mailbox& mailbox, int peer, const Call& call, SpanList data)
      : mailbox_(mailbox), peer_(peer), wire_(call), data_(std::move(data)) {}

  Progress advance(Waits& waits) override {
    Channel& channel = mailbox_.channel(peer_);
    if (!std::exchange(offered_, true)) {
      wire_.sequence = channel.next_id++;
      channel.notices.push_back(as_kind(wire_, kOffer));
    }
    bool moved = mailbox_.pump(peer_);
    accepted_ = accepted_ || channel.accepted.erase(wire_.sequence) != 0;
    if (accepted_ && !last_piece_) moved = send_piece(*channel.out) || moved;
    if (last_piece_ && channel.out->settle(*last_piece_)) return Progress::Done;
    if (moved) return Progress::Moved;
    await(channel, accepted_, waits);
    return Progress::Blocked;
  }

 private:
  // An empty message is one empty piece.
  bool send_piece(Sender& out) {
    const std::size_t bytes = std::min(mailbox_.piece_bytes_, data_.bytes() - sent_);
    std::byte* const slot = out.reserve(bytes);
    if (!slot) return false;
    data_.read(sent_, bytes, slot);
    out.commit(as_kind(wire_, kData), bytes);
    sent_ += bytes;
    if (sent_ == data_.bytes()) last_piece_ = out.committed();
    return true;
  }

  Mailbox& mailbox_;
  const int peer_;
  Call wire_;  // its sequence numbers the messages to this peer
  const SpanList data_;
  bool offered_ = false;
  bool accepted_ = false;
  std::size_t sent_ = 0;
  std::optional<std::uint64_t> last_piece_;
};

class Mailbox::Incoming final : public Task {
 public:
  Incoming(Mailbox& mailbox, int& peer, const Call& call, SpanList data)
      : mailbox_(mailbox), peer_(peer), call_(call), data_(std::move(data)) {}

  Progress advance(Waits& waits) override {
    if (!std::exchange(posted_, true)) mailbox_.unmatched_.push_back(this);
    bool moved = false;
    each_source([&](int source) { moved = mailbox_.pump(source) || moved; });
    if (complete_) return Progress::Done;
    if (moved) return Progress::Moved;
    each_source([&](int source) { await(mailbox_.channel(source), false, waits); });
    return Progress::Blocked;
  }

  bool wants(int source, const Call& offer) const {
    const bool same_kind =
        (offer.operation == Operation::AllToAll) == (call_.operation == Operation::AllToAll);
    return (peer_ == kNoRank || peer_ == source) && same_kind && offer.root == call_.root;
  }

  void accept(int source, const Member& sender, Call offer) {
    offer.sequence = call_.sequence;
    if (offer.dtype != call_.dtype || offer.count != call_.count ||
        offer.purpose != call_.purpose) {
      throw mailbox_.caller_.mismatch(call_, sender, offer);
    }
    peer_ = source;
  }

  // True when the message is complete.
  bool take(const Piece& piece) {
    const std::size_t bytes = std::min(piece.bytes, data_.bytes() - received_);
    data_.write(received_, bytes, piece.data);
    received_ += bytes;
    return complete_ = received_ == data_.bytes();
  }

 private:
  template <class Visit>
  void each_source(Visit visit) {
    if (peer_ != kNoRank) return visit(peer_);
    for (int source = 0; source < mailbox_.ranks_; ++source) {
      if (source != mailbox_.rank_) visit(source);
    }
  }

  Mailbox& mailbox_;
  int& peer_;
  const Call call_;
  const SpanList data_;
  bool posted_ = false;
  bool complete_ = false;
  std::size_t received_ = 0;
};

Mailbox::Mailbox(const Caller& caller, GroupLinks& links, int rank, int ranks,
                 std::size_t piece_bytes)
    : caller_(caller), links_(links), rank_(rank), ranks_(ranks), piece_bytes_(piece_bytes) {}

std::unique_ptr<Task> Mailbox::send(int peer, const Call& call, SpanList data) {
  return std::make_unique<Outgoing>(*this, peer, call, std::move(data));
}

std::unique_ptr<Task> Mailbox::receive(int& peer, const Call& call, SpanList data) {
  return std::make_unique<Incoming>(*this, peer, call, std::move(data));
}

Mailbox::Channel& Mailbox::channel(int peer) {
  Channel& found = channels_[peer];
  if (!found.out) {
    found.out = links_.dial(peer, kMailChannel);
    found.in = links_.expect(peer, kMailChannel);
  }
  return found;
}

// Takes in one piece from the peer and sends it what notices fit. True if anything moved.
bool Mailbox::pump(int peer) {
  Channel& with = channel(peer);
  const auto piece = with.in->peek();
  if (piece) {
    const std::uint64_t id = piece->call.sequence;
    if (piece->call.reserved == kOffer) with.offers.push_back(piece->call);
    if (piece->call.reserved == kAccept) with.accepted.insert(id);
    if (piece->call.reserved == kData && with.arriving.at(id)->take(*piece))
      with.arriving.erase(id);
    with.in->release();
  }
  match(peer);

  const std::size_t waiting = with.notices.size();
  for (; !with.notices.empty() && with.out->reserve(0); with.notices.pop_front()) {
    with.out->commit(with.notices.front(), 0);
  }
  with.out->flush();
  return piece || with.notices.size() < waiting;
}

void Mailbox::match(int peer) {
  Channel& with = channel(peer);
  with.offers.remove_if([&](const Call& offer) {
    const auto receive = std::ranges::find_if(
        unmatched_, [&](const Incoming* incoming) { return incoming->wants(peer, offer); });
    if (receive == unmatched_.end()) return false;
    (*receive)->accept(peer, with.out->peer(), offer);
    with.arriving[offer.sequence] = *receive;
    with.notices.push_back(as_kind(offer, kAccept));
    unmatched_.erase(receive);
    return true;
  });
}

void Mailbox::await(Channel& channel, bool sending, Waits& waits) {
  if (sending || !channel.notices.empty() || !channel.out->flush()) {
    waits.push_back(channel.out.get());
  }
  waits.push_back(channel.in.get());
}

}  // namespace ring
