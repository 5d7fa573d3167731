// Makes a world's connections, on the monitor's thread, so that no call waits for a handshake and
// no stranger is ever heard by one. Any thread may use it.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>

#include "transport/connect/handshake.h"
#include "transport/link.h"
#include "transport/route.h"

namespace ring {

// A connection whose other end has proven itself.
struct Arrival {
  std::uint32_t cable = 0;
  Socket socket;
  Descriptor memory{};
};

// Where one end of a link picks up its connections.
class Endpoint {
 public:
  enum class State { Trying, Refused, Ended, OtherSecret };

  // How the latest attempt to dial went.
  struct Status {
    State state = State::Trying;
    std::string reason{};
  };

  // With no delay, a request to stop dialling.
  struct DialRequest {
    std::uint32_t cable;
    std::optional<Seconds> delay;
  };

  // The first wakeup fires for an arrival, and the second for a request to dial again.
  Endpoint(std::shared_ptr<Wakeup> user, std::shared_ptr<Wakeup> connector)
      : user_(std::move(user)), connector_(std::move(connector)) {}

  bool has_news() const { return news_.load(); }
  std::vector<Arrival> take();
  void redial(std::uint32_t cable, Seconds delay = {}) { add({cable, delay}); }
  // A connection that is made already still arrives.
  void stop_dialling(std::uint32_t cable) { add({cable, std::nullopt}); }
  Status status() const;

  // The longest that is known of the way to a peer that is dialled.
  Seconds round_trip() const { return round_trip_.load(); }
  // Bytes have come from the peer, which is as good as a heartbeat.
  void note_bytes() { heard_.store(true, std::memory_order_relaxed); }

  // The connector's side.
  void hand_over(Arrival arrival);
  void set_user(std::shared_ptr<Wakeup> user);
  void set_status(Status status);
  void set_round_trip(Seconds seconds) { round_trip_.store(seconds); }
  std::vector<DialRequest> take_requests();
  bool take_heard() { return heard_.exchange(false, std::memory_order_relaxed); }

 private:
  void add(DialRequest request);

  mutable std::mutex mutex_;
  std::shared_ptr<Wakeup> user_;
  const std::shared_ptr<Wakeup> connector_;
  std::atomic<bool> news_ = false;
  std::vector<Arrival> arrivals_;
  std::atomic<bool> heard_ = false;
  std::atomic<Seconds> round_trip_{};
  std::vector<DialRequest> requests_;
  Status status_;
};

class Connector {
 public:
  // `wakeup` wakes the thread that calls `advance`.
  Connector(Credentials self, std::shared_ptr<Wakeup> wakeup);

  // Until that group is retired. Any group's links may come in by it.
  void listen(Listener listener, std::uint64_t group);

  // Dials each of the route's cables until it answers, for as long as the endpoint is held.
  std::shared_ptr<Endpoint> dial(const LinkName& link, const Route& route,
                                 std::shared_ptr<Wakeup> user,
                                 std::shared_ptr<const Descriptor> memory = nullptr);
  std::shared_ptr<Endpoint> expect(const LinkName& link, std::shared_ptr<Wakeup> user);

  // The group's links on which a connection waits to be picked up.
  std::vector<LinkName> waiting_links(std::uint64_t group) const;

  // From then on, peers that dial this group are told that it has ended.
  void retire(std::uint64_t group);
  // Stops dialling a rank that has gone.
  void forget(int peer);
  // A peer has closed the group with none of its calls unfinished.
  void note_finished(std::uint64_t group, int peer);
  bool has_finished(std::uint64_t group, int peer) const;

  // The peers whose links have brought bytes since the last call.
  std::set<int> take_heard();
  // What the heartbeats show. It holds for every endpoint, unless its own handshake took longer.
  void set_round_trip(Seconds seconds);

  // What kept the latest turn from making a connection, if this host lacks something.
  std::optional<std::system_error> shortage() const;

  // Does what can be done without blocking, and adds what to poll before the next turn.
  void advance(std::vector<pollfd>& descriptors);

 private:
  struct Try {
    Dialling dialling;
    Clock::time_point began_at;
  };

  // A fresh try finds a mended link sooner than the kernel's back-off does. The first one goes on
  // beside it, in case the way is only slow.
  struct Attempt {
    std::uint32_t cable;
    Clock::time_point next_at;
    std::list<Try> tries{};  // two at most
  };

  struct Outbound {
    LinkName link;
    Route route;
    std::weak_ptr<Endpoint> endpoint;
    std::shared_ptr<const Descriptor> memory;
    std::list<Attempt> attempts{};  // one a cable at most
    Seconds round_trip{};           // of the latest connection
  };

  struct Inbound {
    Answering answering;
    Clock::time_point accepted_at;
  };

  std::shared_ptr<Endpoint> inbound_endpoint(const LinkName& link);
  bool advance(Outbound& outbound, Clock::time_point now);
  bool advance(Outbound& outbound, Attempt& attempt, Endpoint& endpoint, Clock::time_point now);
  void start_try(const Outbound& outbound, Attempt& attempt, Endpoint& endpoint,
                 Clock::time_point now);
  bool advance(Inbound& inbound, Clock::time_point now);
  void accept(const Listener& listener, Clock::time_point now);
  void drop_one_unproven();

  const Credentials self_;
  const std::shared_ptr<Wakeup> wakeup_;

  mutable std::mutex mutex_;  // taken before an endpoint's
  std::multimap<std::uint64_t, Listener> listeners_;
  std::list<Outbound> outbound_;
  std::list<Inbound> inbound_;  // yet to prove themselves, oldest first
  std::optional<std::system_error> shortage_;
  Clock::time_point short_since_{};
  std::map<LinkName, std::shared_ptr<Endpoint>> endpoints_;
  std::set<std::uint64_t> retired_;
  std::set<int> forgotten_;
  std::set<std::pair<std::uint64_t, int>> finished_;  // group and peer
  Seconds round_trip_{};
};

}  // namespace ring
