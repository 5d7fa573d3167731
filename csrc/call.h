// The header that describes a call. Every piece on every link carries one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

namespace ring {

enum class Operation : std::uint8_t {
  AllReduce,
  Reduce,
  ReduceScatter,
  AllGather,
  Broadcast,
  Gather,
  Scatter,
  AllToAll,
  Barrier,
  Send,
  Receive,
};

// Bytes stands for element types that can be moved but not reduced.
enum class DType : std::uint8_t {
  Float32,
  Float64,
  BFloat16,
  Float16,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Bool,
  Bytes,
};

enum class Reduction : std::uint8_t { None, Sum, Avg, Product, Min, Max, And, Or, Xor };

// How a gradient's elements are written on a TCP link.
enum class Compression : std::uint8_t { None, BFloat16, Float16, Int8, Int4 };

// Whether what the format drops is kept, and added to the next call.
constexpr bool carries_error(Compression format) {
  return format == Compression::Int8 || format == Compression::Int4;
}

// Why this package, and not its user, makes a call. Calls of different purposes never match.
enum class Purpose : std::uint8_t {
  None,
  Message,
  RollCall,
  SetUp,
  DeviceCall,
  DeviceMessage,
  Sparse
};

inline constexpr int kNoRank = -1;

struct Call {
  std::uint64_t sequence = 0;
  std::uint64_t count = 0;      // elements
  std::uint32_t partition = 0;  // digest of how the elements divide into tensors or blocks
  std::int32_t root = kNoRank;  // the tag, for Send and Receive
  Operation operation = Operation::Barrier;
  DType dtype = DType::Bytes;
  Reduction reduction = Reduction::None;
  Purpose purpose = Purpose::None;
  std::uint8_t reserved = 0;  // an all-reduce's Compression; the kind of a piece of mail
  std::array<std::uint8_t, 3> padding{};

  Compression compression() const {
    return operation == Operation::AllReduce ? Compression{reserved} : Compression::None;
  }
  bool is_message() const {
    return operation == Operation::Send || operation == Operation::Receive;
  }
  bool operator==(const Call&) const = default;
};
static_assert(std::has_unique_object_representations_v<Call>, "padding would reach the wire");

std::size_t size_of(DType dtype);
std::string name_of(DType dtype);
std::string name_of(Reduction reduction);
std::string name_of(Compression compression);
std::string name_of(Purpose purpose);

// As in "all_reduce(sum, float32 x 1000)". Safe on a header that came from a peer.
std::string describe(const Call& call);
// For a call that differs from another though `describe` gives the same for both.
std::string hidden_difference(const Call& call);

}  // namespace ring
