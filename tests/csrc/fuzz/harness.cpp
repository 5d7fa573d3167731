#include "harness.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include "kernels/checksum.h"

namespace ring {

// The kernels would double the time to build, and the parsers need only some checksum.
const KernelSet& best_kernels() {
  struct Mixer {
    static std::uint64_t step(std::uint64_t state, std::uint64_t word) {
      const std::uint64_t mixed = (state ^ word) * 0x9e3779b97f4a7c15;
      return mixed ^ (mixed >> 32);
    }
  };
  static const KernelSet set{"fuzz", nullptr, nullptr, nullptr, nullptr, &checksum<Mixer>, {}};
  return set;
}

namespace fuzz {

Socket Remote::connect() {
  static const std::string name = "ring-fuzz-" + std::to_string(std::random_device()());
  static const Listener listener = Listener::local(name);
  *this = {Socket::connect_local(name), {}, {}};
  return listener.accept();
}

void Remote::send_some(Script& script, const Descriptor* passed) {
  if (!socket || unsent.empty()) return;
  const std::size_t bytes = script.one_in(4) ? script.below(unsent.size()) : unsent.size();
  unsent.erase(0, socket.write(unsent.data(), bytes, passed));
}

void Remote::listen() {
  char buffer[4096];
  while (const std::size_t bytes = socket ? socket.read(buffer, sizeof buffer) : 0) {
    heard.append(buffer, bytes);
  }
}

std::string_view content(std::uint64_t number, std::size_t bytes) {
  static const std::string all = [] {
    std::string text(1 << 17, 0);
    std::minstd_rand random;
    for (char& letter : text) letter = static_cast<char>(random());
    return text;
  }();
  return std::string_view(all).substr(number % 1024, bytes);
}

void reached(const std::string& milestone) {
  static std::set<std::string> seen;
  if (seen.insert(milestone).second) std::fprintf(stderr, "reached: %s\n", milestone.c_str());
}

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "does not hold: %s\n", claim);
  std::abort();
}

}  // namespace fuzz
}  // namespace ring

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace ring::fuzz;
  static const auto target = [] {
    const std::map<std::string, void (*)(Script&)> targets{{"handshake", handshake},
                                                           {"frames", frames},
                                                           {"acknowledgements", acknowledgements},
                                                           {"gossip", gossip},
                                                           {"reports", reports}};
    const char* const name = std::getenv("FUZZ_TARGET");
    require(name && targets.contains(name), "FUZZ_TARGET names a target");
    return targets.at(name);
  }();
  Script script(data, size);
  target(script);
  return 0;
}
