// A TCP link chooses among its cables and their streams.
#include "link_rig.h"
#include "transport/tcp/cable_speeds.h"

namespace ring::test::cables {
namespace {

using namespace link_rig;

TEST("a cable that keeps altering bytes is outlived by a good one") {
  Rig rig(2);
  rig.cables[1].frames.flip_at = rig.cables[1].always_flip_at = 100;
  rig.run_to(200);
}

TEST("its cable's other streams take over from one that is cut and cannot be dialled again") {
  for (const std::size_t victim : {0u, 3u}) {
    Rig rig(4, /*streams=*/4);
    rig.run_to(10);
    const auto start = rig.time;
    rig.cables[victim].cut = true;
    rig.run_to(100);
    CHECK(rig.time - start < Seconds(4) && rig.warnings.size() <= 1);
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
}  // namespace ring::test::cables
