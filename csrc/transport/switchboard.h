// Opens links. The sending end dials and greets; the receiving end is picked up on first use.
#pragma once

#include <array>
#include <list>
#include <map>
#include <memory>

#include "link.h"
#include "transport/system.h"

namespace ring {

// Raise this with any change to the greeting, the frames or the schedule.
inline constexpr std::uint32_t kProtocolVersion = 1;

enum class Transport { Shm, Tcp };

// How this rank reaches another.
struct Route {
  Member member;
  Transport transport = Transport::Shm;
  std::string address;  // a local socket's name, or an IP address
  int port = 0;
};

// Where a rank can be dialled. Opened before the ranks meet, so that they can swap addresses.
struct Listeners {
  // An empty name or address opens no listener of that kind.
  Listeners(const std::string& local_name, const std::string& tcp_address);

  Socket local;
  Socket tcp;
};

// Shared by the ranks of one group, and by nobody else.
using Token = std::array<std::uint8_t, 16>;

class Switchboard {
 public:
  Switchboard(Listeners listeners, std::vector<Route> routes, int rank, Token token,
              Geometry geometry);

  std::size_t ranks() const { return routes_.size(); }

  // Between this rank and another. Both see the same.
  Transport transport(int peer) const { return routes_[static_cast<std::size_t>(peer)].transport; }

  // The first lane's next rank, if it has closed its link.
  const Member* departed_neighbour();

  // A pair of ranks has one link a channel in each direction.
  std::unique_ptr<Sender> dial(int peer, std::uint32_t channel);
  std::unique_ptr<Receiver> expect(int peer, std::uint32_t channel);

  // Memory for a whole group on one host. Rank 0 hands it out as it starts, so the others may ask
  // for it once they have finished a collective.
  bool all_share_memory() const;
  void hand_out_common_memory(std::size_t bytes);
  const Descriptor& common_memory();

 private:
  class Expected;

  static constexpr std::uint32_t kCommonMemory = 0xfffffffe;  // in place of a channel

  struct Greeting {
    Token token;
    std::uint32_t version;
    std::int32_t from;
    std::int32_t to;
    std::uint32_t channel;
  };

  struct Arrival {
    Socket socket;
    Transport transport;
    Descriptor memory{};
    Greeting greeting{};
    std::size_t filled = 0;
  };

  std::unique_ptr<Sender> connect(int peer, std::uint32_t channel) const;
  void answer();
  void admit(Arrival& arrival);

  Listeners listeners_;
  std::vector<Route> routes_;
  int rank_;
  Token token_;
  Geometry geometry_;
  Sender* next_ = nullptr;
  Descriptor common_memory_;
  std::list<Arrival> arrivals_;  // connected, and yet to finish their greeting
  std::map<std::pair<int, std::uint32_t>, std::unique_ptr<Receiver>> admitted_;
};

}  // namespace ring
