// Both ends of one link, on shared memory and on loopback TCP.
#include <algorithm>
#include <functional>

#include "check.h"
#include "ranks.h"
#include "transport/shm.h"
#include "transport/switchboard.h"
#include "transport/tcp.h"

namespace ring::test::links {
namespace {

using Bytes = std::vector<std::byte>;

constexpr Geometry kSmall{.piece_bytes = 256, .slots = 2, .small_bytes = 0};
const Member kFrom{3, "from"}, kTo{4, "to"};

struct Link {
  std::unique_ptr<Sender> out;
  std::unique_ptr<Receiver> in;
};

std::pair<Socket, Socket> connected(Transport transport) {
  const bool tcp = transport == Transport::Tcp;
  const std::string name = unique_name();
  const Socket listener = tcp ? Socket::listen_tcp(kLoopback) : Socket::listen_local(name);
  Socket dialled =
      tcp ? Socket::connect_tcp(kLoopback, listener.port()) : Socket::connect_local(name);
  Socket accepted;
  eventually([&] { return static_cast<bool>(accepted = listener.accept()); });
  return {std::move(dialled), std::move(accepted)};
}

Link open_link(Transport transport, const Geometry& geometry) {
  auto [near, far] = connected(transport);
  if (transport == Transport::Tcp) {
    return {make_tcp_sender(kTo, std::move(near), {}, geometry),
            make_tcp_receiver(kFrom, std::move(far), geometry)};
  }
  // One mapping: ThreadSanitizer would take two for unrelated memory.
  const std::size_t bytes = shm_link_bytes(geometry);
  const auto memory = std::make_shared<Mapping>(make_shared_memory(bytes), bytes);
  return {make_shm_sender(kTo, std::move(near), memory, geometry),
          make_shm_receiver(kFrom, std::move(far), memory, geometry)};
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
    CHECK(end.closed().empty());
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
void stream(Transport transport, const Geometry& geometry, std::uint64_t pieces) {
  const auto size = [&](std::uint64_t number) {
    const std::uint64_t mixed = (number + 1) * 0x9e3779b97f4a7c15 >> 32;
    const std::size_t sizes[] = {0, 1 + mixed / 5 % 64, mixed / 5 % geometry.piece_bytes,
                                 geometry.piece_bytes, geometry.piece_bytes};
    return sizes[mixed % 5];
  };
  const Link link = open_link(transport, geometry);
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

void wait_for_close(LinkEnd& end, const std::function<bool()>& refused) {
  sleep_until(end, [&] { return refused() && !end.closed().empty(); });
}

TEST("settled pieces outlive their sender, and then the link is closed") {
  each_transport([](Transport transport) {
    Link link = open_link(transport, kSmall);
    CHECK(try_send(*link.out, 10) && try_send(*link.out, 20));
    sleep_until(*link.out, [&] { return link.out->settle(2); });
    link.out.reset();
    receive(*link.in, 0, 10);
    receive(*link.in, 1, 20);
    wait_for_close(*link.in, [&] { return !link.in->peek(); });
  });
}

TEST("a sender whose receiver has gone is closed") {
  each_transport([](Transport transport) {
    Link link = open_link(transport, kSmall);
    link.in.reset();
    wait_for_close(*link.out, [] { return true; });
    CHECK(link.out->reserve(1) == nullptr);
  });
}

TEST("a link is admitted only with its group's token") {
  each_transport([](Transport transport) {
    const std::string name = unique_name();
    Listeners listeners(name, kLoopback);
    const Route route{kTo, transport, transport == Transport::Tcp ? kLoopback : name,
                      listeners.tcp.port()};
    Switchboard board(std::move(listeners), {route, route}, 1, Token{1}, kSmall);
    const auto in = board.expect(0, 0);
    const auto dial = [&](Token token, std::size_t bytes) {
      auto out = Switchboard({"", ""}, {route, route}, 0, token, kSmall).dial(1, 0);
      CHECK(try_send(*out, bytes));
      sleep_until(*out, [&] { return out->settle(1); });
      return out;
    };
    const auto stranger = dial(Token{2}, 10);
    eventually([&] {
      CHECK(!in->peek());
      stranger->disarm();  // reads its socket
      return !stranger->closed().empty();
    });
    const auto member = dial(Token{1}, 20);
    receive(*in, 0, 20);
  });
}

// A TCP link cut in two, with the test carrying the bytes across.
struct Relay {
  static constexpr std::size_t kPayload = 70, kFrame = 64 + kPayload, kAck = 16;

  Relay() {
    auto [sender, upstream] = connected(Transport::Tcp);
    auto [downstream, receiver] = connected(Transport::Tcp);
    out = make_tcp_sender(kTo, std::move(sender), {}, kSmall);
    in = make_tcp_receiver(kFrom, std::move(receiver), kSmall);
    to_sender = std::move(upstream);
    to_receiver = std::move(downstream);
  }

  static Bytes take(Socket& from, std::size_t bytes) {
    Bytes data(bytes);
    std::size_t filled = 0;
    eventually([&] { return (filled += from.read(&data[filled], bytes - filled)) == bytes; });
    return data;
  }

  static void give(Socket& to, const Bytes& data) {
    CHECK(to.write(data.data(), data.size()) == data.size());
  }

  Bytes next_frame() {
    CHECK(try_send(*out, kPayload));
    return take(to_sender, kFrame);
  }

  // Passes one frame on unharmed, and returns it.
  Bytes pass_frame() {
    const Bytes frame = next_frame();
    give(to_receiver, frame);
    receive(*in, out->committed() - 1, kPayload);
    return frame;
  }

  void expect_corruption(const Bytes& frame, Bytes* home = nullptr) {
    give(to_receiver, frame);
    const auto fault = thrown<Fault>([&] { receive(*in, 1, kPayload, home); });
    CHECK(fault.kind == Fault::Kind::Corruption && fault.ranks == std::vector{kFrom.rank});
  }

  std::unique_ptr<Sender> out;
  std::unique_ptr<Receiver> in;
  Socket to_sender, to_receiver;
};

TEST("TCP delivers a frame that arrives a byte at a time") {
  Relay relay;
  Bytes home(Relay::kPayload);
  for (const std::byte byte : relay.next_frame()) {
    CHECK(!relay.in->peek(home));
    Relay::give(relay.to_receiver, {byte});
  }
  receive(*relay.in, 0, Relay::kPayload, &home);
}

TEST("TCP reports a flipped bit in any byte of a header or payload") {
  for (std::size_t at = 0; at < Relay::kFrame; ++at) {
    scenario(field("byte", at));
    Relay relay;
    relay.pass_frame();
    Bytes frame = relay.next_frame();
    frame[at] ^= std::byte{1} << at % 8;
    relay.expect_corruption(frame);
  }
}

TEST("TCP reports a flipped bit in a piece assembled in its home") {
  Relay relay;
  relay.pass_frame();
  Bytes frame = relay.next_frame(), home(Relay::kPayload);
  const std::byte last = frame.back();
  frame.pop_back();
  Relay::give(relay.to_receiver, frame);
  eventually([&] { return !relay.in->peek(home) && home[0] == payload(1, 1)[0]; });
  relay.expect_corruption({last ^ std::byte{1}}, &home);
}

TEST("TCP reports a dropped frame") {
  Relay relay;
  relay.pass_frame();
  relay.next_frame();
  relay.expect_corruption(relay.next_frame());
}

TEST("TCP reports a duplicated frame") {
  Relay relay;
  relay.expect_corruption(relay.pass_frame());
}

TEST("TCP reports a flipped bit in any byte of an acknowledgement") {
  for (std::size_t at = 0; at < Relay::kAck; ++at) {
    scenario(field("byte", at));
    Relay relay;
    // The third fills a piece's worth of the window, and so asks for one.
    for (int frame = 0; frame < 3; ++frame) relay.pass_frame();
    Bytes ack = Relay::take(relay.to_receiver, Relay::kAck);
    ack[at] ^= std::byte{1} << at % 8;
    Relay::give(relay.to_sender, ack);
    const auto fault = thrown<Fault>([&] { eventually([&] { return relay.out->settle(3); }); });
    CHECK(fault.kind == Fault::Kind::Corruption && fault.ranks == std::vector{kTo.rank});
  }
}

}  // namespace
}  // namespace ring::test::links
