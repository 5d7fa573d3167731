// A TCP link whose cables the test carries, on one thread and by a clock of its own.
#include <cstring>
#include <random>

#include "ranks.h"
#include "transport/tcp/cable_speeds.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/tcp.h"

namespace ring::test::resuming {
namespace {

using Bytes = std::vector<std::byte>;

constexpr Geometry kShape{.piece_bytes = 256, .slots = 2, .small_bytes = 0};

Bytes content(std::uint64_t number, std::size_t bytes) {
  Bytes data(bytes);
  for (std::size_t at = 0; at < bytes; ++at)
    data[at] = static_cast<std::byte>(number * 41 + at * 3);
  return data;
}

// One direction of a cable.
struct Flow {
  Bytes held;
  std::size_t passed = 0;
  std::size_t flip_at = SIZE_MAX;  // in this connection's stream

  std::size_t carry(Socket& from, Socket& to, std::size_t limit) {
    std::byte buffer[4096];
    held.insert(held.end(), buffer, buffer + from.read(buffer, sizeof buffer));
    const std::size_t bytes = std::min(limit, held.size());
    if (flip_at - passed < bytes) {
      held[flip_at - passed] ^= std::byte{1} << flip_at % 8;
      flip_at = SIZE_MAX;
    }
    const std::size_t written = bytes > 0 ? to.write(held.data(), bytes) : 0;
    held.erase(held.begin(), held.begin() + static_cast<long>(written));
    passed += written;
    return written;
  }

  // The bytes before the first frame of a piece.
  std::size_t probes() const {
    std::size_t end = 0;
    for (FrameHeader header; end + sizeof header <= held.size(); end += sizeof header) {
      std::memcpy(&header, &held[end], sizeof header);
      if (header.number != 0) break;
    }
    return end;
  }
};

struct Cable {
  Socket to_sender, to_receiver;
  Flow frames, acks;
  bool wanted = true;
  bool cut = false;
  bool narrow = false;  // like a path with too small an MTU, it connects and carries only probes
  std::size_t always_flip_at = SIZE_MAX;
  std::size_t carried = 0;

  void reset() { to_sender = Socket(), to_receiver = Socket(); }
};

class Rig {
 public:
  // `count` connections in all, of which each cable has `streams`.
  explicit Rig(std::size_t count = 1, std::size_t streams = 1) : cables(count) {
    const TcpPolicy policy{.self = {3, "from"},
                           .warn = [this](auto&, const auto& text) { warnings.push_back(text); }};
    std::vector paths(count, Path{"there"});
    for (std::size_t index = 0; index < count; ++index) {
      if (const auto cable = index % (count / streams))
        paths[index].interface = field("cable", cable);
    }
    out = make_tcp_sender({{4, "to"}, Transport::Tcp, paths}, dialled_, kShape, policy);
    in = make_tcp_receiver({3, "from"}, answered_, kShape);
    carry();
  }

  void carry(std::size_t limit = SIZE_MAX) {
    for (const auto& [cable, delay] : dialled_->take_requests()) cables[cable].wanted = !!delay;
    for (std::uint32_t index = 0; index < cables.size(); ++index) {
      Cable& cable = cables[index];
      if (cable.cut) continue;
      if (std::exchange(cable.wanted, false)) connect(index);
      if (!cable.to_sender) continue;
      if (cable.narrow) cable.frames.carry(cable.to_sender, cable.to_receiver, 0);
      const std::size_t most = cable.narrow ? cable.frames.probes() : limit;
      const std::size_t forth = cable.frames.carry(cable.to_sender, cable.to_receiver, most);
      cable.carried += forth;
      moved_ += forth + cable.acks.carry(cable.to_receiver, cable.to_sender, limit);
    }
  }

  void tick() {
    in->tend(kTick);
    out->tend(kTick);
    time += kTick;
  }

