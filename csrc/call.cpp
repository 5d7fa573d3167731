#include "call.h"

#include <array>

namespace ring {
namespace {

constexpr std::array kOperations{
    "all_reduce", "reduce",     "reduce_scatter", "all_gather", "broadcast", "gather",
    "scatter",    "all_to_all", "barrier",        "send",       "recv"};
constexpr std::array kReductions{"none", "sum",  "avg", "product", "min",
                                 "max",  "band", "bor", "bxor"};
constexpr std::array kCompressions{"none", "bf16", "fp16", "int8", "int4"};
constexpr std::array kPurposes{"none",        "message",        "roll_call", "set_up",
                               "device_call", "device_message", "sparse"};
constexpr std::array kPurposesInWords{"",
                                      "the strategy's own message to the other ranks",
                                      "the strategy's roll call after an exception",
                                      "the group's set-up",
                                      "the start of a collective on device tensors",
                                      "a device tensor",
                                      "all_reduce(a sparse tensor)"};
constexpr std::array kDTypes{"float32", "float64", "bfloat16", "float16", "int8",
                             "int16",   "int32",   "int64",    "uint8",   "uint16",
                             "uint32",  "uint64",  "bool",     "bytes"};
constexpr std::array<std::size_t, kDTypes.size()> kSizes{4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1};

template <class Names, class Enum>
std::string lookup(const Names& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

std::size_t size_of(DType dtype) { return kSizes.at(static_cast<std::size_t>(dtype)); }
std::string name_of(DType dtype) { return lookup(kDTypes, dtype); }
std::string name_of(Reduction reduction) { return lookup(kReductions, reduction); }
std::string name_of(Compression compression) { return lookup(kCompressions, compression); }
std::string name_of(Purpose purpose) { return lookup(kPurposes, purpose); }

std::string describe(const Call& call) {
  std::string text = lookup(kOperations, call.operation) + "(";
  if (call.purpose != Purpose::None) {
    const std::string words = lookup(kPurposesInWords, call.purpose);
    return call.is_message() ? text + "tag " + std::to_string(call.root) + ", " + words + ")"
                             : words;
  }
  if (call.operation == Operation::Barrier) return text + ")";
  if (call.is_message()) {
    text += "tag " + std::to_string(call.root) + ", ";
  } else if (call.root != kNoRank) {
    text += "root " + std::to_string(call.root) + ", ";
  }
  if (call.reduction != Reduction::None) text += name_of(call.reduction) + ", ";
  text += name_of(call.dtype);
  // The parts of an all-to-all differ by pair, so its opening header has no count.
  if (call.operation == Operation::AllToAll && call.count == 0) return text + ")";
  text += " x " + std::to_string(call.count);
  if (call.compression() != Compression::None) text += ", as " + name_of(call.compression());
  return text + ")";
}

std::string hidden_difference(const Call& call) {
  return call.purpose == Purpose::None ? ", split into tensors of other sizes"
                                       : ", of another length";
}

}  // namespace ring
