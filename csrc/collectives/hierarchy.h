// An all-reduce that crosses the network once a host: each host reduces to its leader, the leaders
// all-reduce, and each broadcasts within its host. The three stages have links of their own and run
// side by side, each working on the elements that the one before has finished.
#pragma once

#include "collectives/replay.h"
#include "transport/group_links.h"

namespace ring {

// Each host's ranks, its leader first, and the hosts in ring order.
using Hosts = std::vector<std::vector<int>>;

// A lane with links to the neighbours of `rank` in `ring`. Its order is left to the caller.
Lane open_lane(GroupLinks& links, std::span<const int> ring, int rank, std::uint32_t channel,
               GroupLinks::Width width);

class Hierarchy {
 public:
  Hierarchy(const Caller& caller, int rank, const Hosts& hosts, const Geometry& geometry,
            GroupLinks& links);

  // With one host, or one rank on each, the flat ring is the same or better.
  static bool helps(const Hosts& hosts, std::size_t ranks);

  // An average of float16 is a running mean, which takes ranks one at a time.
  static bool can_run(const Call& header);

  // Of one element at least: it is the data that carries every rank's header to all others.
  std::unique_ptr<Task> all_reduce(Request& request, const Call& header);
  // The same arithmetic on this rank alone, with a term for each rank. See replay.h.
  void replay_all_reduce(Request& request, const Call& header, std::span<const Term> terms) const;

 private:
  RingCall within_host(Operation operation, const Call& header, std::size_t mates) const;
  RingCall among_leaders(Request& request, const Call& header) const;

  const Caller& caller_;
  const Hosts hosts_;
  const Geometry geometry_;
  const std::size_t ranks_;
  const bool has_network_;
  int host_ = 0;
  int place_ = 0;  // within the host; the leader's is 0
  Lane inward_, across_, outward_;
};

}  // namespace ring