  // Sends and receives once, if it can. A lent piece is spoilt as soon as the link is done with it.
  void step(std::uint64_t pieces) {
    if (lent_ && out->settle(lent_number_)) lent_.reset();
    const std::uint64_t number = out->committed();
    std::byte* const slot = number < pieces ? out->reserve(size_of(number)) : nullptr;
    if (slot && !lent_ && out->borrows(size_of(number)) && number % 2 == 0) {
      lent_ = content(number, size_of(number));
      out->commit_borrowed({.sequence = number}, lent_->data(), lent_->size());
      lent_number_ = out->committed();
    } else if (slot) {
      std::ranges::copy(content(number, size_of(number)), slot);
      out->commit({.sequence = number}, size_of(number));
    }
    out->flush();

    if (!home_) home_.emplace(received % 3 == 0 ? size_of(received) : 0);
    if (const auto piece = in->peek(*home_)) {
      CHECK(piece->call.sequence == received);
      CHECK(Bytes(piece->data, piece->data + piece->bytes) == content(received, size_of(received)));
      in->release();
      home_.reset();
      ++received;
    }
  }

  // Until that many pieces have crossed in all. Time passes while nothing moves, and for a dial.
  void run_to(std::uint64_t pieces, std::size_t limit = SIZE_MAX) {
    for (int idle = 0; received < pieces || !out->delivered();) {
      const auto before = std::pair(received, moved_);
      step(pieces);
      carry(limit);
      idle = before == std::pair(received, moved_) ? idle + 1 : 0;
      if (idle > 4 || std::exchange(dialled_again_, false)) tick();
      CHECK(time < Seconds(600));
    }
  }

  // A second connection on a cable whose first is still carried. The receiver gets it at once.
  Socket dial_beside(std::uint32_t index) {
    auto [sender, receiver] = connected(Transport::Shm);
    answered_->hand_over({index, std::move(receiver)});
    return std::move(sender);
  }

  void hand_to_sender(std::uint32_t index, Socket socket) {
    dialled_->hand_over({index, std::move(socket)});
  }

  static std::size_t size_of(std::uint64_t number) {
    constexpr std::size_t kSizes[] = {70, 256, 0, 256, 200, 1, 256};
    return kSizes[number % std::size(kSizes)];
  }

  std::vector<Cable> cables;
  std::vector<std::string> warnings;
  Seconds time{};
  std::uint64_t received = 0;
  std::unique_ptr<Sender> out;
  std::unique_ptr<Receiver> in;

 private:
  void connect(std::uint32_t index) {
    auto [sender, upstream] = connected(Transport::Shm);  // delivers at once, unlike loopback
    auto [downstream, receiver] = connected(Transport::Shm);
    dialled_->hand_over({index, std::move(sender)});
    answered_->hand_over({index, std::move(receiver)});
    Cable& cable = cables[index];
    cable.to_sender = std::move(upstream);
    cable.to_receiver = std::move(downstream);
    cable.frames = {.held = {}, .flip_at = cable.always_flip_at};
    cable.acks = {};
    dialled_again_ = true;
  }

