#include <algorithm>
#include <cstring>
#include <deque>

#include "transport/tcp/cable_choice.h"
#include "transport/tcp/cable_speeds.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/link_texts.h"
#include "transport/tcp/outage_clock.h"
#include "transport/tcp/tcp.h"

namespace ring {
namespace {

// Damaged connections in a row, with no piece getting through, that make a fault.
constexpr int kMostDamaged = 8;
// With several cables, an idle one is probed this often. Otherwise each link of a ring would find
// a cut only after the link before it had.
constexpr Seconds kIdleProbe(0.5);

constexpr char kSilent[] = "it fell silent";

struct Frame {
  FrameHeader header;
  const std::byte* payload = nullptr;

  std::size_t size() const { return sizeof header + header.length; }
};

// One cable's present connection, or the frames that wait for the next.
struct Connection {
  Socket socket;
  std::deque<Frame> queue;  // not yet written in full
  std::size_t partial = 0;  // bytes written of the first

  // Positions in the stream.
  std::uint64_t queued = 0;
  std::uint64_t written = 0;
  std::uint64_t arrived = 0;  // at the peer's host
  std::uint64_t read = 0;     // by the peer
  std::uint64_t loading = 0;  // where the pieces that are on their way begin,
  std::uint64_t loaded = 0;   // where the last frame of a piece ends,
  std::uint64_t asked = 0;    // and the last that wants an acknowledgement
  std::uint64_t probed = 0;   // where the last probe ends,
  std::uint64_t awaited = 0;  // and the last that has a piece behind it

  std::uint64_t gained = 0;  // bytes of pieces that have arrived since a whole one did
  Clock::time_point busy_since{};
  Seconds silence{};     // since it began to owe an answer, or last moved
  Seconds unmoved{};     // since it last moved
  bool doubted = false;  // another is being dialled

  // By the sender's time.
  Seconds latest_ask{};
  Seconds answered_ask{};  // the latest that has been answered
  Seconds carried_at{};    // when bytes of a piece last arrived

  std::array<Ack, 16> acks{};
  std::size_t ack_bytes = 0;

  bool owes_ack() const { return read < asked; }

  // No call waits for a lost connection just to repeat a frame: the peer may have taken the first
  // copy, and left. A borrowed frame holds its call until it is acknowledged in any case.
  bool holds_up(const Frame& frame) const { return socket || frame.header.attempt == 0; }
  bool flushed() const { return queue.empty() || !holds_up(queue.back()); }
};

// Acknowledgements come on request, so a small call costs one packet a hop. A call awaits those it
// asked for: closing a socket with one unread would reset the connection, and lose whatever the
// kernel had yet to deliver.
class TcpSender final : public Sender {
 public:
  TcpSender(const Route& route, std::shared_ptr<Endpoint> endpoint, const Geometry& shape,
            TcpPolicy policy)
      : Sender(route.member),
        paths_(route.paths),
        endpoint_(std::move(endpoint)),
        policy_(std::move(policy)),
        full_piece_(footprint(shape.piece_bytes)),
        least_share_(std::clamp<std::size_t>(shape.piece_bytes / 8, 1, 8 * 1024)),
        capacity_(window_bytes(shape)),
        window_(capacity_),
        speeds_(paths_),
        choice_(paths_),
        cables_(paths_.size()),
        failures_(paths_.size()),
        outage_(capacity_) {}

  void arm(std::vector<pollfd>& descriptors) override {
    for (const Connection& cable : cables_) {
      const auto events = static_cast<short>(POLLIN | (cable.queue.empty() ? 0 : POLLOUT));
      if (cable.socket) descriptors.push_back({cable.socket.fd(), events, 0});
    }
  }

  void disarm() override { read_acks(); }

  bool on_wire() const override { return working().any(); }

  std::byte* reserve(std::size_t bytes) override {
    if (cables_.empty()) throw unreachable("set-up found no route between them");
    if (!find_room(bytes)) read_acks();
    full_ = !find_room(bytes);
    return full_ ? nullptr : window_.data() + tail_;
  }

  void commit(const Call& call, std::size_t bytes) override {
    enqueue(call, window_.data() + tail_, bytes, Kind::Copied);
  }

  void commit_brief(const Call& call, std::size_t bytes) override {
    enqueue(call, window_.data() + tail_, bytes, Kind::Brief);
  }

  bool borrows(std::size_t bytes) const override { return bytes >= full_piece_ / 4; }

