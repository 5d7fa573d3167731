// Turns all ranks' reports into the one error that they all raise. It uses no clock or socket.
#pragma once

#include "health/wait_graph.h"

namespace ring {

// What `own`, which is in the graph, can tell has gone wrong with its calls.
std::optional<Fault> find_trouble(const WaitGraph& graph, const Report& own);

// The groups, by id, whose running call cannot end only because other ranks have aborted them.
// That fails the group, and leaves the world whole.
std::map<std::uint64_t, Fault> find_aborted_groups(const WaitGraph& graph, const Report& own);

// As find_trouble, for `members` that it awaits outside any call.
std::optional<Fault> find_absentees(const WaitGraph& graph, const Report& own,
                                    const std::vector<int>& members);

// The same, for a rank that has made no call for `timeout`: another has failed, or has ended in a
// collective that this one has not made.
std::optional<Fault> find_those_who_gave_up(const WaitGraph& graph, const Report& own);

// Needs a report with a symptom. Ranks that do not know of the fault count as unheard.
Fault diagnose(WaitGraph graph);

// The warning for a call that has stood still for `seconds`. Only the first of a host's waiting
// ranks gives the details, as they are likely to share a terminal.
std::string describe_long_wait(const WaitGraph& graph, const OpenCall& open, double seconds);

}  // namespace ring