  std::shared_ptr<Endpoint> dialled_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::shared_ptr<Endpoint> answered_ = std::make_shared<Endpoint>(nullptr, nullptr);
  std::optional<Bytes> lent_, home_;
  std::uint64_t lent_number_ = 0;
  std::size_t moved_ = 0;
  bool dialled_again_ = false;
};

bool says(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

TEST("frames may arrive a byte at a time") {
  for (const std::size_t cables : {1u, 2u}) {
    Rig rig(cables);
    rig.run_to(20, 1);
    CHECK(rig.warnings.empty());
  }
}

TEST("a bit that is flipped anywhere in a frame or an acknowledgement costs one warning") {
  constexpr std::size_t kTwoFrames = 2 * sizeof(FrameHeader) + 70 + 256;
  for (std::size_t at = 0; at < kTwoFrames + sizeof(Ack); ++at) {
    scenario(field("byte", at));
    Rig rig;
    (at < kTwoFrames ? rig.cables[0].frames : rig.cables[0].acks).flip_at = at % kTwoFrames;
    rig.run_to(10);
    CHECK(rig.warnings.size() == 1 && says(rig.warnings[0], "bytes were altered"));
  }
}

TEST("a link that keeps altering bytes is a fault of both its ends") {
  Rig rig;
  rig.cables[0].frames.flip_at = rig.cables[0].always_flip_at = 100;
  const Fault fault = thrown<Fault>([&] { rig.run_to(10); });
  CHECK(fault.kind == Fault::Kind::Corruption && fault.ranks == std::vector{3, 4});
  CHECK(says(fault.what(), "from rank 3 (from) to rank 4 (to)") && rig.received == 0);
}

TEST("a cable that keeps altering bytes is outlived by a good one") {
  Rig rig(2);
  rig.cables[1].frames.flip_at = rig.cables[1].always_flip_at = 100;
  rig.run_to(200);
}

TEST("a frame that is lost, or comes twice, does no harm") {
  for (const int copies : {0, 2}) {
    Rig rig;
    rig.step(1);
    Cable& cable = rig.cables[0];
    cable.frames.carry(cable.to_sender, cable.to_receiver, 0);
    const Bytes frame = std::exchange(cable.frames.held, {});
    for (int copy = 0; copy < copies; ++copy) cable.to_receiver.write(frame.data(), frame.size());
    rig.run_to(10);
  }
}

TEST("a link resumes after a reset at any byte") {
  for (std::size_t at = 0; at < 700; at += 3) {
    scenario(field("byte", at));
    Rig rig;
    for (; rig.cables[0].carried < at; rig.carry(1)) rig.step(10);
    rig.cables[0].reset();
    rig.run_to(10);
    CHECK(rig.warnings.size() == 1 && rig.time < Seconds(1));
  }
}

TEST("a link outlasts a cut that is shorter than peer_timeout, and no longer one") {
  Rig rig;
  rig.run_to(5);
  const auto start = rig.time;
  for (rig.cables[0].cut = true; rig.time - start < Seconds(29); rig.tick()) rig.step(20);
  CHECK(rig.received == 5 && rig.warnings.empty());
  rig.cables[0].cut = false;
  rig.run_to(20);
  CHECK(rig.warnings.size() == 1 && says(rig.warnings[0], "It is back"));

  rig.cables[0].cut = true;
  const Fault fault = thrown<Fault>([&] { rig.run_to(21); });
  CHECK(fault.kind == Fault::Kind::PeerLost && fault.ranks == std::vector{4});
}

TEST("a silent connection is kept until a new one overtakes it") {
  Rig rig;
  rig.run_to(5);
  const auto start = rig.time;
  for (rig.cables[0].cut = true; rig.time - start < Seconds(20); rig.tick()) rig.step(20);
  rig.carry();
  Cable& cable = rig.cables[0];
  CHECK(std::exchange(cable.wanted, false));  // the handshake is behind the same queue
  cable.cut = false;
  rig.run_to(20);
  CHECK(rig.warnings.empty());
}

// A queue has drained, and the handshake that waited in it ends just after the first answer.
Socket answer_and_connect(Rig& rig) {
  rig.run_to(3);
  const auto start = rig.time;
  for (rig.cables[0].cut = true; rig.time - start < Seconds(4); rig.tick()) rig.step(4);
  rig.carry();
  CHECK(std::exchange(rig.cables[0].wanted, false));
  rig.cables[0].cut = false;
  rig.carry();
  rig.in->tend(kTick);
  rig.carry();
  return rig.dial_beside(0);
}

TEST("a connection that has answered is kept, whenever the sender hears of the new one") {
  for (const int ticks : {0, 1, 30}) {
    scenario(field("ticks", ticks));
    Rig rig;
    Socket second = answer_and_connect(rig);
    for (int tick = 0; tick < ticks; ++tick, rig.carry()) rig.tick();
    rig.hand_to_sender(0, std::move(second));
    rig.out->flush();
    const std::size_t before = rig.cables[0].carried;
    rig.run_to(20);
    CHECK(rig.warnings.empty() && rig.cables[0].carried > before);
  }
}

TEST("a receiver's last answer counts, though it leaves before it hears of the new connection") {
  Rig rig;
  rig.hand_to_sender(0, answer_and_connect(rig));
  CHECK(rig.out->settle(rig.out->committed()) && rig.out->delivered());
}

TEST("a silent stream is kept when another of its cable was only ahead in the queue") {
  Rig rig(2, /*streams=*/2);
  rig.run_to(10);
  Cable &first = rig.cables[0], &second = rig.cables[1];
  first.cut = second.cut = true;
  for (int tick = 0; tick < 100; ++tick, rig.tick()) rig.step(20);
  rig.carry();
  CHECK(std::exchange(first.wanted, false) && std::exchange(second.wanted, false));
  first.cut = false;
  rig.carry();
  rig.in->tend(kTick);
  rig.carry();
  first.cut = true;  // what it sends from now on is behind the second's bytes
  for (int tick = 0; tick < 20; ++tick, rig.tick()) rig.step(20);
  first.cut = second.cut = false;
  rig.run_to(20);
  CHECK(rig.warnings.empty());
}

TEST("its cable's other streams take over from one that is cut and cannot be dialled again") {
  for (const std::size_t victim : {0u, 3u}) {
    Rig rig(4, /*streams=*/4);
    rig.run_to(10);
    const auto start = rig.time;
    rig.cables[victim].cut = true;
    rig.run_to(100);
    CHECK(rig.time - start < Seconds(4));
  }
}

TEST("an outage of all a cable's streams costs one warning") {
  Rig rig(4, /*streams=*/4);
  rig.run_to(10);
  for (Cable& cable : rig.cables) cable.cut = true;
  for (int tick = 0; tick < 100; ++tick, rig.tick()) rig.step(20);
  for (Cable& cable : rig.cables) cable.cut = false;
  rig.run_to(20);
  CHECK(rig.warnings.size() == 1 && says(rig.warnings[0], "It is back"));
}

TEST("a cable that carries only probes is a fault, however many streams have delivered") {
  for (std::size_t delivered = 0; delivered < 4; ++delivered) {
    scenario(field("delivered", delivered));
    Rig rig(4, /*streams=*/4);
    rig.run_to(8);
    const auto start = rig.time;
    for (std::size_t stream = 0; stream < 4 - delivered; ++stream) rig.cables[stream].narrow = true;
    rig.step(9);
    rig.carry();
    for (Cable& cable : rig.cables) cable.narrow = true;
    const Fault fault = thrown<Fault>([&] { rig.run_to(9); });
    CHECK(says(fault.what(), "it connects, so check the MTU"));
    CHECK(rig.time - start < Seconds(32) && rig.warnings.empty());
  }
}

TEST("cables that carry only probes are passed by, and used again once they are mended") {
  for (const std::size_t count : {2u, 3u}) {
    scenario(field("cables", count));
    Rig rig(count);
    rig.run_to(10);
    const auto start = rig.time;
    for (std::size_t cable = 0; cable + 1 < count; ++cable) rig.cables[cable].narrow = true;
    rig.run_to(200);
    CHECK(rig.time - start < Seconds(15) && !rig.warnings.empty());
    for (const std::string& text : rig.warnings) CHECK(!says(text, "It is back"));

    for (Cable& cable : rig.cables) cable.narrow = false;
    for (const auto mended = rig.time; rig.time - mended < Seconds(60); rig.carry()) rig.tick();
    const std::size_t before = rig.cables[0].carried;
    rig.run_to(300);
    CHECK(rig.cables[0].carried > before + 10 * kShape.piece_bytes);
  }
}

// Until the first of two cables, with two streams each, has just been put to rest.
void rest_first_cable(Rig& rig) {
  rig.run_to(10);
  rig.cables[0].narrow = rig.cables[2].narrow = true;
  const auto start = rig.time;
  while (rig.time - start < Seconds(8)) rig.run_to(rig.received + 1), rig.tick();
}

TEST("a resting cable gets nothing from a stream that is reset beside a good sibling") {
  Rig rig(4, /*streams=*/2);
  rest_first_cable(rig);
  const auto start = rig.time;
  const std::uint64_t pieces = rig.received + 7;
  for (int step = 0; step < 7; ++step) rig.step(pieces);
  rig.cables[1].reset();
  rig.run_to(pieces);
  CHECK(rig.time - start < Seconds(1));
}

TEST("a resting cable takes over from one that falls silent") {
  Rig rig(4, /*streams=*/2);
  rest_first_cable(rig);
  const auto start = rig.time;
  for (Cable& cable : rig.cables) cable.narrow = !cable.narrow;
  rig.run_to(rig.received + 2);
  CHECK(rig.time - start < Seconds(4));
}

TEST("a stream that is far behind its sibling is not stuck while its bytes arrive") {
  Rig rig(2, /*streams=*/2);
  rig.run_to(8);
  Cable& slow = rig.cables[1];
  slow.cut = true;
  rig.step(9);
  rig.carry();
  rig.tick();
  slow.frames.carry(slow.to_sender, slow.to_receiver, sizeof(FrameHeader));
  for (int tick = 0; rig.received < 9; ++tick, rig.tick(), rig.carry(), rig.step(9)) {
    slow.frames.carry(slow.to_sender, slow.to_receiver, tick % 10 == 0 ? 1 : 0);
    slow.acks.carry(slow.to_receiver, slow.to_sender, SIZE_MAX);
  }
  CHECK(rig.time > Seconds(60));
}

TEST("the peer's pieces excuse a late answer for as many bytes and seconds as a queue holds") {
  const Seconds for_a_window = window_bytes(kShape) / 20 * kTick;
  for (const auto& [bytes_a_tick, excused] : {std::pair(20u, for_a_window), {1u, Seconds(30)}}) {
    Rig rig;
    rig.run_to(5);
    const auto start = rig.time;
    rig.cables[0].cut = true;
    thrown<Fault>([&, bytes = bytes_a_tick] {
      for (; rig.time < Seconds(600); rig.tick()) {
        rig.step(20);
        rig.out->expect_answer_behind(bytes);
      }
    });
    CHECK(rig.time - start - excused > Seconds(30) && rig.time - start - excused < Seconds(32));
  }
}

TEST("only a first copy that takes long to arrive shows a backlog") {
  Rig rig;
  const auto backlog_after = [&](std::size_t bytes) {
    rig.carry(bytes);
    rig.in->tend(kTick);
    return rig.in->take_backlog();
  };
  rig.step(1);
  CHECK(backlog_after(SIZE_MAX) == 0);
  rig.step(2);
  CHECK(backlog_after(sizeof(FrameHeader) + 10) == 0);
  for (int tick = 0; tick < 10; ++tick) CHECK(backlog_after(0) == 0);
  CHECK(backlog_after(10) == 10 && backlog_after(0) == 0);
  rig.cables[0].reset();
  rig.tick();
  rig.carry(0);
  rig.tick();
  for (int tick = 0; tick < 20; ++tick) CHECK(backlog_after(10) == 0);
  CHECK(rig.cables[0].frames.passed == 200);
}

TEST("streams whose parts arrive in turn, each of them soon, show a backlog") {
  Rig rig(4, /*streams=*/4);
  rig.run_to(8);
  rig.step(9);
  for (Cable& cable : rig.cables) {
    cable.frames.carry(cable.to_sender, cable.to_receiver, sizeof(FrameHeader));
    for (Seconds spent{}; spent < Seconds(0.25); spent += kTick) {
      cable.frames.carry(cable.to_sender, cable.to_receiver, 1);
      rig.in->tend(kTick);
    }
    cable.frames.carry(cable.to_sender, cable.to_receiver, SIZE_MAX);
  }
  CHECK(rig.in->take_backlog() > 0);
}

TEST("a cable that was cut in mid-frame shows no backlog on the other") {
  Rig rig(2);
  rig.run_to(8);
  rig.step(9);
  rig.carry(sizeof(FrameHeader) + 10);
  rig.cables[1].cut = true;
  rig.run_to(50);
  CHECK(rig.time > Seconds(2) && rig.in->take_backlog() == 0);
}

TEST("a rank that is slow to receive is not taken for a dead cable") {
  Rig rig(2);
  for (; rig.time < Seconds(100); rig.carry(), rig.tick()) {
    const std::size_t bytes = Rig::size_of(rig.out->committed());
    if (std::byte* const slot = rig.out->reserve(bytes)) {
      std::ranges::copy(content(rig.out->committed(), bytes), slot);
      rig.out->commit({.sequence = rig.out->committed()}, bytes);
    }
  }
  rig.run_to(50);
  CHECK(rig.warnings.empty());
}

TEST("the other cable takes over from a cut one, which is used again when it returns") {
  for (const std::size_t victim : {0u, 1u}) {
    Rig rig(2);
    rig.run_to(10);
    const auto start = rig.time;
    rig.cables[victim].cut = true;
    rig.run_to(100);
    CHECK(rig.time - start < Seconds(4));
    CHECK(rig.warnings.size() == 1 && says(rig.warnings[0], "It goes on over"));

    const std::size_t before = rig.cables[victim].carried;
    rig.cables[victim].cut = false;
    rig.run_to(200);
    CHECK(rig.cables[victim].carried > before + 10 * kShape.piece_bytes);
  }
}

TEST("pieces arrive once and in order through random cuts, resets, delays and flips") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    scenario(field("seed", seed));
    std::mt19937 random(seed);
    Rig rig(1 + seed % 3);
    for (int turn = 0; turn < 1500; ++turn) {
      Cable& cable = rig.cables[random() % rig.cables.size()];
      const auto dice = random() % 300;
      if (dice == 0) cable.reset();
      if (dice == 1) cable.frames.flip_at = cable.frames.passed + random() % 500;
      if (dice == 2) cable.acks.flip_at = cable.acks.passed + random() % 64;
      if (dice < 8) cable.cut = dice > 4;
      if (dice > 270) rig.tick();
      if (dice % 4 != 0) rig.step(UINT64_MAX);
      rig.carry(random() % 400);
    }
    for (Cable& cable : rig.cables) cable.cut = false;
    rig.run_to(rig.out->committed() + 10);
  }
}

TEST("a header that claims more than a link holds is refused before anything is allocated") {
  for (const FrameHeader& header :
       {FrameHeader{.number = 1, .bytes = 257, .length = 1},
        FrameHeader{.number = 1, .bytes = 8, .offset = 8, .length = 1},
        FrameHeader{.number = 1, .bytes = 8, .offset = ~0u, .length = 2},
        FrameHeader{.number = 1, .part = 200}, FrameHeader{.number = UINT64_MAX}}) {
    Rig rig;
    const FrameHeader frame = sealed(header);
    rig.cables[0].to_receiver.write(&frame, sizeof frame);
    CHECK(!rig.in->peek());
    Ack ack;
    CHECK(rig.cables[0].to_receiver.read(&ack, sizeof ack) == sizeof ack && ack.damaged == 1);
  }
}

TEST("cables share a piece by what each is seen to carry") {
  constexpr std::size_t kPiece = 512 << 10, kLeast = 8 << 10;
  CableSpeeds equal({Path{"a"}, Path{"b"}});
  CHECK(equal.divide(kPiece, 0b11, kLeast)[1] == kPiece / 2);
  CHECK(equal.divide(kPiece, 0b10, kLeast)[1] == kPiece);
  CHECK(equal.divide(kLeast, 0b11, kLeast)[0] == kLeast);

  // The slow cable must be done no later than the fast one.
  equal.observe(0, 125'000'000, Seconds(10));
  equal.observe(1, 1'250'000'000, Seconds(10));
  const CableSpeeds unequal(
      {Path{.address = "a", .speed = 1e7}, Path{.address = "b", .speed = 1e8}});
  for (const CableSpeeds& speeds : {equal, unequal}) {
    const auto shares = speeds.divide(kPiece, 0b11, kLeast);
    CHECK(shares[0] + shares[1] == kPiece && 10 * shares[0] < shares[1] &&
          15 * shares[0] > shares[1]);
  }
}

}  // namespace
}  // namespace ring::test::resuming
