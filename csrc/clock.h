// The core's clock, and the tick of its periodic work.
#pragma once

#include <algorithm>
#include <chrono>

namespace ring {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// How often links are tended, and heartbeats sent.
inline constexpr std::chrono::milliseconds kTick(100);

// What a timer is charged for a gap between ticks. A rank that was itself suspended must not take
// the gap for its peers' silence.
inline Seconds chargeable(Clock::duration gap) { return std::min<Seconds>(gap, 5 * kTick); }

}  // namespace ring