  void commit_borrowed(const Call& call, const std::byte* data, std::size_t bytes) override {
    enqueue(call, data, bytes, Kind::Borrowed);
  }

  bool flush() override {
    if (endpoint_->has_news()) pick_up();
    for (std::size_t cable = 0; cable < cables_.size(); ++cable) write(cable);
    return std::ranges::all_of(cables_, &Connection::flushed);
  }

  bool settle(std::uint64_t pieces) override {
    flush();
    if (!requests_.empty() || std::ranges::any_of(cables_, &Connection::owes_ack)) read_acks();
    const auto answered = [](const Connection& cable) { return cable.read >= cable.awaited; };
    return oldest_queued() > pieces && (requests_.empty() || requests_.front() > pieces) &&
           std::ranges::all_of(cables_, answered);
  }

  bool delivered() const override {
    return verified_ == committed_ || endpoint_->status().state != Endpoint::State::Trying;
  }

  void expect_no_answer() override {
    verified_ = committed_;
    parts_.clear();
    requests_.clear();
    for (Connection& cable : cables_) cable = {};
  }

  void expect_answer_behind(std::size_t bytes) override { outage_.excuse(bytes); }

  void tend(Seconds elapsed) override {
    read_acks();
    time_ += elapsed;
    speeds_.age(elapsed);
    const bool quiet = std::exchange(tended_at_, committed_) == committed_;
    for (std::size_t index = 0; index < cables_.size(); ++index) {
      Connection& cable = cables_[index];
      if (!cable.socket) continue;
      cable.silence += elapsed;
      cable.unmoved += elapsed;
      if (cable.owes_ack()) {
        ask_kernel(index);
        if (cable.silence > policy_.stall + 2 * round_trip(cable)) doubt(index);
      } else if ((quiet && (full_ || cable.read < cable.queued || verified_ < committed_)) ||
                 (cables_.size() > 1 && cable.silence > kIdleProbe)) {
        probe(index);
      }
    }
    flush();

    const bool stuck =
        verified_ < committed_ && endpoint_->status().state != Endpoint::State::Ended;
    // A steady trickle of small pieces asks for no answer, so the lack of one means nothing.
    const bool unasked = on_wire() && std::ranges::none_of(cables_, &Connection::owes_ack);
    if (!stuck) outage_.restart();
    if (stuck && !unasked) outage_.advance(elapsed);
    // However short peer_timeout is, the other cables get their turn.
    const Seconds to_fail_over = cables_.size() > 1 ? kIdleProbe + policy_.stall : Seconds();
    const Seconds patience = std::max(policy_.peer_timeout, to_fail_over) + kToRedial;
    // Two round trips make a connection, and a third brings its first answer.
    if (outage_.stuck_for() > patience + 3 * endpoint_->round_trip()) {
      const bool reconnected = incident_ && on_wire();
      throw unreachable(
          outage_text(paths_, policy_.peer_timeout, endpoint_->status().reason, reconnected));
    }
    if (damaged_ >= kMostDamaged)
      throw corruption_on(policy_.self, peer(), paths_[last_failure_->cable], kMostDamaged);
  }

 private:
  enum class Kind { Copied, Borrowed, Brief };

  // A part of a piece that the receiver may lack.
  struct Part {
    Frame frame;
    std::size_t cable;
  };

  // A connection was lost, and the user has yet to hear of it.
  struct Incident {
    std::size_t cable;
    std::string reason;
    std::array<std::uint64_t, kMostCables> queued_before{};
    std::uint64_t resent = 0;  // the last piece that was sent again,
    std::size_t by = 0;        // and on which cable
  };

  // Moves tail_ to a free stretch of the circular window, if there is one.
  bool find_room(std::size_t bytes) {
    const std::size_t needed = footprint(bytes);
    if (offsets_.empty()) {
      tail_ = 0;
      return true;
    }
    const std::size_t head = offsets_.front();
    if (tail_ <= head) return tail_ + needed <= head;
    if (tail_ + needed <= capacity_) return true;
    if (needed > head) return false;
    tail_ = 0;
    return true;
  }

  CableSpeeds::Cables working() const {
    CableSpeeds::Cables up;
    for (std::size_t cable = 0; cable < cables_.size(); ++cable)
      up[cable] = !!cables_[cable].socket;
    return up;
  }

