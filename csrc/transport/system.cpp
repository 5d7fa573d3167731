#include "transport/system.h"

#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach/vm_inherit.h>
#else
#include <linux/sockios.h>
#endif

#include <cerrno>
#include <cstring>
#include <mutex>
#include <set>
#include <stdexcept>
#include <system_error>
#include <tuple>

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

#ifdef __APPLE__

constexpr int kNoSigpipe = 0;  // see prepare

// There are no abstract names, so the socket is a file in the user's own temporary folder.
std::string local_path(const std::string& name) {
  char folder[sizeof(sockaddr_un::sun_path)] = {};
  check(confstr(_CS_DARWIN_USER_TEMP_DIR, folder, sizeof folder) > 0, "confstr");
  return folder + name;
}

int open_anonymous_memory() {
  std::uint64_t random;
  check(getentropy(&random, sizeof random) == 0, "getentropy");
  const std::string name = "/ring-" + std::to_string(random);
  const int fd = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (fd >= 0) shm_unlink(name.c_str());
  return fd;
}

void hide_from_children(void* memory, std::size_t bytes) {
  minherit(memory, bytes, VM_INHERIT_NONE);
}

bool bind_to_device(int fd, int family, const std::string& device) {
  const unsigned index = if_nametoindex(device.c_str());
  const bool v6 = family == AF_INET6;
  return index != 0 && setsockopt(fd, v6 ? IPPROTO_IPV6 : IPPROTO_IP,
                                  v6 ? IPV6_BOUND_IF : IP_BOUND_IF, &index, sizeof index) == 0;
}

bool is_same_user(int fd) {
  uid_t user;
  gid_t group;
  return getpeereid(fd, &user, &group) == 0 && user == geteuid();
}

constexpr int kKeepAliveAfter = TCP_KEEPALIVE;

std::optional<Socket::Flight> flight_of(int fd) {
  tcp_connection_info info{};
  socklen_t length = sizeof info;
  if (getsockopt(fd, IPPROTO_TCP, TCP_CONNECTION_INFO, &info, &length) != 0) return std::nullopt;
  return Socket::Flight{std::chrono::milliseconds(info.tcpi_srtt), info.tcpi_snd_sbbytes};
}

#else

constexpr int kNoSigpipe = MSG_NOSIGNAL;

// An abstract name, which leaves no file behind.
std::string local_path(const std::string& name) { return '\0' + name; }

int open_anonymous_memory() { return memfd_create("lightning-ring", MFD_CLOEXEC); }

void hide_from_children(void* memory, std::size_t bytes) { madvise(memory, bytes, MADV_DONTFORK); }

bool bind_to_device(int fd, int /*family*/, const std::string& device) {
  const auto length = static_cast<socklen_t>(device.size());
  return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device.c_str(), length) == 0;
}

bool is_same_user(int fd) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

constexpr int kKeepAliveAfter = TCP_KEEPIDLE;

std::optional<Socket::Flight> flight_of(int fd) {
  tcp_info info{};
  socklen_t length = sizeof info;
  int bytes = 0;
  if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0) return std::nullopt;
  if (ioctl(fd, SIOCOUTQ, &bytes) != 0) return std::nullopt;
  return Socket::Flight{std::chrono::microseconds(info.tcpi_rtt), static_cast<std::size_t>(bytes)};
}

#endif

Address local_address(const std::string& name) {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  const std::size_t length = local_path(name).copy(local.sun_path, sizeof local.sun_path - 1);
  Address address;
  std::memcpy(&address.storage, &local, sizeof local);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length);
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

