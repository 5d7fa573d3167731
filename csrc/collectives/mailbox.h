// Messages between two ranks, on direct links that open on first use.
//
// The sender offers a message, the receiver accepts it once a matching receive is posted, and only
// then does the data follow. So tags may be received in any order, and nothing is buffered.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>

#include "collectives/spans.h"
#include "collectives/task.h"
#include "transport/group_links.h"

namespace ring {

class Mailbox {
 public:
  Mailbox(const Caller& caller, GroupLinks& links, int rank, int ranks, std::size_t piece_bytes);

  // Messages match by operation (Send with Receive, AllToAll with itself) and tag, in the order
  // in which their tasks first advance.
  std::unique_ptr<Task> send(int peer, const Call& call, SpanList data);
  // `peer` is kNoRank for any source, and is set to the sender when a message has matched.
  std::unique_ptr<Task> receive(int& peer, const Call& call, SpanList data);

 private:
  class Outgoing;
  class Incoming;

  // Carried in the spare byte of a piece's Call.
  enum Kind : std::uint8_t { kOffer = 1, kAccept, kData };

  struct Channel {
    std::unique_ptr<Sender> out;
    std::unique_ptr<Receiver> in;
    std::deque<Call> notices;  // offers and acceptances that wait for room
    std::list<Call> offers;    // from the peer, not yet matched
    std::set<std::uint64_t> accepted;
    std::map<std::uint64_t, Incoming*> arriving;
    std::uint64_t next_id = 0;
  };

  Channel& channel(int peer);
  bool pump(int peer);
  void match(int peer);
  static void await(Channel& channel, bool sending, Waits& waits);

  const Caller& caller_;
  GroupLinks& links_;
  const int rank_;
  const int ranks_;
  const std::size_t piece_bytes_;
  std::map<int, Channel> channels_;
  std::list<Incoming*> unmatched_;
};

}  // namespace ring
