// The script stands between two ends of a gossip connection.
#include "health/gossip.h"

#include <cstring>

#include "harness.h"

namespace ring::fuzz {

void gossip(Script& script) {
  struct Envelope {
    std::uint32_t length, payload_checksum, checksum;
  };
  Remote from, to;
  Wire speaker(from.connect()), hearer(to.connect());
  std::vector<std::string> sent;
  std::size_t received = 0;
  bool honest = true;

  while (script.goes_on() && !hearer.broken()) {
    if (script.one_in(2)) {
      sent.emplace_back(script.one_in(16) ? content(sent.size(), 20000) : script.noise());
      speaker.send(sent.back());
      from.listen();
      std::string bytes = std::exchange(from.heard, {});
      if (script.one_in(8)) {
        Envelope envelope;
        std::memcpy(&envelope, bytes.data(), sizeof envelope);
        to.say(script.forge(envelope));
        bytes.erase(0, sizeof envelope);
        honest = false;
      }
      if (script.one_in(16)) {
        script.alter(bytes);
        honest = false;
      }
      to.unsent += bytes;
    }
    to.send_some(script);
    if (script.one_in(64)) to.socket = {};

    for (const std::string& message : hearer.pump()) {
      require(received < sent.size() && message == sent[received++],
              "messages arrive once, in order and unaltered");
      reached(message.empty() ? "heartbeat" : message.size() < 20000 ? "message" : "long message");
    }
    if (hearer.broken()) reached(to.socket ? "damage" : "hang-up");
    require(!hearer.broken() || !honest || !to.socket, "a sound connection is kept");
  }
}

}  // namespace ring::fuzz
