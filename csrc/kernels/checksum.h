// The checksum of a TCP piece: CRC32C of each third, then of the three results. The instruction
// takes three cycles, so three independent chains run three times as fast as one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ring {
namespace {

// Crc::step(crc, word) advances a CRC32C by eight little-endian bytes.
template <class Crc>
std::uint32_t checksum(const std::byte* data, std::size_t bytes, std::uint32_t seed) {
  const auto word = [data](std::size_t at, std::size_t length = 8) {
    std::uint64_t value = 0;
    __builtin_memcpy(&value, data + at, length);
    return value;
  };
  const std::size_t third = bytes / 24 * 8;
  std::uint64_t a = ~seed, b = a, c = a;
  const auto step = [&](std::size_t at) {
    a = Crc::step(a, word(at));
    b = Crc::step(b, word(third + at));
    c = Crc::step(c, word(2 * third + at));
  };
  // A borrowed piece comes from main memory, and this is the first pass to read it.
  constexpr std::size_t kLine = 64, kAhead = 1024;
  std::size_t line = 0;
  for (; line + kAhead < third; line += kLine) {
    for (std::size_t chain = 0; chain < 3; ++chain) {
      __builtin_prefetch(data + chain * third + line + kAhead);
    }
    for (std::size_t at = 0; at < kLine; at += 8) step(line + at);
  }
  for (std::size_t at = line; at < third; at += 8) step(at);
  for (std::size_t at = 3 * third; at < bytes; at += 8) {
    c = Crc::step(c, word(at, bytes - at < 8 ? bytes - at : 8));
  }
  // A CRC is linear, so without the scrambling a bit flipped in one chain could cancel the same bit
  // flipped in the next. Odd factors lose nothing.
  b = static_cast<std::uint32_t>(b * 0x9e3779b1);
  c = static_cast<std::uint32_t>(c * 0x85ebca6b);
  return ~static_cast<std::uint32_t>(Crc::step(Crc::step(Crc::step(a, bytes), b), c));
}

}  // namespace
}  // namespace ring
