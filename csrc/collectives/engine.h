// A group's links, and the choice of how each request runs over them. One thread at a time.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/executor.h"
#include "collectives/hierarchy.h"
#include "collectives/mailbox.h"
#include "collectives/request.h"
#include "collectives/short_call.h"
#include "transport/group_links.h"

namespace ring {

// How a group's ranks are arranged. The same on every rank, apart from `rank`.
struct Layout {
  int rank = 0;
  std::vector<std::vector<int>> lanes;  // a rank order each
  Hosts hosts{};                        // for a hierarchical all-reduce; empty for a flat group
  Geometry geometry{};
  // A call to which no rank brings more takes the shortcuts. With 0, the group has none.
  std::size_t shortcut_bytes = 0;
  std::size_t radix = kRadix;
};

class Engine {
 public:
  Engine(const Caller& caller, const Layout& layout, GroupLinks& links);

  // Collectives must run one after another. A receive sets `request.root` to its source.
  std::unique_ptr<Task> start(Request& request, const Call& header);

  bool has_shortcuts() const { return shortcuts_.has_value(); }
  // Such a collective may start early, to send ahead, once those before it have sent everything.
  bool takes_shortcuts(const Request& request, const Call& header) const;

 private:
  // Each way of an all-reduce adds in an order of its own.
  enum class Way { Ring, Compressed, Small, Hierarchy };

  bool compresses(const Call& header) const;
  Way way_of(const Call& header) const;
  Plan plan(Operation operation, const Call& header, std::vector<std::size_t> bounds) const;
  std::size_t burst() const { return geometry_.slots / 2; }
  std::size_t cell_bytes_a_lane() const { return ranks_ * burst() * geometry_.piece_bytes; }
  void map_cells();
  std::unique_ptr<Task> execute(RingCall call);
  RingCall plain_call(Request& request, const Call& header) const;
  RingCall compressed_call(Request& request, const Call& header) const;
  std::unique_ptr<Task> on_ring(Request& request, const Call& header);
  std::unique_ptr<Task> on_shortcuts(Request& request, const Call& header);
  void replay_reduction(Request& request, const Call& header, std::span<const Term> terms) const;
  std::unique_ptr<Task> all_reduce(Request& request, const Call& header);
  std::unique_ptr<Task> small_all_reduce(Request& request, const Call& header);
  std::unique_ptr<Task> after_comparing_hops(Request& request, const Call& header);
  std::unique_ptr<Task> all_to_all(Request& request, const Call& header);

  const Caller& caller_;
  const int rank_;
  const std::size_t ranks_;
  const Geometry geometry_;
  const std::size_t shortcut_bytes_;
  GroupLinks& links_;
  std::optional<Mapping> cells_;
  std::vector<Lane> lanes_;
  std::optional<Hierarchy> hierarchy_;
  std::optional<Shortcuts> shortcuts_;
  std::optional<bool> every_hop_is_tcp_;  // on the lanes; see after_comparing_hops
  Mailbox mailbox_;
  std::vector<std::byte> scratch_;
  std::vector<int> every_rank_;
};

}  // namespace ring
