// What the fuzz targets share. An input is a script for the other end of a connection, which seals
// what it forges: random bytes would never get past a checksum.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <string>
#include <string_view>

#include "transport/sealed.h"
#include "transport/system.h"

namespace ring::fuzz {

class Script {
 public:
  Script(const std::uint8_t* data, std::size_t size) : input_(data, size) {}

  bool goes_on() { return input_.remaining_bytes() > 0; }
  template <class T = std::size_t>
  T below(std::size_t limit) {
    return static_cast<T>(input_.ConsumeIntegralInRange<std::size_t>(0, limit - 1));
  }
  bool one_in(std::size_t times) { return below(times) == times - 1; }
  std::string noise() { return input_.ConsumeBytesAsString(below(100)); }

  // Overwrites a few bytes.
  void alter(std::span<char> bytes) {
    if (bytes.empty()) return;
    const std::size_t at = below(bytes.size());
    input_.ConsumeData(&bytes[at], std::min(1 + below(8), bytes.size() - at));
  }

  template <class Record>
  Record forge(Record record) {
    alter({reinterpret_cast<char*>(&record), sizeof record});
    return one_in(8) ? record : sealed(record);
  }

 private:
  FuzzedDataProvider input_;
};

// The script's end of a connection. What it says goes out in parts of any size.
class Remote {
 public:
  // Starts afresh, and returns the other end.
  Socket connect();

  template <class Record>
  void say(const Record& record) {
    unsent.append(reinterpret_cast<const char*>(&record), sizeof record);
  }
  void send_some(Script& script, const Descriptor* passed = nullptr);
  void listen();

  Socket socket;
  std::string unsent, heard;
};

// The bytes of a piece or message, which differ by its number.
std::string_view content(std::uint64_t number, std::size_t bytes);

// Prints each milestone once, so that a test can tell how deep a run got.
void reached(const std::string& milestone);
void require(bool holds, const char* claim);

void handshake(Script& script);
void frames(Script& script);
void acknowledgements(Script& script);
void gossip(Script& script);
void reports(Script& script);

}  // namespace ring::fuzz
