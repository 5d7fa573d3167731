// A link over TCP, with one connection a cable. Pieces are numbered and checksummed, and the sender
// keeps each until the receiver has it. A connection that fails, falls silent or alters bytes is
// dropped and dialled again, and what it held is sent again, by another cable if there is one.
// Silence may be only a deep queue, so with no better cable a connection is kept until a new one
// has overtaken it. The sender decides that, and the receiver follows its bytes.
#pragma once

#include <functional>
#include <memory>

#include "transport/connect/connector.h"
#include "transport/link.h"

namespace ring {

struct TcpPolicy {
  Member self;
  Seconds peer_timeout{30};
  Seconds stall{2.5};  // for an answer that is owed, besides the round trips
  std::function<void(const Member& peer, const std::string& text)> warn = [](auto&, auto&) {};
};

// Beyond peer_timeout: a link that is mended just in time still needs a moment to be found.
inline constexpr Seconds kToRedial(1);

std::unique_ptr<Sender> make_tcp_sender(const Route& route, std::shared_ptr<Endpoint> endpoint,
                                        const Geometry& geometry, TcpPolicy policy);
std::unique_ptr<Receiver> make_tcp_receiver(Member peer, std::shared_ptr<Endpoint> endpoint,
                                            const Geometry& geometry);

}  // namespace ring
