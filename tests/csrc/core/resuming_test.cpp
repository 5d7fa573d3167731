// A TCP link delivers each piece once, whatever happens to its bytes.
#include <random>

#include "link_rig.h"

namespace ring::test::resuming {
namespace {

using namespace link_rig;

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

}  // namespace
}  // namespace ring::test::resuming
