#include "collectives/request.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "kernels/kernels.h"

namespace ring {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

std::size_t total_bytes(const std::vector<Span>& spans, std::size_t element) {
  std::size_t total = 0;
  for (const Span span : spans) {
    require(span.size() % element == 0, "a span must hold whole elements");
    total += span.size();
  }
  return total;
}

bool overlap(std::vector<Span> spans) {
  std::erase_if(spans, [](Span span) { return span.empty(); });
  std::ranges::sort(spans, {}, [](Span span) { return span.data(); });
  const auto touch = [](Span a, Span b) { return a.data() + a.size() > b.data(); };
  return std::ranges::adjacent_find(spans, touch) != spans.end();
}

std::uint64_t digest(std::uint64_t so_far, std::size_t size) {
  return (so_far ^ size) * 0x9e3779b97f4a7c15 + (so_far >> 32) + 1;
}

void check_gradient(const Request& request, std::size_t count) {
  const Gradient& gradient = *request.gradient;
  require(request.operation == Operation::AllReduce && request.dtype <= DType::Float16 &&
              (request.reduction == Reduction::Sum || request.reduction == Reduction::Avg),
          "gradients must be floating-point, and summed or averaged by an all-reduce");
  require(gradient.compression <= Compression::Int4, "there is no such compression");
  require(gradient.residual.empty() || gradient.residual.size() == count * sizeof(float),
          "the residual must hold one float32 for each element of the gradients");
  const auto shares = [&](Span span) { return overlap({span, gradient.residual}); };
  require(gradient.residual.empty() || std::ranges::none_of(request.output, shares),
          "the residual must not share memory with the gradients");
}

}  // namespace

bool depends_on(const Request& later, const Request& earlier) {
  std::vector<Span> spans = later.source();
  spans.insert(spans.end(), earlier.output.begin(), earlier.output.end());
  for (const Request* request : {&later, &earlier}) {
    if (request->gradient) spans.push_back(request->gradient->residual);
  }
  return overlap(std::move(spans));
}

Call check_request(const Request& request, int rank, int ranks) {
  using enum Operation;
  const Operation operation = request.operation;
  const auto n = static_cast<std::size_t>(ranks), self = static_cast<std::size_t>(rank);
  const std::size_t element = size_of(request.dtype);
  const std::size_t input = total_bytes(request.input, element);
  const std::size_t output = total_bytes(request.output, element);
  const bool has_root = operation == Reduce || operation == Broadcast || operation == Gather ||
                        operation == Scatter || operation == Send ||
                        (operation == Receive && request.root != kNoRank);
  if (has_root ? request.root < 0 || request.root >= ranks : request.root != kNoRank) {
    throw std::invalid_argument("rank " + std::to_string(request.root) +
                                " is not in this group of " + std::to_string(ranks));
  }
  require(request.purpose <= Purpose::Sparse, "there is no such purpose");
  require(request.output.size() < 2 || !overlap(request.output),
          "the output tensors of one call must not share memory");
  if (operation == AllReduce || operation == Reduce || operation == ReduceScatter) {
    Reducer(request.dtype, request.reduction, n);
  }

  Call call{.root = request.root,
            .operation = operation,
            .dtype = request.dtype,
            .reduction = request.reduction,
            .purpose = request.purpose};
  if (request.gradient) {
    check_gradient(request, output / element);
    call.reserved = static_cast<std::uint8_t>(request.gradient->compression);
  }
  const bool is_root = request.root == rank;
  std::size_t bytes = 0;
  std::uint64_t partition = 0;
  switch (operation) {
    case AllReduce:
    case Broadcast:
      bytes = output;
      for (const Span span : request.output) partition = digest(partition, span.size());
      break;
    case Reduce:
      bytes = input;
      require(!is_root || output == input, "the output must have the size of the input");
      break;
    case ReduceScatter:
    case AllGather:
    case Gather:
    case Scatter: {
      require(request.blocks.size() == n, "there must be one tensor for each rank of the group");
      for (const std::size_t block : request.blocks) {
        require(block % element == 0, "a block must hold whole elements");
        partition = digest(partition, block);
        bytes += block;
      }
      const bool gathers = operation == AllGather || operation == Gather;
      require((gathers ? input : output) == request.blocks[self],
              "this rank's tensor must have the size of its part of the whole");
      require((gathers ? output : input) == bytes || (has_root && !is_root),
              "the whole must have the size of all ranks' parts together");
      break;
    }
    case AllToAll:
      require(request.input.size() == n && request.output.size() == n,
              "all_to_all needs one input and one output for each rank of the group");
      require(request.input[self].size() == request.output[self].size(),
              "all_to_all must receive from this rank as much as it sends to it");
      break;
    case Send:
    case Receive:
      require(!is_root && ranks > 1, "a rank cannot send to itself or receive from itself");
      bytes = operation == Send ? input : output;
      call.root = request.tag;
      break;
    case Barrier: break;
  }
  call.count = bytes / element;
  call.partition = static_cast<std::uint32_t>(partition ^ (partition >> 32));
  return call;
}

}  // namespace ring
