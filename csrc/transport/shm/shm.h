// A link within one host: slots in shared memory. A socket beside them wakes a sleeping end.
#pragma once

#include <memory>

#include "transport/connect/connector.h"
#include "transport/link.h"

namespace ring {

std::size_t shm_link_bytes(const Geometry& geometry);

// The endpoint takes `memory` to the receiver.
std::unique_ptr<Sender> make_shm_sender(Member peer, std::shared_ptr<Endpoint> endpoint,
                                        std::shared_ptr<Mapping> memory, const Geometry& geometry);
// Maps the memory that the endpoint brings, unless it is given a mapping.
std::unique_ptr<Receiver> make_shm_receiver(Member peer, std::shared_ptr<Endpoint> endpoint,
                                            const Geometry& geometry,
                                            std::shared_ptr<Mapping> memory = nullptr);

}  // namespace ring
