// Descriptors, sockets and shared memory: the calls into the operating system. All sockets are
// non-blocking. Failures of this host throw std::system_error.
#pragma once

#include <sys/uio.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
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
class Wakeup {
 public:
  Wakeup();
  int fd() const { return bell_.get(); }
  void notify() const;
  void clear() const;

 private:
  Descriptor bell_;
  Descriptor rope_;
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

  static Socket connect_local(const std::string& name);
  // Leaves by `device`, if one is named, whatever the routing table says.
  static Socket connect_tcp(const std::string& address, int port, const std::string& device = {});

  int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

  // False while a connection is under way, and if it has failed.
  bool connected();
  bool peer_is_same_user() const;

  // These return the bytes moved: 0 when the socket would block, or has ended. What arrived before
  // the end can still be read. With `passed`, a read throws if no descriptor is free.
  std::size_t write(std::span<const iovec> parts, const Descriptor* passed = nullptr);
  std::size_t write(const void* data, std::size_t bytes, const Descriptor* passed = nullptr);
  std::size_t read(void* data, std::size_t bytes, Descriptor* passed = nullptr);

  // The kernel's view of a TCP connection. A local socket has none.
  struct Flight {
    std::chrono::duration<double> round_trip;  // smoothed, and with the time spent in queues
    std::size_t unacknowledged;                // bytes written that the other host may lack
  };
  std::optional<Flight> flight() const;
  std::chrono::duration<double> round_trip() const;

  // Keeps a NAT from forgetting a TCP connection that carries nothing.
  void keep_alive();

  bool ended() const { return error_ != 0; }
  bool refused() const;  // the host answered that nobody listens there
  std::string why_ended() const;

 private:
  friend class Listener;

  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}
  std::size_t outcome(ssize_t result);

  Descriptor descriptor_;
  int error_ = 0;
};

class Listener {
 public:
  static Listener local(const std::string& name);
  static Listener tcp(const std::string& address);
  // Takes over a TCP socket that is already listening.
  static Listener adopt(int fd);

  Listener(Listener&&) = default;
  Listener& operator=(Listener&&) = delete;
  ~Listener();

  int fd() const { return descriptor_.get(); }
  bool is_local() const { return !name_.empty(); }
  int port() const;
  Socket accept() const;  // an empty socket when nobody is waiting

 private:
  Listener(Descriptor descriptor, std::string name)
      : descriptor_(std::move(descriptor)), name_(std::move(name)) {}

  Descriptor descriptor_;
  std::string name_;
};

void fill_at_random(std::span<std::uint8_t> bytes);

}  // namespace ring
