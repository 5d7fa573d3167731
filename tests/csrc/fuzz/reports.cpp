// The script writes every rank's report and alters its bytes. Whatever decodes is reasoned about,
// as the monitor would. Values are small, so that ranks often speak of the same call.
#include "harness.h"
#include "health/diagnosis.h"

namespace ring::fuzz {
namespace {

struct Author {
  Script& script;
  const int ranks;

  int rank() { return script.below<int>(static_cast<std::size_t>(ranks)); }
  int rank_or_none() { return script.one_in(3) ? kNoRank : rank(); }
  std::uint64_t count() { return script.below(3); }

  template <class T>
  std::vector<T> some(T (Author::*make)(), std::size_t most) {
    std::vector<T> items(script.below(most + 1));
    for (T& item : items) item = (this->*make)();
    return items;
  }

  Pending pending() {
    Call call{.sequence = count(), .partition = static_cast<std::uint32_t>(count())};
    call.operation = std::array{Operation::AllReduce, Operation::Barrier, Operation::Send,
                                Operation::Receive}[script.below(4)];
    return {call,
            script.one_in(2) ? "train.py:88" : "",
            call.is_message() ? rank_or_none() : kNoRank,
            count(),
            script.one_in(4) ? 1.0 : 0.0,
            some(&Author::rank, 2),
            !script.one_in(8)};
  }

  Traffic traffic() { return {rank_or_none(), count(), count(), count(), count()}; }

  GroupReport group() {
    return {.id = script.below(2),
            .name = "a group",
            .members = some(&Author::rank, 4),
            .closed = script.one_in(8),
            .stalled = !script.one_in(4),
            .entered = count(),
            .finished = count(),
            .user = count(),
            .turn = count(),
            .pending = some(&Author::pending, 2),
            .traffic = some(&Author::traffic, 1)};
  }

  Fault fault() { return {script.below<Fault::Kind>(5), some(&Author::rank, 2), "a complaint"}; }

  Report report(int from) {
    Report made{.rank = from, .knows_of_fault = !script.one_in(4), .left = script.one_in(8)};
    made.failures = script.one_in(4) ? count() : 0;
    made.failing = made.failures > 0 && script.one_in(2);
    if (made.failing) made.exception = "ValueError";
    if (script.one_in(4)) made.gone = some(&Author::rank, 12);
    if (script.one_in(16)) made.other_secret = some(&Author::rank, 2);
    if (made.knows_of_fault && script.one_in(2)) made.symptom = fault();
    made.groups = some(&Author::group, 2);
    return made;
  }
};

void check_fault(const std::optional<Fault>& fault, int ranks) {
  if (!fault) return;
  const auto news = decode(encode(*fault), ranks);
  require(news && std::get<Fault>(*news) == *fault, "a verdict reaches the other ranks");
  for (const char* words : {"SECRET", "cut off from", "disagree on collective", "for each other",
                            "without a word", "waited", "a complaint"}) {
    if (std::string_view(fault->what()).find(words) != std::string_view::npos) reached(words);
  }
}

}  // namespace

void reports(Script& script) {
  const int ranks = script.one_in(8) ? 12 : 2 + script.below<int>(3);
  Author author{script, ranks};
  WaitGraph graph;
  for (int rank = 0; rank < ranks; ++rank) {
    graph.members.push_back({rank, "host-" + std::to_string(rank % 3)});
  }
  const int self = author.rank();
  const Report& own = graph.reports[self] = author.report(self);

  for (int told = 0; told < 2 * ranks && script.goes_on(); ++told) {
    Report written = author.report(author.rank_or_none());
    if (script.one_in(8)) written.knows_of_fault = false;
    std::string bytes = encode(written);
    const bool altered = script.one_in(2);
    if (altered) script.alter(bytes);
    if (altered && script.one_in(4))
      bytes.resize(script.below(bytes.size())), bytes += script.noise();

    const auto news = decode(bytes, ranks);
    const Report* const report = news ? std::get_if<Report>(&*news) : nullptr;
    if (!altered && written.rank != kNoRank) {
      const bool sound = written.knows_of_fault || !written.symptom;
      require(sound || !report, "a complaint comes only with a testimony");
      require(!sound || (report && *report == written), "a report decodes as it was written");
    }
    if (!news) reached("refused");
    if (report && report->rank != self) graph.reports[report->rank] = *report;
  }

  check_fault(find_trouble(graph, own), ranks);
  check_fault(find_absentees(graph, own, author.some(&Author::rank, 3)), ranks);
  check_fault(find_those_who_gave_up(graph, own), ranks);
  for (const OpenCall& open : WaitGraph::open_calls(own)) describe_long_wait(graph, open, 60);
  const auto complains = [](const auto& entry) { return entry.second.symptom.has_value(); };
  if (own.knows_of_fault && !own.left && std::ranges::any_of(graph.reports, complains)) {
    check_fault(diagnose(graph), ranks);
  }
}

}  // namespace ring::fuzz
