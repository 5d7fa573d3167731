// Descriptors, sockets and shared memory: the calls into the operating system. All sockets are
// non-blocking. Failures of this host throw std::system_error.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace ring {

// Owns a descriptor. A forked child loses it at once: a DataLoader worker that kept a socket
// open would hide its parent's death from the peers.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(int fd, const char* made_by);  // throws if fd is negative
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Changes in a forked child, where objects made by the parent must not be used or destroyed.
std::uint64_t fork_generation();

// Lets one thread end another's poll.
class Alarm {
 public:
  Alarm();
  int fd() const { return event_.get(); }
  void ring() const;
  void clear() const;

 private:
  Descriptor event_;
};

Descriptor make_shared_memory(std::size_t bytes);

class Mapping {
 public:
  Mapping(const Descriptor& memory, std::size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
};

class Socket {
 public:
  Socket() = default;

  // Local sockets have abstract names, which leave no file behind.
  static Socket listen_local(const std::string& name);
  static Socket connect_local(const std::string& name);
  static Socket listen_tcp(const std::string& address);
  static Socket connect_tcp(const std::string& address, int port);

  int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  int port() const;

  Socket accept() const;  // an empty socket when nobody is waiting
  bool peer_is_same_user() const;

  // These return the bytes moved: 0 when the socket would block, or has ended.
  std::size_t write(std::span<const iovec> parts, const Descriptor* passed = nullptr);
  std::size_t write(const void* data, std::size_t bytes, const Descriptor* passed = nullptr);
  std::size_t read(void* data, std::size_t bytes, Descriptor* passed = nullptr);

  // Why the connection has ended, or empty.
  const std::string& ended() const { return ended_; }

 private:
  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}
  std::size_t outcome(ssize_t result);

  Descriptor descriptor_;
  std::string ended_;
};

}  // namespace ring