  // Brief pieces keep to one connection, as TCP starts slowly on one that has been idle. They ask
  // for no acknowledgement. A probe behind one may, which only the next piece has to await.
  void enqueue(const Call& call, const std::byte* payload, std::size_t bytes, Kind kind) {
    const bool brief = kind == Kind::Brief;
    if (endpoint_->has_news()) pick_up();
    auto up = choice_.preferred(working(), time_);
    if (brief) up = CableSpeeds::Cables().set(speeds_.favourite(up));
    const auto shares = speeds_.divide(bytes, up, least_share_);
    const std::size_t fastest = speeds_.fastest(up);

    FrameHeader header{call, ++committed_, static_cast<std::uint32_t>(bytes)};
    wire_bytes_ += sizeof(header) + bytes;
    unrequested_ += footprint(bytes);
    const bool due = unrequested_ >= full_piece_;
    if (kind == Kind::Borrowed || (due && !brief) || shares[fastest] < bytes) {
      header.wants_ack = 1;
      requests_.push_back(header.number);
      unrequested_ = 0;
    }
    offsets_.push_back(tail_);
    tail_ += footprint(bytes);

    for (std::size_t cable = 0; cable < cables_.size(); ++cable) {
      if (shares[cable] == 0 && (bytes > 0 || cable != fastest)) continue;
      header.length = static_cast<std::uint32_t>(shares[cable]);
      header.payload_checksum = payload_checksum(header, payload + header.offset);
      parts_.push_back({{sealed(header), payload + header.offset}, cable});
      push(cable, parts_.back().frame);
      cables_[cable].awaited = cables_[cable].probed;
      write(cable);
      header.offset += header.length;
      ++header.part;
    }
    if (!brief || !due) return;
    unrequested_ = 0;
    if (cables_[fastest].socket) probe(fastest);
    write(fastest);
  }

  void push(std::size_t index, const Frame& frame) {
    Connection& cable = cables_[index];
    cable.queue.push_back(frame);
    if (frame.header.number != 0) {
      if (cable.arrived >= cable.loaded) cable.loading = cable.queued;
      cable.loaded = cable.queued + frame.size();
    }
    cable.queued += frame.size();
    if (frame.header.wants_ack == 0) return;
    if (!cable.owes_ack()) {
      cable.silence = {};
      if (cables_.size() > 1) cable.busy_since = Clock::now();
    }
    cable.asked = cable.queued;
    cable.latest_ask = time_;
  }

  void probe(std::size_t cable) {
    push(cable, {sealed(FrameHeader{.wants_ack = 1})});
    cables_[cable].probed = cables_[cable].queued;
  }

  Seconds round_trip(const Connection& cable) const {
    return std::max(cable.socket.round_trip(), endpoint_->round_trip());
  }

  void ask_kernel(std::size_t index) {
    const Connection& cable = cables_[index];
    const auto flight = cable.socket ? cable.socket.flight() : std::nullopt;
    if (!flight) return;
    note_arrival(index,
                 cable.written - std::min<std::uint64_t>(cable.written, flight->unacknowledged));
  }

  void note_arrival(std::size_t index, std::uint64_t position) {
    Connection& cable = cables_[index];
    if (position <= cable.arrived) return;
    note_life(index);
    // Probes do not count, as they also cross a path whose MTU is too small.
    const std::uint64_t from = std::max(std::exchange(cable.arrived, position), cable.loading);
    const std::uint64_t to = std::min(position, cable.loaded);
    if (from >= to) return;
    cable.carried_at = time_;
    cable.gained += to - from;
    const bool holds_a_part = std::ranges::find(parts_, index, &Part::cable) != parts_.end();
    if (holds_a_part) outage_.note_gain(index, cable.gained);
  }

  void note_life(std::size_t index) {
    Connection& cable = cables_[index];
    cable.silence = cable.unmoved = {};
    if (std::exchange(cable.doubted, false))
      endpoint_->stop_dialling(static_cast<std::uint32_t>(index));
  }

  // Streams of one cable wait in one queue. So another that moves may only have been ahead in it,
  // and it counts once it has been both asked and answered during this one's silence.
  bool has_better_cable(std::size_t index) const {
    for (std::size_t other = 0; other < cables_.size(); ++other) {
      const Connection& rival = cables_[other];
      const Seconds age =
          same_cable(paths_[other], paths_[index]) ? time_ - rival.answered_ask : rival.unmoved;
      if (rival.socket && age < cables_[index].silence / 2) return true;
    }
    return false;
  }

  void doubt(std::size_t index) {
    if (has_better_cable(index) || endpoint_->status().state >= Endpoint::State::Ended) {
      drop(index, kSilent);
    } else if (!std::exchange(cables_[index].doubted, true)) {
      endpoint_->redial(static_cast<std::uint32_t>(index));
    }
  }

