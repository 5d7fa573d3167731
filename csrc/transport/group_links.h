// Opens one group's links, and keeps them tended. The sending end dials.
#pragma once

#include <map>
#include <memory>

#include "transport/connect/connector.h"
#include "transport/tcp/tcp.h"

namespace ring {

class GroupLinks {
 public:
  struct Config {
    std::uint64_t group;
    std::vector<Route> routes;  // by rank in the group
    Geometry geometry;
    TcpPolicy policy;
  };

  // `wakeup` fires when a link gets a connection. A group of one rank needs neither it nor a
  // connector. The links must not be destroyed before the last call to this object.
  GroupLinks(Connector* connector, std::shared_ptr<Wakeup> wakeup, Config config);
  ~GroupLinks();

  std::size_t ranks() const { return config_.routes.size(); }

  // Between this rank and another. Both see the same.
  Transport transport(int peer) const { return route(peer).transport; }

  // Both ends must give the same. See Geometry.
  enum class Width { Usual, Wide };

  // A pair of ranks has one link a channel in each direction.
  std::unique_ptr<Sender> dial(int peer, std::uint32_t channel, Width width = Width::Usual);
  std::unique_ptr<Receiver> expect(int peer, std::uint32_t channel, Width width = Width::Usual);

  // Memory for a whole group on one host. Rank 0 hands it out as it starts.
  bool all_share_memory() const;
  void hand_out_common_memory(std::size_t bytes);
  const Descriptor& common_memory();
  // False while it is on its way. No call starts before then.
  bool has_common_memory();

  void tend(Seconds elapsed);
  bool delivered() const;
  std::uint64_t wire_bytes() const;

 private:
  static constexpr std::uint32_t kCommonMemory = 0xfffffffe;  // in place of a channel

  const Route& route(int peer) const { return config_.routes.at(static_cast<std::size_t>(peer)); }
  LinkName name(int peer, std::uint32_t channel) const;
  std::unique_ptr<Receiver> open_receiver(int peer, std::uint32_t channel, Width width);
  Geometry geometry(Width width) const {
    return width == Width::Wide ? config_.geometry.wide() : config_.geometry;
  }

  Connector* const connector_;
  const std::shared_ptr<Wakeup> wakeup_;
  const Config config_;
  std::vector<Sender*> senders_;
  std::map<LinkName, Receiver*> receivers_;
  std::map<LinkName, std::unique_ptr<Receiver>> unclaimed_;
  std::shared_ptr<const Descriptor> common_memory_;
  std::vector<std::shared_ptr<Endpoint>> handouts_;
};

}  // namespace ring
