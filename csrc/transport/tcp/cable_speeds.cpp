#include "transport/tcp/cable_speeds.h"

#include <cmath>

namespace ring {
namespace {

constexpr double kGigabit = 125e6;
// Set-up's figure counts for this many seconds of observation.
constexpr double kTrustInSetUp = 0.02;
constexpr double kMemorySeconds = 2;
// A slow cable that is given too much holds up the fast one, and too little costs almost nothing.
constexpr double kSlowCableMargin = 0.8;

}  // namespace

CableSpeeds::CableSpeeds(const std::vector<Path>& paths) {
  const bool known = std::ranges::all_of(paths, [](const Path& path) { return path.speed > 0; });
  for (const Path& path : paths) records_.push_back({known ? path.speed : kGigabit});
}

void CableSpeeds::observe(std::size_t cable, std::size_t bytes, Seconds busy) {
  records_[cable].bytes += static_cast<double>(bytes);
  records_[cable].seconds += busy.count();
}

void CableSpeeds::age(Seconds elapsed) {
  const double kept = std::exp(-elapsed.count() / kMemorySeconds);
  for (Record& record : records_) {
    record.bytes *= kept;
    record.seconds *= kept;
  }
}

double CableSpeeds::speed(std::size_t cable) const {
  const Record& record = records_[cable];
  return (record.bytes + record.expected * kTrustInSetUp) / (record.seconds + kTrustInSetUp);
}

// Near ties go to the first, so that small pieces keep to one cable.
std::size_t CableSpeeds::fastest(Cables among) const {
  std::size_t best = 0;
  for (std::size_t cable = 1; cable < records_.size(); ++cable) {
    if (among[cable] && (!among[best] || speed(cable) > 1.1 * speed(best))) best = cable;
  }
  return best;
}

std::size_t CableSpeeds::favourite(Cables among) const {
  std::size_t best = 0;
  for (std::size_t cable = 1; cable < records_.size(); ++cable) {
    const bool faster = records_[cable].expected > records_[best].expected;
    if (among[cable] && (!among[best] || faster)) best = cable;
  }
  return best;
}

CableSpeeds::Shares CableSpeeds::divide(std::size_t bytes, Cables among, std::size_t least) const {
  const std::size_t best = fastest(among);
  Shares shares{};
  shares[best] = bytes;
  if (bytes < 2 * least) return shares;

  const auto weight = [&](std::size_t cable) {
    if (!among[cable]) return 0.0;
    return speed(cable) * (2 * speed(cable) < speed(best) ? kSlowCableMargin : 1);
  };
  double total = 0;
  for (std::size_t cable = 0; cable < records_.size(); ++cable) total += weight(cable);
  for (std::size_t cable = 0; cable < records_.size(); ++cable) {
    if (cable == best || !among[cable]) continue;
    const auto share = static_cast<std::size_t>(static_cast<double>(bytes) * weight(cable) / total);
    if (share < least) continue;
    shares[cable] = share;
    shares[best] -= share;
  }
  return shares;
}

}  // namespace ring
