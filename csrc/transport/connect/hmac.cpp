#include "transport/connect/hmac.h"

#ifdef __APPLE__
#include <CommonCrypto/CommonHMAC.h>
#else
#include <dlfcn.h>
#endif

#include <stdexcept>

#include "transport/system.h"

namespace ring {

#ifdef __APPLE__

Digest hmac(std::string_view key, std::span<const std::uint8_t> message) {
  Digest digest{};
  CCHmac(kCCHmacAlgSHA256, key.data(), key.size(), message.data(), message.size(), digest.data());
  return digest;
}

#else

namespace {

template <class Function>
Function* crypto_function(const char* name) {
  void* library = dlopen("libcrypto.so.3", RTLD_NOW);
  if (!library) library = dlopen("libcrypto.so.1.1", RTLD_NOW);
  void* const found = library ? dlsym(library, name) : nullptr;
  if (!found) {
    const Wakeup spare;  // throws if the library could not be opened for want of a descriptor
    throw std::runtime_error(
        "LIGHTNING_RING_SECRET needs OpenSSL's libcrypto, version 3 or 1.1, which is not "
        "installed");
  }
  return reinterpret_cast<Function*>(found);
}

}  // namespace

Digest hmac(std::string_view key, std::span<const std::uint8_t> message) {
  static const void* const sha256 = crypto_function<const void*()>("EVP_sha256")();
  static const auto compute = crypto_function<void*(const void*, const void*, int, const void*,
                                                    std::size_t, void*, unsigned*)>("HMAC");
  Digest digest{};
  if (!compute(sha256, key.data(), static_cast<int>(key.size()), message.data(), message.size(),
               digest.data(), nullptr)) {
    throw std::runtime_error("OpenSSL could not compute an HMAC");
  }
  return digest;
}

#endif

bool same_bytes(std::span<const std::uint8_t> a, std::span<const std::uint8_t> b) {
  volatile int difference = a.size() != b.size();
  for (std::size_t index = 0; index < a.size() && index < b.size(); ++index) {
    difference = difference | (a[index] ^ b[index]);
  }
  return difference == 0;
}

}  // namespace ring
