// From all ranks' reports to the one error that they all raise. Pure: it knows no clock or socket.
#pragma once

#include "health/scene.h"

namespace ring {

// What `own`, which is in the scene, can tell has gone wrong with its calls.
std::optional<Fault> find_trouble(const Scene& scene, const Report& own);

// The groups, by id, whose running call cannot end only because other ranks have aborted them.
// That fails the group, and leaves the world whole.
std::map<std::uint64_t, Fault> find_aborted_groups(const Scene& scene, const Report& own);

// As find_trouble, for `members` that it awaits outside any call.
std::optional<Fault> find_absentees(const Scene& scene, const Report& own,
                                    const std::vector<int>& members);

// The same, for a rank that has made no call for `timeout`: another has failed, or has ended in a
// collective that this one has not made.
std::optional<Fault> find_those_who_gave_up(const Scene& scene, const Report& own);

// Needs a report that testifies, with a complaint. Ranks that do not testify count as unheard.
Fault diagnose(Scene scene);

// The warning for a call that has stood still for `seconds`. Only the first of a host's waiting
// ranks gives the details, as they are likely to share a terminal.
std::string describe_long_wait(const Scene& scene, const Stand& stand, double seconds);

}  // namespace ring