  void write(std::size_t index) {
    Connection& cable = cables_[index];
    for (; cable.socket && !cable.queue.empty(); cable.queue.pop_front(), cable.partial = 0) {
      Frame& frame = cable.queue.front();
      const std::size_t of_header = std::min(cable.partial, sizeof frame.header);
      const std::size_t of_payload = cable.partial - of_header;
      const std::array<iovec, 2> parts{
          {{reinterpret_cast<std::byte*>(&frame.header) + of_header,
            sizeof frame.header - of_header},
           {const_cast<std::byte*>(frame.payload) + of_payload, frame.header.length - of_payload}}};
      const std::size_t bytes = cable.socket.write(parts);
      cable.partial += bytes;
      cable.written += bytes;
      if (cable.partial == frame.size()) continue;
      if (cable.socket.ended()) read_acks(index);  // and drops it
      return;
    }
  }

  // A queue may hold a second copy of a piece that has arrived, and still needs its memory.
  std::uint64_t oldest_queued() const {
    std::uint64_t oldest = UINT64_MAX;
    for (const Connection& cable : cables_) {
      for (const Frame& frame : cable.queue) {
        if (frame.header.number == 0 || !cable.holds_up(frame)) continue;
        oldest = std::min(oldest, frame.header.number);
      }
    }
    return oldest;
  }

  void read_acks() {
    for (std::size_t cable = 0; cable < cables_.size(); ++cable) read_acks(cable);
    const std::uint64_t free = std::min(taken_, oldest_queued() - 1);
    while (committed_ - offsets_.size() < free) offsets_.pop_front();
  }

  void read_acks(std::size_t index) {
    Connection& cable = cables_[index];
    if (!cable.socket) return;
    auto* const buffer = reinterpret_cast<std::byte*>(cable.acks.data());
    for (bool more = true; more;) {
      cable.ack_bytes +=
          cable.socket.read(buffer + cable.ack_bytes, sizeof cable.acks - cable.ack_bytes);
      more = cable.ack_bytes == sizeof cable.acks;
      const std::size_t whole = cable.ack_bytes / sizeof(Ack);
      for (const Ack& ack : std::span(cable.acks).first(whole)) {
        if (accept(index, ack)) continue;
        ++damaged_;
        return drop(index, "bytes were altered on it");
      }
      cable.ack_bytes %= sizeof(Ack);
      std::memmove(buffer, buffer + whole * sizeof(Ack), cable.ack_bytes);
    }
    if (cable.socket.ended()) drop(index, cable.socket.why_ended());
  }

  // False if the connection has altered bytes, either way.
  bool accept(std::size_t index, const Ack& ack) {
    Connection& cable = cables_[index];
    if (!intact(ack) || ack.verified > committed_ || ack.taken > ack.verified ||
        ack.read > cable.queued || ack.read < cable.read) {
      return false;
    }
    if (ack.verified > verified_) {
      verified_ = ack.verified;
      while (!parts_.empty() && parts_.front().frame.header.number <= verified_) parts_.pop_front();
      while (!requests_.empty() && requests_.front() <= verified_) requests_.pop_front();
      for (Connection& each : cables_) each.gained = 0;
      outage_.note_whole_piece();
      damaged_ = 0;
    }
    taken_ = std::max(taken_, ack.taken);
    if (ack.damaged != 0) return false;

    if (cables_.size() > 1 && cable.owes_ack()) {
      const auto now = Clock::now();
      // A probe's answer says how soon the peer looked, and nothing of the cable.
      if (const auto bytes = ack.read - cable.read; bytes >= least_share_) {
        speeds_.observe(index, bytes, chargeable(now - cable.busy_since));
      }
      cable.busy_since = now;
    }
    if (ack.read > cable.read) note_life(index);
    note_arrival(index, ack.read);
    if (ack.read >= full_piece_) failures_[index] = 0;
    cable.read = ack.read;
    if (!cable.owes_ack()) cable.answered_ask = cable.latest_ask;
    if (incident_ && cable.read > incident_->queued_before[index] && verified_ >= incident_->resent)
      report_recovery(incident_->resent > 0 ? incident_->by : index);
    return true;
  }

