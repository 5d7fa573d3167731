// A TCP link tells a deep queue, or a slow peer, from an outage.
#include "link_rig.h"

namespace ring::test::queues {
namespace {

using namespace link_rig;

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

}  // namespace
}  // namespace ring::test::queues
