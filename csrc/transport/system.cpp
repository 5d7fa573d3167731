#include "transport/system.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <mutex>
#include <set>
#include <stdexcept>
#include <system_error>

namespace ring {
namespace {

void check(bool succeeded, const std::string& what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> fds;
  std::uint64_t generation = 0;
};

OpenDescriptors& open_descriptors() {
  // Never destroyed: descriptors may outlive static objects.
  static OpenDescriptors* const open = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); },
                   [] {
                     auto& inherited = open_descriptors();
                     for (const int fd : inherited.fds) close(fd);
                     inherited.fds.clear();
                     ++inherited.generation;
                     inherited.mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *open;
}

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

Address local_address(const std::string& name) {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  const std::size_t length = name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
  Address address;
  std::memcpy(&address.storage, &local, sizeof local);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

Address tcp_address(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;  // a name lookup would have no deadline
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw std::invalid_argument("'" + host + "' is not an IP address");
  }
  Address address;
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  address.length = found->ai_addrlen;
  freeaddrinfo(found);
  return address;
}

Descriptor open_socket(const Address& address) {
  const int family = address.storage.ss_family;
  Descriptor made(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
  if (family != AF_UNIX) {
    const int on = 1;  // accepted sockets inherit this
    check(setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
  }
  return made;
}

Descriptor listen_at(Address address, const std::string& name) {
  Descriptor made = open_socket(address);
  check(bind(made.get(), address.get(), address.length) == 0, "cannot bind to " + name);
  check(listen(made.get(), SOMAXCONN) == 0, "cannot listen on " + name);
  return made;
}

// Empty if the connection is made or under way.
std::string start_connecting(const Descriptor& socket, Address address) {
  if (connect(socket.get(), address.get(), address.length) == 0 || errno == EINPROGRESS) return {};
  return "cannot connect: " + std::generic_category().message(errno);
}

struct alignas(cmsghdr) OneDescriptor {
  char bytes[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

Descriptor::Descriptor(int fd, const char* made_by) : fd_(fd) {
  check(fd >= 0, made_by);
  auto& open = open_descriptors();
  const std::lock_guard lock(open.mutex);
  open.fds.insert(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  auto& open = open_descriptors();
  const std::lock_guard lock(open.mutex);
  if (open.fds.erase(fd_) != 0) close(fd_);
}

std::uint64_t fork_generation() { return open_descriptors().generation; }

Alarm::Alarm() : event_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "eventfd") {}
void Alarm::ring() const { eventfd_write(fd(), 1); }
void Alarm::clear() const {
  eventfd_t rings;
  eventfd_read(fd(), &rings);
}

Descriptor make_shared_memory(std::size_t bytes) {
  Descriptor memory(memfd_create("lightning-ring", MFD_CLOEXEC), "memfd_create");
  check(ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0, "cannot size shared memory");
  return memory;
}

Mapping::Mapping(const Descriptor& memory, std::size_t bytes) : bytes_(bytes) {
  struct stat status{};
  check(fstat(memory.get(), &status) == 0, "fstat");
  if (static_cast<std::size_t>(status.st_size) != bytes) {
    throw std::runtime_error("a peer's shared memory has an unexpected size");
  }
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  check(mapped != MAP_FAILED, "cannot map shared memory");
  madvise(mapped, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(mapped);
}

Mapping::~Mapping() { munmap(data_, bytes_); }

Socket Socket::listen_local(const std::string& name) {
  return Socket(listen_at(local_address(name), name));
}

Socket Socket::listen_tcp(const std::string& address) {
  return Socket(listen_at(tcp_address(address, 0), address));
}

Socket Socket::connect_local(const std::string& name) {
  const Address address = local_address(name);
  Socket made(open_socket(address));
  made.ended_ = start_connecting(made.descriptor_, address);
  return made;
}

Socket Socket::connect_tcp(const std::string& address, int port) {
  const Address target = tcp_address(address, port);
  Socket made(open_socket(target));
  made.ended_ = start_connecting(made.descriptor_, target);
  return made;
}

int Socket::port() const {
  Address address;
  check(getsockname(fd(), address.get(), &address.length) == 0, "getsockname");
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in bound{};
  std::memcpy(&bound, &address.storage, sizeof bound);
  return ntohs(bound.sin_port);
}

Socket Socket::accept() const {
  const int accepted = accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  return Socket(Descriptor(accepted, "accept"));
}

bool Socket::peer_is_same_user() const {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

std::size_t Socket::outcome(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno != EAGAIN && errno != EINTR && ended_.empty()) {
    ended_ = std::generic_category().message(errno);
  }
  return 0;
}

std::size_t Socket::write(std::span<const iovec> parts, const Descriptor* passed) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  OneDescriptor control;
  if (passed != nullptr) {
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control.bytes;
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = passed->get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  }
  return outcome(sendmsg(fd(), &message, MSG_NOSIGNAL));
}

std::size_t Socket::write(const void* data, std::size_t bytes, const Descriptor* passed) {
  const iovec part{const_cast<void*>(data), bytes};
  return write(std::span(&part, 1), passed);
}

std::size_t Socket::read(void* data, std::size_t bytes, Descriptor* passed) {
  ssize_t result;
  if (passed == nullptr) {
    result = recv(fd(), data, bytes, 0);
  } else {
    iovec part{data, bytes};
    OneDescriptor control;
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.bytes;
    message.msg_controllen = CMSG_LEN(sizeof(int));  // the padding would admit a second one
    result = recvmsg(fd(), &message, MSG_CMSG_CLOEXEC);
    const cmsghdr* rights = result > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number;
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
      *passed = Descriptor(number, "recvmsg");
    }
  }
  if (result == 0 && ended_.empty()) ended_ = "it closed the connection";
  return outcome(result);
}

}  // namespace ring
