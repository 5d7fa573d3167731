// Records that cross a socket as they lie in memory, with a checksum as their last field.
#pragma once

#include <bit>
#include <cstddef>
#include <type_traits>

#include "kernels/kernels.h"

namespace ring {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

template <class Record>
std::uint32_t seal_of(const Record& record) {
  static_assert(std::has_unique_object_representations_v<Record>, "padding would reach the wire");
  static_assert(offsetof(Record, checksum) + sizeof record.checksum == sizeof record);
  return best_kernels().checksum(reinterpret_cast<const std::byte*>(&record),
                                 offsetof(Record, checksum), sizeof record);
}

template <class Record>
Record sealed(Record record) {
  record.checksum = seal_of(record);
  return record;
}

template <class Record>
bool intact(const Record& record) {
  return record.checksum == seal_of(record);
}

}  // namespace ring
