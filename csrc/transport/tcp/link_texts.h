// What a user is told of a link that fails.
#pragma once

#include <string>
#include <vector>

#include "clock.h"
#include "transport/route.h"

namespace ring {

inline std::string link_name(const Member& from, const Member& to, const Path& path) {
  return "the link from " + from.label() + " to " + to.label() + " (" + path.interface +
         (path.interface.empty() ? "" : ", ") + "to " + path.address + ")";
}

inline std::string recovery_text(const Member& from, const Member& to, const Path& failed,
                                 const std::string& reason, const Path& carrier) {
  const std::string by = carrier.interface + ", to " + carrier.address;
  const bool back = same_cable(carrier, failed);  // though perhaps by another stream
  return link_name(from, to, failed) + " was interrupted: " + reason + ". " +
         (back ? "It is back" : "It goes on over " + by) + ", and nothing was lost.";
}

// `reason` is why dialling fails, if it does.
inline std::string outage_text(const std::vector<Path>& paths, Seconds waited, std::string reason,
                               bool reconnected) {
  std::string text = "nothing got through for " + in_seconds(waited.count());
  for (std::size_t cable = 0; cable < paths.size(); ++cable) {
    if (cable > 0 && same_cable(paths[cable], paths[0])) break;  // the further streams repeat them
    text += (cable == 0 ? " to " : " or ") + paths[cable].address + " port " +
            std::to_string(paths[cable].port);
  }
  if (reason.empty())
    reason = reconnected ? "it connects, so check the MTU" : "no answer, or too small an MTU";
  return text + " (" + reason + ")";
}

inline Fault corruption_on(const Member& from, const Member& to, const Path& path, int copies) {
  return {Fault::Kind::Corruption,
          {from.rank, to.rank},
          link_name(from, to, path) + " keeps altering bytes: " + std::to_string(copies) +
              " copies in a row failed their checksum.\n"
              "Check the cables, switches and network cards between them."};
}

}  // namespace ring