// An option can fail only on a connection that has ended already, which its first use reports.
Descriptor prepare(Descriptor socket, bool tcp) {
  const int on = 1;
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  if (tcp) setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
#ifdef __APPLE__
  setsockopt(socket.get(), SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
  // A local socket holds 8 KiB, and would cut off the last report of a rank that exits.
  const int room = 256 * 1024;
  if (!tcp) setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  if (!tcp) setsockopt(socket.get(), SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
#endif
  return socket;
}

Descriptor open_socket(const Address& address) {
  const int family = address.storage.ss_family;
  return prepare({socket(family, SOCK_STREAM, 0), "socket"}, family != AF_UNIX);
}

Descriptor listen_at(Address address, const std::string& name) {
  Descriptor made = open_socket(address);
  check(bind(made.get(), address.get(), address.length) == 0, "cannot bind to " + name);
  check(listen(made.get(), SOMAXCONN) == 0, "cannot listen on " + name);
  return made;
}

// Zero if the connection is made or under way.
int start_connecting(const Descriptor& socket, Address address) {
  const bool made = connect(socket.get(), address.get(), address.length) == 0;
  return made || errno == EINPROGRESS ? 0 : errno;
}

constexpr int kClosedByPeer = -1;

struct alignas(cmsghdr) OneDescriptor {
  char bytes[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

Descriptor::Descriptor(int fd, const char* made_by) : fd_(fd) {
  check(fd >= 0, made_by);
  fcntl(fd, F_SETFD, FD_CLOEXEC);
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

Wakeup::Wakeup() {
  int ends[2] = {-1, -1};
  check(pipe(ends) == 0, "pipe");
  bell_ = {ends[0], "pipe"};
  rope_ = {ends[1], "pipe"};
  for (const int end : ends) fcntl(end, F_SETFL, O_NONBLOCK);
}

// A full pipe is ringing already.
void Wakeup::notify() const { std::ignore = ::write(rope_.get(), "", 1); }

void Wakeup::clear() const {
  char rings[1024];
  std::ignore = ::read(bell_.get(), rings, sizeof rings);
}

Descriptor make_shared_memory(std::size_t bytes) {
  Descriptor memory(open_anonymous_memory(), "cannot make shared memory");
  fchmod(memory.get(), 0600);
  check(ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0, "cannot size shared memory");
  return memory;
}

Mapping::Mapping(const Descriptor& memory, std::size_t bytes) : bytes_(bytes) {
  // Another thread has taken the room that was made for it.
  if (!memory) throw std::system_error(EMFILE, std::generic_category(), "recvmsg");
  struct stat status{};
  check(fstat(memory.get(), &status) == 0, "fstat");
  if (static_cast<std::size_t>(status.st_size) < bytes) {  // macOS rounds it up to whole pages
    throw std::runtime_error("a peer's shared memory has an unexpected size");
  }
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  check(mapped != MAP_FAILED, "cannot map shared memory");
  hide_from_children(mapped, bytes);
  data_ = static_cast<std::byte*>(mapped);
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void fill_at_random(std::span<std::uint8_t> bytes) {
  check(getentropy(bytes.data(), bytes.size()) == 0, "getentropy");
}

Listener Listener::local(const std::string& name) {
  return {listen_at(local_address(name), name), name};
}

Listener Listener::tcp(const std::string& address) {
  return {listen_at(tcp_address(address, 0), address), ""};
}

Listener Listener::adopt(int fd) { return {prepare({fd, "listener"}, true), ""}; }

Listener::~Listener() {
#ifdef __APPLE__
  if (descriptor_ && is_local()) unlink(local_path(name_).c_str());
#endif
}

int Listener::port() const {
  Address address;
  check(getsockname(fd(), address.get(), &address.length) == 0, "getsockname");
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in bound{};
  std::memcpy(&bound, &address.storage, sizeof bound);
  return ntohs(bound.sin_port);
}

// Any error but a shortage on this host belongs to the one connection.
Socket Listener::accept() const {
  pollfd watch{fd(), POLLIN, 0};
  if (poll(&watch, 1, 0) <= 0) return {};  // Linux reports a shortage even if nobody is waiting
  const int accepted = ::accept(fd(), nullptr, nullptr);
  const bool shortage = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
  if (accepted < 0 && !shortage) return {};
  return Socket(prepare({accepted, "accept"}, !is_local()));
}

Socket Socket::connect_local(const std::string& name) {
  const Address address = local_address(name);
  Socket made(open_socket(address));
  made.error_ = start_connecting(made.descriptor_, address);
  return made;
}

Socket Socket::connect_tcp(const std::string& address, int port, const std::string& device) {
  const Address target = tcp_address(address, port);
  Socket made(open_socket(target));
  const bool bound = device.empty() || bind_to_device(made.fd(), target.storage.ss_family, device);
  made.error_ = bound ? start_connecting(made.descriptor_, target) : errno;
  return made;
}

bool Socket::connected() {
  pollfd watch{fd(), POLLOUT, 0};
  if (ended() || poll(&watch, 1, 0) <= 0) return false;
  socklen_t length = sizeof error_;
  check(getsockopt(fd(), SOL_SOCKET, SO_ERROR, &error_, &length) == 0, "SO_ERROR");
  return !ended();
}

bool Socket::peer_is_same_user() const { return is_same_user(fd()); }

std::optional<Socket::Flight> Socket::flight() const { return flight_of(fd()); }

std::chrono::duration<double> Socket::round_trip() const {
  return flight().value_or(Flight{}).round_trip;
}

void Socket::keep_alive() {
  const int on = 1, seconds = 60;
  setsockopt(fd(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  setsockopt(fd(), IPPROTO_TCP, kKeepAliveAfter, &seconds, sizeof seconds);
}

bool Socket::refused() const { return error_ == ECONNREFUSED || error_ == ENOENT; }

std::string Socket::why_ended() const {
  if (error_ == kClosedByPeer) return "the connection was closed";
  return std::generic_category().message(error_);
}

std::size_t Socket::outcome(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno != EAGAIN && errno != EINTR && !ended()) error_ = errno;
  return 0;
}

std::size_t Socket::write(std::span<const iovec> parts, const Descriptor* passed) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = static_cast<decltype(message.msg_iovlen)>(parts.size());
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
  return outcome(sendmsg(fd(), &message, kNoSigpipe));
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
    // The kernel drops a descriptor for which there is no room, so that is made sure of first.
    std::ignore = Descriptor(dup(fd()), "recvmsg");
    iovec part{data, bytes};
    OneDescriptor control;
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.bytes;
    message.msg_controllen = CMSG_LEN(sizeof(int));  // the padding would admit a second one
    result = recvmsg(fd(), &message, 0);
    const cmsghdr* rights = result > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number;
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
      *passed = Descriptor(number, "recvmsg");
    }
  }
  if (result == 0 && !ended()) error_ = kClosedByPeer;
  return outcome(result);
}

}  // namespace ring
