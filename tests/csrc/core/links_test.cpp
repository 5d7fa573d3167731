// Both ends of one link, on shared memory and on loopback TCP.
#include <algorithm>
#include <functional>

#include "check.h"
#include "ranks.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

namespace ring::test::links {
namespace {

using Bytes = std::vector<std::byte>;

constexpr Geometry kSmall{.piece_bytes = 256, .slots = 2, .small_bytes = 0};
const Member kFrom{3, "from"}, kTo{4, "to"};

struct Link {
  std::unique_ptr<Sender> out;
  std::unique_ptr<Receiver> in;
};

std::shared_ptr<Endpoint> new_endpoint() { return std::make_shared<Endpoint>(nullptr, nullptr); }

Link open_link(Transport transport, const Geometry& geometry, std::uint32_t cables = 1) {
  const auto dialled = new_endpoint(), answered = new_endpoint();
  for (std::uint32_t cable = 0; cable < cables; ++cable) {
    auto [near, far] = connected(transport);
    dialled->hand_over({cable, std::move(near)});
    answered->hand_over({cable, std::move(far)});
  }
  if (transport == Transport::Tcp) {
    const Route route{kTo, transport, std::vector(cables, Path{kLoopback})};
    return {make_tcp_sender(route, dialled, geometry, {kFrom}),
            make_tcp_receiver(kFrom, answered, geometry)};
  }
  // One mapping: ThreadSanitizer would take two for unrelated memory.
  const std::size_t bytes = shm_link_bytes(geometry);
  const auto memory = std::make_shared<Mapping>(make_shared_memory(bytes), bytes);
  return {make_shm_sender(kTo, dialled, memory, geometry),
          make_shm_receiver(kFrom, answered, geometry, memory)};
}

void each_transport(const std::function<void(Transport)>& body) {
  for (const Transport transport : {Transport::Shm, Transport::Tcp}) {
    scenario(transport == Transport::Shm ? "shm" : "tcp");
    body(transport);
  }
}

// Sleeps between attempts as the communicator does, so a missed wake-up fails the test.
void sleep_until(LinkEnd& end, const std::function<bool()>& attempt) {
  for (bool done = attempt(); !done;) {
    std::vector<pollfd> descriptors;
    end.arm(descriptors);
    done = attempt();
    if (!done) CHECK(poll(descriptors.data(), descriptors.size(), kPatienceSeconds * 1000) > 0);
    end.disarm();
    done = done || attempt();
  }
}

Bytes payload(std::uint64_t number, std::size_t bytes) {
  Bytes data(bytes);
  for (std::size_t at = 0; at < bytes; ++at) {
    data[at] = static_cast<std::byte>(number * 37 + at + at / 251);
  }
  return data;
}

bool try_send(Sender& out, std::size_t bytes) {
  std::byte* const slot = out.reserve(bytes);
  if (!slot) return false;
  std::ranges::copy(payload(out.committed(), bytes), slot);
  out.commit({.sequence = out.committed()}, bytes);
  return true;
}

void check_piece(const Piece& piece, std::uint64_t number, std::size_t bytes) {
  CHECK(piece.call == Call{.sequence = number});
  CHECK(Bytes(piece.data, piece.data + piece.bytes) == payload(number, bytes));
}

void receive(Receiver& in, std::uint64_t number, std::size_t bytes, Bytes* home = nullptr) {
  std::optional<Piece> piece;
  sleep_until(in,
              [&] { return (piece = in.peek(home ? *home : std::span<std::byte>())).has_value(); });
  check_piece(*piece, number, bytes);
  in.release();
}

// From one thread to another, in sizes that leave every kind of gap where the window wraps.
void stream(Transport transport, const Geometry& geometry, std::uint64_t pieces,
            std::uint32_t cables = 1) {
  const auto size = [&](std::uint64_t number) {
    const std::uint64_t mixed = (number + 1) * 0x9e3779b97f4a7c15 >> 32;
    const std::size_t sizes[] = {0, 1 + mixed / 5 % 64, mixed / 5 % geometry.piece_bytes,
                                 geometry.piece_bytes, geometry.piece_bytes};
    return sizes[mixed % 5];
  };
  const Link link = open_link(transport, geometry, cables);
  Sender& out = *link.out;
  std::vector<Bytes> lent;
  in_threads(2, [&](std::size_t side) {
    for (std::uint64_t number = 0; number < pieces; ++number) {
      const std::size_t bytes = size(number);
      if (side == 0) {
        Bytes home(bytes);
        receive(*link.in, number, bytes, number % 3 == 0 ? &home : nullptr);
        continue;
      }
      sleep_until(out, [&] { return out.flush(), out.reserve(bytes) != nullptr; });
      if (number % 2 == 0 && out.borrows(bytes)) {
        lent.push_back(payload(number, bytes));
        out.commit_borrowed({.sequence = number}, lent.back().data(), bytes);
      } else {
        CHECK(try_send(out, bytes));
      }
    }
    if (side == 1) sleep_until(out, [&] { return out.settle(pieces); });
  });
  CHECK(!link.in->peek());
  CHECK(lent.empty() == (transport == Transport::Shm));
}

TEST("pieces of mixed sizes arrive whole and in order") {
  each_transport([](Transport transport) {
    stream(transport, kSmall, 1500);
    stream(transport, {.piece_bytes = 1001, .slots = 5, .small_bytes = 0}, 1000);
    // More than a socket takes in one write.
    stream(transport, {.piece_bytes = 512 << 10, .slots = 4, .small_bytes = 0}, 24);
  });
}

TEST("pieces that are spread over several cables arrive whole and in order") {
  stream(Transport::Tcp, kSmall, 1000, 3);
  stream(Transport::Tcp, {.piece_bytes = 512 << 10, .slots = 4, .small_bytes = 0}, 24, 2);
}

TEST("a link holds its slots and little more, wherever its window stands") {
  each_transport([](Transport transport) {
    const Link link = open_link(transport, kSmall);
    std::uint64_t received = 0;
    for (std::size_t odd = 0; odd <= kSmall.piece_bytes; odd += 7) {
      eventually([&] { return try_send(*link.out, odd); });
      receive(*link.in, received++, odd);
      const auto held = [&] { return link.out->committed() - received; };
      eventually(
          [&] { return !try_send(*link.out, kSmall.piece_bytes) && held() >= kSmall.slots; });
      CHECK(held() <= kSmall.slots + (transport == Transport::Tcp ? 3 : 0));
      while (held() > 0) receive(*link.in, received++, kSmall.piece_bytes);
    }
  });
}

TEST("a piece stays until it is released") {
  each_transport([](Transport transport) {
    const Link link = open_link(transport, kSmall);
    CHECK(!link.in->peek());
    CHECK(try_send(*link.out, 10) && try_send(*link.out, 20));
    eventually([&] { return link.in->peek().has_value(); });
    check_piece(*link.in->peek(), 0, 10);
    receive(*link.in, 0, 10);
    receive(*link.in, 1, 20);
  });
}

TEST("TCP assembles a large piece in its home, if that has the right size") {
  constexpr std::size_t kBytes = 20'000;
  const Link link =
      open_link(Transport::Tcp, {.piece_bytes = kBytes, .slots = 2, .small_bytes = 0});
  Bytes home(kBytes), wrong(kBytes - 1);
  CHECK(try_send(*link.out, kBytes) && try_send(*link.out, kBytes));
  eventually([&] { return link.out->flush(), link.in->peek(home).has_value(); });
  CHECK(link.in->peek(home)->data == home.data() && home == payload(0, kBytes));
  link.in->release();
  eventually([&] { return link.out->flush(), link.in->peek(wrong).has_value(); });
  receive(*link.in, 1, kBytes, &wrong);
  CHECK(wrong == Bytes(kBytes - 1));
}

TEST("a borrowed piece is not settled until the peer has it") {
  const Link link = open_link(Transport::Tcp, kSmall);
  const Bytes data = payload(0, 100);
  CHECK(link.out->borrows(data.size()) && link.out->reserve(data.size()));
  link.out->commit_borrowed({}, data.data(), data.size());
  CHECK(!link.out->settle(1));
  receive(*link.in, 0, data.size());
  sleep_until(*link.out, [&] { return link.out->settle(1); });
}

TEST("a brief piece settles with no answer, and only the next awaits one") {
  for (const std::uint32_t cables : {1u, 2u}) {
    const Link link = open_link(Transport::Tcp, kSmall, cables);
    for (const std::uint64_t number : {0u, 1u}) {
      const Bytes data = payload(number, kSmall.piece_bytes);
      std::ranges::copy(data, link.out->reserve(data.size()));
      link.out->commit_brief({.sequence = number}, data.size());
      CHECK(link.out->settle(number + 1) == (number == 0));
    }
    for (const std::uint64_t number : {0u, 1u}) receive(*link.in, number, kSmall.piece_bytes);
    sleep_until(*link.out, [&] { return link.out->settle(2); });
  }
}

TEST("settled pieces outlive their sender") {
  each_transport([](Transport transport) {
    Link link = open_link(transport, kSmall);
    CHECK(try_send(*link.out, 10) && try_send(*link.out, 20));
    sleep_until(*link.out, [&] { return link.out->settle(2); });
    link.out.reset();
    receive(*link.in, 0, 10);
    receive(*link.in, 1, 20);
    CHECK(!link.in->peek());
  });
}

}  // namespace
}  // namespace ring::test::links
