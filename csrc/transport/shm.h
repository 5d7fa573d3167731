// A link within one host: slots in shared memory. A socket beside them wakes a sleeping end, and
// closes when the peer dies.
#pragma once

#include <memory>

#include "link.h"
#include "transport/system.h"

namespace ring {

std::size_t shm_link_bytes(const Geometry& geometry);

std::unique_ptr<Sender> make_shm_sender(Member peer, Socket bell, std::shared_ptr<Mapping> memory,
                                        const Geometry& geometry);
std::unique_ptr<Receiver> make_shm_receiver(Member peer, Socket bell,
                                            std::shared_ptr<Mapping> memory,
                                            const Geometry& geometry);

}  // namespace ring
