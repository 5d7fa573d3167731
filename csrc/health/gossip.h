// The connections over which ranks exchange heartbeats and news, apart from any group's data. A
// rank dials its nearest living neighbour on each side, by every cable. One thread at a time.
#pragma once

#include <list>
#include <map>
#include <set>
#include <string_view>

#include "health/liveness_socket.h"
#include "transport/connect/connector.h"

namespace ring {

// Messages on one connection. An empty one is a heartbeat.
class Wire {
 public:
  static constexpr std::uint32_t kLongest = 4 << 20;

  explicit Wire(Socket socket) : socket_(std::move(socket)) {}

  void send(std::string_view message);
  // Writes what is waiting, and returns the messages that have arrived.
  std::vector<std::string> pump();

  bool broken() const { return broken_; }
  // Whether the peer's host has all that was sent.
  bool delivered() const;
  Seconds round_trip() const { return socket_.round_trip(); }
  pollfd watch() const;

 private:
  struct Envelope {
    std::uint32_t length;
    std::uint32_t payload_checksum;
    std::uint32_t checksum;
  };

  void flush();

  Socket socket_;
  std::string in_;
  std::string out_;
  bool broken_ = false;
};

class Gossip {
 public:
  // What has become of a neighbour.
  struct Loss {
    // Barred: a way that never worked refuses, which may be a firewall's doing.
    enum class Kind { Gone, Barred, Silent, OtherSecret };

    int rank;
    Kind kind;
    std::string detail{};
  };

  // `routes` are by rank, and `order` is the ring's.
  Gossip(Connector& connector, std::shared_ptr<Wakeup> wakeup, int rank, std::vector<Route> routes,
         std::vector<int> order, Seconds peer_timeout);

  // A new connection is first told all of `latest_news`, as it may have missed any of it.
  std::vector<std::string> receive(const std::map<int, std::string>& latest_news);
  void spread(std::string_view message);
  // Waits, for a few seconds at most, until each peer's host has all that was spread. Once a socket
  // is closed, the peer's next heartbeat resets it, and what it still held is lost.
  void drain();

  // Sends heartbeats if time has passed. Each loss is returned once.
  std::vector<Loss> check(Seconds elapsed);
  // Looks beyond this rank for a neighbour.
  void pass_over(int rank);

  // That rank has sent bytes by another way.
  void note_alive(int rank);
  // The longest to a neighbour, as of the last tick.
  Seconds round_trip() const { return round_trip_; }

  void watch(std::vector<pollfd>& descriptors) const;

 private:
  struct Neighbour {
    std::shared_ptr<Endpoint> endpoint;
    LivenessSocket liveness;
    bool must_answer;  // set-up has proven the way to it, or it has been heard
    Seconds silence{};
    Seconds refusing{};
  };

  struct Contact {
    int peer;
    std::uint32_t cable;
    bool dialled;
    Wire wire;
    Seconds silence{};
    bool doubted = false;   // another is being dialled
    bool replaced = false;  // another has arrived
  };

  void choose_neighbours();
  void drop_contacts();
  void measure_round_trip();
  std::optional<Loss> examine(int rank, Neighbour& neighbour, Seconds elapsed) const;

  Connector& connector_;
  const std::shared_ptr<Wakeup> wakeup_;
  const int rank_;
  const std::vector<Route> routes_;
  const std::vector<int> order_;
  const Seconds peer_timeout_;
  std::set<int> passed_over_;
  std::set<std::string> proven_addresses_;
  std::map<int, Neighbour> neighbours_;
  std::list<Contact> contacts_;
  std::map<int, Seconds> round_trips_;  // by peer
  Seconds round_trip_{};
};

}  // namespace ring
