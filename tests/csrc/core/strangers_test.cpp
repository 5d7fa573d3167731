// Whom a connector lets in.
#include "ranks.h"
#include "transport/sealed.h"

namespace ring::test::strangers {
namespace {

constexpr std::uint64_t kGroup = 7;

// Rank 0 dials rank 1.
struct Pair {
  Pair(Transport transport, const Credentials& from, const Credentials& to)
      : dialler(from, wakeup), answerer(to, wakeup) {
    const bool tcp = transport == Transport::Tcp;
    const std::string name = unique_name();
    Listener listener = tcp ? Listener::tcp(kLoopback) : Listener::local(name);
    route = {{1, "here"}, transport, {tcp ? Path{kLoopback, listener.port()} : Path{name}}};
    answerer.listen(std::move(listener), 0);
    in = answerer.expect({kGroup, 0}, nullptr);
  }

  void dial() { out = dialler.dial({kGroup, 1}, route, nullptr); }

  void advance_until(const std::function<bool()>& condition, Place place = Place::current()) {
    eventually(
        [&] {
          std::vector<pollfd> ignored;
          dialler.advance(ignored);
          answerer.advance(ignored);
          return condition();
        },
        place);
  }

  Socket knock() const { return Socket::connect_tcp(kLoopback, route.paths[0].port); }

  std::shared_ptr<Wakeup> wakeup = std::make_shared<Wakeup>();
  Connector dialler, answerer;
  Route route;
  std::shared_ptr<Endpoint> in, out;
};

Credentials rank(int number, const char* secret = "", Token token = {1}) {
  return {number, 2, token, secret};
}

bool hung_up(Socket& socket) {
  char byte;
  return socket.read(&byte, 1) == 0 && socket.ended();
}

TEST("the library's HMAC gives RFC 4231's second result") {
  const std::string_view text = "what do ya want for nothing?";
  const Digest digest =
      hmac("Jefe", {reinterpret_cast<const std::uint8_t*>(text.data()), text.size()});
  CHECK(digest[0] == 0x5b && digest[1] == 0xdc && digest[30] == 0x38 && digest[31] == 0x43);
}

TEST("ranks of one job connect, with a secret or without") {
  for (const Transport transport : {Transport::Shm, Transport::Tcp}) {
    for (const char* secret : {"", "open sesame"}) {
      Pair pair(transport, rank(0, secret), rank(1, secret));
      pair.dial();
      pair.advance_until([&] { return pair.in->has_news() && pair.out->has_news(); });
    }
  }
}

TEST("another job's token, another secret or another rank's port gets no connection") {
  Token second_half_differs{1};
  second_half_differs.back() = 1;
  for (const Transport transport : {Transport::Shm, Transport::Tcp}) {
    for (const Credentials& other : {rank(1, "a", {2}), rank(1, "a", second_half_differs),
                                     rank(1, "b"), rank(1, ""), Credentials{2, 3, {1}, "a"}}) {
      Pair pair(transport, rank(0, "a"), other);
      pair.dial();
      pair.advance_until([&] {
        const auto status = pair.out->status();
        return other.secret == "a" ? !status.reason.empty()
                                   : status.state == Endpoint::State::OtherSecret;
      });
      CHECK(!pair.in->has_news() && !pair.out->has_news());
    }
  }
}

TEST("the token alone does not pass a challenge, nor does the listener's own proof") {
  for (const bool reflects : {false, true}) {
    Pair pair(Transport::Tcp, rank(0), rank(1, "a"));
    Socket socket = pair.knock();
    eventually([&] { return socket.connected(); });
    const Hello hello = sealed(Hello{{1}, kGroup, kProtocolVersion, 0, 1, 0, 0, {}, 0});
    socket.write(&hello, sizeof hello);
    Arriving<Challenge> challenge;
    pair.advance_until([&] { return challenge.read(socket); });
    const Response response = sealed(Response{reflects ? challenge.record.proof : Digest{}, 0});
    socket.write(&response, sizeof response);
    pair.advance_until([&] { return hung_up(socket); });
    CHECK(!pair.in->has_news());
  }
}

TEST("garbage is hung up on, and a crowd of silent connections keeps no rank out") {
  Pair pair(Transport::Tcp, rank(0), rank(1));
  Socket noisy = pair.knock();
  eventually([&] { return noisy.connected(); });
  const std::string garbage(500, 'x');
  noisy.write(garbage.data(), garbage.size());
  pair.advance_until([&] { return hung_up(noisy); });

  std::vector<Socket> crowd;
  pair.advance_until([&] { return crowd.push_back(pair.knock()), crowd.size() == 200; });
  pair.dial();
  pair.advance_until([&] { return pair.in->has_news() && hung_up(crowd.front()); });
}

TEST("a rank that dials a destroyed group is told so, and stops") {
  Pair pair(Transport::Tcp, rank(0, "a"), rank(1, "a"));
  pair.answerer.retire(kGroup);
  pair.dial();
  pair.advance_until([&] { return pair.out->status().state == Endpoint::State::Ended; });
  CHECK(!pair.out->has_news());
}

}  // namespace
}  // namespace ring::test::strangers
