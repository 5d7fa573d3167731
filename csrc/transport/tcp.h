// A link over one TCP connection. Pieces are numbered and checksummed, and the sender keeps each
// until the receiver has acknowledged it.
#pragma once

#include <memory>
#include <span>

#include "link.h"
#include "transport/system.h"

namespace ring {

// `greeting` goes out ahead of the first piece, once the connection is up.
std::unique_ptr<Sender> make_tcp_sender(Member peer, Socket socket,
                                        std::span<const std::byte> greeting,
                                        const Geometry& geometry);
std::unique_ptr<Receiver> make_tcp_receiver(Member peer, Socket socket, const Geometry& geometry);

}  // namespace ring