  // On a crowded cable, one stream can lose every packet to the others for seconds.
  bool crowded_out(std::size_t index) const {
    for (std::size_t other = 0; other < cables_.size(); ++other) {
      const Connection& rival = cables_[other];
      const bool moves = rival.socket && rival.unmoved < cables_[index].silence / 2;
      const bool carried = time_ - rival.carried_at < cables_[index].silence;
      if (moves && carried && same_cable(paths_[other], paths_[index])) return true;
    }
    return false;
  }

  void drop(std::size_t index, std::string reason) {
    const bool notable = reason != kSilent || !crowded_out(index);
    const bool suspect = notable && reason == kSilent;  // the whole cable is
    if (suspect) choice_.rest(index, failures_[index], time_);
    const bool dialling = std::exchange(cables_[index], {}).doubted;
    // At once the first time, and up to a second later for a cable that keeps failing.
    const Seconds delay = std::min(failures_[index]++, 20) * kTick / 2;
    if (!dialling) endpoint_->redial(static_cast<std::uint32_t>(index), delay);
    last_failure_ = {index, dialling ? kSilent : std::move(reason)};
    if (!incident_ && notable) incident_ = last_failure_;
    for (std::size_t cable = 0; incident_ && cable < cables_.size(); ++cable) {
      incident_->queued_before[cable] = cables_[cable].queued;
    }
    const auto others = choice_.substitutes(index, suspect, working(), time_);
    send_again(index, others.any() ? speeds_.fastest(others) : index);
    // Acknowledgements may have been lost with it.
    for (std::size_t cable = 0; cable < cables_.size(); ++cable) {
      if (cables_[cable].socket) probe(cable);
    }
  }

  void send_again(std::size_t from, std::size_t to) {
    for (Part& part : parts_) {
      if (part.cable != from) continue;
      part.cable = to;
      ++part.frame.header.attempt;
      part.frame.header = sealed(part.frame.header);
      push(to, part.frame);
      if (!incident_) continue;
      incident_->resent = std::max(incident_->resent, part.frame.header.number);
      incident_->by = to;
    }
  }

  // A queue that drains lets the old connection's answer and the new one through together. That
  // answer may be the peer's last, so it is read first, and the new connection is closed unused.
  void pick_up() {
    for (Arrival& arrival : endpoint_->take()) {
      const Connection& old = cables_.at(arrival.cable);
      read_acks(arrival.cable);
      if (old.doubted) ask_kernel(arrival.cable);
      if (old.socket && !old.doubted) continue;
      if (old.socket) drop(arrival.cable, kSilent);
      cables_[arrival.cable].socket = std::move(arrival.socket);
      for (std::size_t other = 0; other < cables_.size(); ++other) {
        if (cables_[other].socket) continue;
        cables_[other] = {};
        send_again(other, arrival.cable);
      }
      if (last_failure_) probe(arrival.cable);
    }
  }

  // Only now is it plain that the link failed, and not the peer.
  void report_recovery(std::size_t cable) {
    const Incident incident = *std::exchange(incident_, std::nullopt);
    policy_.warn(peer(), recovery_text(policy_.self, peer(), paths_[incident.cable],
                                       incident.reason, paths_[cable]));
  }

  Fault unreachable(const std::string& reason) const { return lost(policy_.self, peer(), reason); }

  const std::vector<Path> paths_;
  const std::shared_ptr<Endpoint> endpoint_;
  const TcpPolicy policy_;
  const std::size_t full_piece_;
  const std::size_t least_share_;
  const std::size_t capacity_;

  LineAligned window_;
  std::size_t tail_ = 0;
  bool full_ = false;
  std::deque<std::size_t> offsets_;  // of the latest pieces; a borrowed one holds its place too
  std::deque<Part> parts_;
  std::deque<std::uint64_t> requests_;  // pieces whose acknowledgement is due
  std::size_t unrequested_ = 0;
  std::uint64_t verified_ = 0;
  std::uint64_t taken_ = 0;

  CableSpeeds speeds_;
  CableChoice choice_;
  std::vector<Connection> cables_;
  std::vector<int> failures_;  // by cable, since it last carried a whole piece
  std::optional<Incident> incident_;
  std::optional<Incident> last_failure_;
  int damaged_ = 0;
  std::uint64_t tended_at_ = 0;  // pieces
  OutageClock outage_;
  Seconds time_{};  // for which it has been tended
};

}  // namespace

std::unique_ptr<Sender> make_tcp_sender(const Route& route, std::shared_ptr<Endpoint> endpoint,
                                        const Geometry& geometry, TcpPolicy policy) {
  return std::make_unique<TcpSender>(route, std::move(endpoint), geometry, std::move(policy));
}

}  // namespace ring
