// HMAC-SHA256 from the system's library: CommonCrypto on macOS, or OpenSSL. That is loaded on first
// use, so only a job with a secret needs it, and building needs no headers.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace ring {

using Digest = std::array<std::uint8_t, 32>;

// Throws std::runtime_error if the library is missing.
Digest hmac(std::string_view key, std::span<const std::uint8_t> message);

// Takes the same time wherever they differ.
bool same_bytes(std::span<const std::uint8_t> a, std::span<const std::uint8_t> b);

}  // namespace ring
