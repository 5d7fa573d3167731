// What each cable of a link can carry, and so what share of a piece it gets.
#pragma once

#include <array>
#include <bitset>

#include "transport/link.h"
#include "transport/route.h"

namespace ring {

class CableSpeeds {
 public:
  using Cables = std::bitset<kMostCables>;
  using Shares = std::array<std::size_t, kMostCables>;

  explicit CableSpeeds(const std::vector<Path>& paths);

  // The cable had bytes on their way for all of `busy`, and this many arrived.
  void observe(std::size_t cable, std::size_t bytes, Seconds busy);
  // Old observations fade, back to the speeds that set-up measured.
  void age(Seconds elapsed);

  std::size_t fastest(Cables among) const;
  // By set-up's speeds alone, so that the answer stays the same.
  std::size_t favourite(Cables among) const;
  // Shares that arrive together. One below `least` bytes is not worth a frame.
  Shares divide(std::size_t bytes, Cables among, std::size_t least) const;

 private:
  struct Record {
    double expected;
    double bytes = 0;
    double seconds = 0;
  };

  double speed(std::size_t cable) const;

  std::vector<Record> records_;
};

}  // namespace ring
