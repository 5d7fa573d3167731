#include "transport/shm/shm.h"

#include <atomic>

#include "kernels/kernels.h"

namespace ring {
namespace {

// Zeroed memory is a valid empty queue. The atomics keep their default, sequentially consistent
// order: "publish, then look for a sleeper" against "say asleep, then look for a piece" needs it.
using Counter = std::atomic<std::uint64_t>;
static_assert(Counter::is_always_lock_free);

// 128 bytes apart, because processors fetch cache lines in pairs.
struct Control {
  alignas(128) Counter released;
  alignas(128) Counter sender_asleep;
  alignas(128) Counter receiver_asleep;
};

struct alignas(64) Slot {
  Counter number;  // of the piece in it, counted from 1
  Call call;
  std::uint64_t bytes;

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

std::size_t slot_stride(const Geometry& geometry) {
  return (sizeof(Slot) + geometry.piece_bytes + 127) / 128 * 128;
}

template <class End>
class ShmEnd : public End {
 public:
  ShmEnd(Member peer, std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Mapping> memory,
         const Geometry& geometry)
      : End(std::move(peer)),
        geometry_(geometry),
        endpoint_(std::move(endpoint)),
        memory_(std::move(memory)) {}

  void arm(std::vector<pollfd>& descriptors) override {
    if (!bell_) return;
    asleep(kSends).store(1);
    if (!bell_.ended()) descriptors.push_back({bell_.fd(), POLLIN, 0});
  }

  void disarm() override {
    if (!bell_) return;
    asleep(kSends).store(0);
    char rings[64];
    bell_.read(rings, sizeof rings);
  }

 protected:
  bool connected() {
    if (bell_) return true;
    for (Arrival& arrival : endpoint_->take()) {
      if (!memory_) memory_ = std::make_shared<Mapping>(arrival.memory, shm_link_bytes(geometry_));
      bell_ = std::move(arrival.socket);
    }
    return static_cast<bool>(bell_);
  }

  Control& control() const { return *reinterpret_cast<Control*>(memory_->data()); }

  Slot& slot(std::uint64_t index) const {
    const std::size_t offset = sizeof(Control) + index % geometry_.slots * slot_stride(geometry_);
    return *reinterpret_cast<Slot*>(memory_->data() + offset);
  }

  void wake_peer() {
    Counter& flag = asleep(!kSends);
    if (flag.load() != 0 && flag.exchange(0) != 0) bell_.write("", 1);
  }

  const Geometry geometry_;

 private:
  static constexpr bool kSends = std::is_same_v<End, Sender>;

  Counter& asleep(bool sender) {
    return sender ? control().sender_asleep : control().receiver_asleep;
  }

  std::shared_ptr<Endpoint> endpoint_;
  Socket bell_;
  std::shared_ptr<Mapping> memory_;
};

class ShmSender final : public ShmEnd<Sender> {
 public:
  using ShmEnd::ShmEnd;

  std::byte* reserve(std::size_t) override {
    if (!connected()) return nullptr;
    if (full()) released_ = control().released.load();
    return full() ? nullptr : slot(committed_).data();
  }

  void commit(const Call& call, std::size_t bytes) override {
    Slot& next = slot(committed_);
    next.call = call;
    next.bytes = bytes;
    next.number.store(++committed_);
    wake_peer();
  }

  // The slot's lines are in the peer's cache. They come over while this rank does other things.
  void expect(std::size_t bytes) override {
    if (full()) released_ = control().released.load();
    if (!full()) best_kernels().claim(slot(committed_).data(), bytes);
  }

 private:
  bool full() const { return committed_ - released_ >= geometry_.slots; }

  std::uint64_t released_ = 0;  // as last seen: reading the real one costs a cache miss
};

class ShmReceiver final : public ShmEnd<Receiver> {
 public:
  using ShmEnd::ShmEnd;

  std::optional<Piece> peek(std::span<std::byte>) override {
    if (!connected()) return std::nullopt;
    Slot& next = slot(released_);
    if (next.number.load() != released_ + 1) return std::nullopt;
    return Piece{next.call, next.data(), std::min<std::size_t>(next.bytes, geometry_.piece_bytes)};
  }

  void release() override {
    control().released.store(++released_);
    wake_peer();
  }

 private:
  std::uint64_t released_ = 0;
};

}  // namespace

std::size_t shm_link_bytes(const Geometry& geometry) {
  return sizeof(Control) + geometry.slots * slot_stride(geometry);
}

std::unique_ptr<Sender> make_shm_sender(Member peer, std::shared_ptr<Endpoint> endpoint,
                                        std::shared_ptr<Mapping> memory, const Geometry& geometry) {
  return std::make_unique<ShmSender>(std::move(peer), std::move(endpoint), std::move(memory),
                                     geometry);
}

std::unique_ptr<Receiver> make_shm_receiver(Member peer, std::shared_ptr<Endpoint> endpoint,
                                            const Geometry& geometry,
                                            std::shared_ptr<Mapping> memory) {
  return std::make_unique<ShmReceiver>(std::move(peer), std::move(endpoint), std::move(memory),
                                       geometry);
}

}  // namespace ring
