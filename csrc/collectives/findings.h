// Records which rank's gradient held Inf or NaN.
#pragma once

#include <algorithm>
#include <vector>

#include "collectives/request.h"
#include "kernels/kernels.h"

namespace ring {

// Whose data, unmixed with any other's, each operand of a fold is. kNoRank for a sum.
struct Origins {
  int partial = kNoRank;
  int local = kNoRank;
};

// Adds what a fold met in the span that holds `byte`.
inline void record(std::vector<Finding>& findings, Flaws flaws, Origins origins, std::size_t byte) {
  if (!flaws.result) return;
  const auto name = [&](int rank) {
    const auto known = std::ranges::find(findings, rank, &Finding::rank);
    if (known == findings.end()) return findings.push_back({rank, byte});
    known->byte = std::min(known->byte, byte);
  };
  if (flaws.partial) name(origins.partial);
  if (flaws.local) name(origins.local);
  if (!flaws.partial && !flaws.local) name(kNoRank);  // the sum overflowed
}

}  // namespace ring
