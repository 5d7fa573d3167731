// One rank's health monitor: it publishes this rank's report and hears the others'.
//
// A rank that sees a fault puts the symptom in its report. Every rank that hears of it answers with
// a fresh report. The lowest of them diagnoses, and its verdict goes to all. One thread at a time.
#pragma once

#include "health/gossip.h"
#include "health/notices.h"
#include "health/wait_graph.h"

namespace ring {

class Monitor {
 public:
  struct Config {
    int rank = 0;
    std::vector<Route> routes{};  // by rank
    std::vector<int> order{};     // round the ring
    Seconds peer_timeout{30};
    Seconds warn_after{30};
  };

  // A group of this rank, and how long its calls have stood still.
  struct Status {
    GroupReport report;
    Seconds still{};
  };

  Monitor(const Config& config, Connector& connector, std::shared_ptr<Wakeup> wakeup,
          Notices& notices);

  // Takes in the news. `elapsed` is zero between ticks. True if a review is due.
  bool listen(Seconds elapsed);
  void review(std::vector<Status> groups);
  void watch(std::vector<pollfd>& descriptors) const { gossip_.watch(descriptors); }

  // When this rank last heard that another had gone. Only waits seen since then can be held
  // against that rank, as its last pieces may have come in the meantime.
  Clock::time_point last_departure() const { return last_departure_; }
  // Until then, a wait for such a rank may yet be ended by bytes that its host is still sending.
  Clock::time_point last_bytes_due() const;

  // A review must follow each of these.
  void note_symptom(const Fault& fault);
  void expect_alive(const std::vector<int>& members);
  // For a rank that has been idle for `timeout`: those who would have timed out may have gone.
  void expect_nobody_gave_up();
  void note_exception(const std::string& text, bool announced);
  void leave();

  // After the review that follows `leave`, so that a finished rank is not taken for a killed one.
  void see_farewell_through();

  const Member& self() const { return graph_.members[static_cast<std::size_t>(own_.rank)]; }
  bool in_inquiry() const { return own_.knows_of_fault && !verdict_; }
  bool is_failing() const { return own_.failing; }
  Fault own_failure(const std::string& what) const;

  // As of the last review; see find_aborted_groups.
  std::map<std::uint64_t, Fault> aborted_groups() const;

  // Ends the world without an inquiry.
  void set_verdict(const Fault& verdict);
  const std::optional<Fault>& verdict() const { return verdict_; }

 private:
  void hear(Report report, std::string message);
  void act_on(const Gossip::Loss& loss);
  void note_gone(int rank);
  void check_long_waits(const std::vector<Status>& groups);
  void age_exception();
  void publish();
  bool may_decide() const;
  Seconds lag() const;

  const Config config_;
  Connector& connector_;
  Notices& notices_;
  Gossip gossip_;

  WaitGraph graph_;
  Report& own_;  // in the graph, and ahead of what is published
  Report published_;
  std::map<int, std::string> latest_news_;  // by rank, encoded; the verdict is under kNoRank
  bool urgent_ = false;                     // publish without waiting for the tick
  bool asked_ = false;                      // a rank wants a fresh report
  bool ticked_ = false;
  Clock::time_point last_departure_{};
  Clock::time_point last_bytes_{};  // from a rank that had gone
  std::optional<std::uint64_t> calls_at_failure_;
  std::optional<std::map<std::uint64_t, std::uint64_t>> entered_at_exception_;  // by group
  Seconds inquiry_{};
  std::optional<Fault> verdict_;
};

}  // namespace ring
