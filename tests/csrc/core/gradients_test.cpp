// Compressed and hierarchical all-reduces, and their findings, against sums in double precision.
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "ranks.h"

namespace ring::test::gradients {
namespace {

using enum Compression;
using Floats = std::vector<float>;
using ByRank = std::vector<Floats>;

constexpr Compression kFormats[] = {None, BFloat16, Float16, Int8, Int4};
constexpr float kInf = INFINITY;

// Pieces of less than a codec's block, and of several tiles.
constexpr Geometry kTiny{64, 2, 96}, kRoomy{10'000, 4, 96};

struct Case {
  const char* name;
  Shape shape;
  std::size_t count = 203;

  bool has_tcp() const { return std::ranges::max(shape.machines) > 0; }
};

Shape on_machines(std::vector<int> machines, Hosts hosts, Geometry geometry = kTiny,
                  std::size_t lanes = 1) {
  return {Transport::Tcp, machines.size(), lanes, geometry, kPatienceSeconds, hosts, machines};
}

Shape with_shortcuts(Shape shape) {
  shape.shortcut_bytes = 1 << 20;
  return shape;
}

void each_case(const std::function<void(const Case&, Group&)>& body) {
  const Case cases[] = {
      {"shm", on_machines({0, 0, 0}, {})},
      {"tcp", on_machines({0, 1, 2}, {}, kRoomy), 20'011},
      {"two lanes", on_machines({0, 1, 2}, {}, kTiny, 2)},
      {"mixed", on_machines({0, 0, 1, 2}, {}, kTiny, 2)},
      {"2 + 2", on_machines({0, 0, 1, 1}, {{0, 1}, {2, 3}}, kRoomy), 20'011},
      {"shortcuts", with_shortcuts(on_machines({0, 1, 2, 3}, {}))},
      {"2 + 1, shortcuts", with_shortcuts(on_machines({0, 1, 1}, {{2, 1}, {0}}))},
      {"1 + 3 + 1", on_machines({0, 1, 0, 2, 0}, {{3}, {2, 4, 0}, {1}})},
  };
  for (const Case& each : cases) {
    scenario(each.name);
    Group group(each.shape);
    body(each, group);
  }
}

// Both signs, and magnitudes that grow along the tensor.
ByRank inputs(std::size_t ranks, std::size_t count) {
  ByRank all(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    for (const std::int32_t value : values_of(rank, count)) {
      const int power = static_cast<int>(all[rank].size() / 256) - 40;
      all[rank].push_back(std::ldexp(static_cast<float>(value % 4001 - 2000) / 7, power));
    }
  }
  return all;
}

constexpr std::size_t kRun = 37;  // elements in a span

Request averaging(Floats& values, Compression format, Span residual = {}) {
  Request request{Operation::AllReduce, DType::Float32, Reduction::Avg};
  for (std::size_t at = 0; at < values.size(); at += kRun) {
    const auto run = std::span(values).subspan(at, std::min(kRun, values.size() - at));
    request.output.push_back(std::as_writable_bytes(run));
  }
  request.gradient = {format, residual};
  return request;
}

struct Outcome {
  Floats mean;
  std::map<int, std::size_t> culprits;  // and the first span of each
};

// Checks that all ranks have the same bits.
Outcome average(Group& group, ByRank data, Compression format, ByRank* residuals = nullptr) {
  std::vector<std::shared_ptr<Work>> works;
  for (std::size_t rank = 0; rank < data.size(); ++rank) {
    const Span residual =
        residuals ? std::as_writable_bytes(std::span((*residuals)[rank])) : Span();
    works.push_back(group.start(rank, averaging(data[rank], format, residual)));
  }
  for (std::size_t rank = 0; rank < data.size(); ++rank) group.finish(rank, works[rank]);
  Outcome outcome{data[0], {}};
  for (std::size_t rank = 0; rank < data.size(); ++rank) {
    CHECK(data[0].empty() || !std::memcmp(data[rank].data(), data[0].data(), 4 * data[0].size()));
    for (const auto [culprit, byte] : works[rank]->findings()) {
      std::size_t& first = outcome.culprits.try_emplace(culprit, SIZE_MAX).first->second;
      first = std::min(first, byte / 4 / kRun);
    }
  }
  return outcome;
}

// The mean, and how far from it a result may lie. Each rank encodes an element once at most, and
// what it encodes is no larger than the sum of all ranks' magnitudes, and for int4 the errors so
// far.
struct Expected {
  std::vector<double> mean, bound;

  Expected(const ByRank& data, Compression format) : mean(data[0].size()), bound(mean) {
    std::vector<double> total(mean);
    for (const Floats& terms : data) {
      for (std::size_t at = 0; at < mean.size(); ++at) {
        mean[at] += terms[at] / static_cast<double>(data.size());
        total[at] += std::abs(terms[at]);
      }
    }
    // A block that holds an element lies within its own group of as many, and the two beside it.
    std::vector<double> peaks(mean.size() / kCodecBlock + 3);
    for (std::size_t at = 0; at < mean.size(); ++at) {
      for (const std::size_t near : {0u, 1u, 2u}) {
        double& peak = peaks[at / kCodecBlock + near];
        peak = std::max(peak, total[at]);
      }
    }
    for (std::size_t at = 0; at < mean.size(); ++at) {
      const double peak = peaks[at / kCodecBlock + 1];
      const double bounds[] = {
          0, total[at] * 0x1p-8, total[at] * 0x1p-11 + peak * 0x1p-39, peak / 254,
          peak / 14 * std::pow(15.0 / 14, static_cast<double>(data.size() - 1))};
      bound[at] = bounds[static_cast<int>(format)] + total[at] * 0x1p-23;
    }
  }

  bool holds(std::size_t at, double value) const { return std::abs(value - mean[at]) <= bound[at]; }
};

TEST("an average is within its bound, and compressed only where there is TCP") {
  each_case([](const Case& each, Group& group) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{2}, std::size_t{33}, each.count}) {
      const ByRank data = inputs(each.shape.ranks, count);
      const Floats plain = average(group, data, None).mean;
      for (const Compression format : kFormats) {
        scenario(each.name + (" " + name_of(format)) + field("count", count));
        const auto [mean, culprits] = average(group, data, format);
        const Expected expected(data, format);
        for (std::size_t at = 0; at < count; ++at) CHECK(expected.holds(at, mean[at]));
        CHECK(culprits.empty());
        // Integers are exact for a block of one element.
        if (count > 2) CHECK((mean != plain) == (each.has_tcp() && format != None));
      }
    }
  });
}

TEST("16-bit gradients take integers, and no format that is as wide as they are") {
  each_case([](const Case& each, Group& group) {
    const std::size_t ranks = each.shape.ranks, count = 203;
    const Codecs& codecs = kPortableKernels.codecs;
    for (const DType dtype : {DType::BFloat16, DType::Float16}) {
      // Exact in both dtypes, with sums beyond float16. The last rank has an Inf.
      ByRank data(ranks, Floats(count));
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        std::ranges::transform(values_of(rank, count), data[rank].begin(),
                               [](auto value) { return static_cast<float>(value % 250 * 256); });
      }
      const Expected int8(data, Int8), int4(data, Int4), exact(data, None);
      data.back().back() = kInf;
      std::vector<Floats> means;
      for (const Compression format : kFormats) {
        scenario(each.name + (" " + name_of(dtype)) + " as " + name_of(format));
        std::vector narrow(ranks, std::vector<std::byte>(2 * count));
        std::vector<std::shared_ptr<Work>> works;
        for (std::size_t rank = 0; rank < ranks; ++rank) {
          codecs.narrow(dtype, data[rank].data(), narrow[rank].data(), count);
          Request request{Operation::AllReduce, dtype, Reduction::Avg};
          request.output = {Span(narrow[rank]).first(14), Span(narrow[rank]).subspan(14)};
          request.gradient = {format};
          works.push_back(group.start(rank, request));
        }
        for (std::size_t rank = 0; rank < ranks; ++rank) group.finish(rank, works[rank]);
        std::set<int> culprits{kNoRank};
        for (std::size_t rank = 0; rank < ranks; ++rank) {
          CHECK(narrow[rank] == narrow[0]);
          for (const Finding& finding : works[rank]->findings()) culprits.insert(finding.rank);
        }
        CHECK(culprits == std::set{kNoRank, static_cast<int>(ranks) - 1});
        Floats& mean = means.emplace_back(count);
        codecs.widen(dtype, narrow[0].data(), mean.data(), count);
        CHECK(mean.back() == kInf);
        for (std::size_t at = 0; at + 1 < count; ++at) {
          const double rounding = exact.mean[at] * static_cast<double>(ranks) * 0x1p-8;
          const double bound = (format == Int8   ? int8
                                : format == Int4 ? int4
                                                 : exact)
                                   .bound[at] +
                               rounding;
          CHECK(std::abs(mean[at] - exact.mean[at]) <= bound);
        }
        CHECK((mean != means[0]) == (format >= Int8 && each.has_tcp()));
      }
    }
  });
}

TEST("what integers drop is in the residuals, and is sent with the next call") {
  each_case([](const Case& each, Group& group) {
    const std::size_t ranks = each.shape.ranks, count = 301;
    const ByRank data = inputs(ranks, count);
    const Expected exact(data, None);
    ByRank residuals(ranks, Floats(count));
    std::vector<double> owed(count);
    for (int step = 1; step <= 6; ++step) {
      const Floats mean = average(group, data, step % 2 ? Int8 : Int4, &residuals).mean;
      for (std::size_t at = 0; at < count; ++at) {
        owed[at] += exact.mean[at] - mean[at];
        double kept = 0;
        for (const Floats& residual : residuals) kept += residual[at] / static_cast<double>(ranks);
        CHECK(std::abs(owed[at] - kept) <= 4 * step * exact.bound[at]);
      }
    }
  });
}

TEST("Inf and NaN survive, and every rank that had one is named and no other") {
  each_case([](const Case& each, Group& group) {
    const std::size_t ranks = each.shape.ranks;
    const float bad[] = {kInf, -kInf, NAN};
    std::size_t turn = 0;
    for (const std::size_t count : {5u, 151u}) {
      for (const Compression format : kFormats) {
        // Each rank alone, then all ranks.
        for (std::size_t guilty = 0; guilty <= ranks; ++guilty) {
          scenario(each.name + (" " + name_of(format)) + field("count", count) +
                   field("guilty", guilty));
          ByRank data = inputs(ranks, count), residuals(ranks, Floats(count));
          std::map<int, std::size_t> spoiled;
          const std::size_t first = ++turn * 41 % count;
          for (std::size_t rank = 0; rank < ranks; ++rank) {
            if (rank != guilty && guilty != ranks) continue;
            data[rank][first] = bad[(turn + rank) % 3];
            if (turn % 3 == 0) data[rank].back() = bad[turn % 2];
            spoiled[static_cast<int>(rank)] = first / kRun;
          }
          auto [mean, culprits] = average(group, data, format, &residuals);
          culprits.erase(kNoRank);
          CHECK(culprits == spoiled);
          const Expected expected(data, format);
          for (std::size_t at = 0; at < count; ++at) {
            CHECK(std::isnan(mean[at]) == std::isnan(expected.mean[at]));
            CHECK(std::isinf(expected.mean[at]) ? mean[at] == expected.mean[at]
                                                : !std::isinf(mean[at]));
            for (const Floats& residual : residuals) CHECK(std::isfinite(residual[at]));
          }
        }
      }
    }
  });
}

TEST("a sum that overflows is found, and blamed on no rank") {
  each_case([](const Case& each, Group& group) {
    ByRank data = inputs(each.shape.ranks, 100);
    for (Floats& terms : data) terms[80] = 3e38f;
    for (const Compression format : kFormats) {
      const auto [mean, culprits] = average(group, data, format);
      CHECK(mean[80] == kInf);
      CHECK(culprits == std::map<int, std::size_t>{{kNoRank, 80 / kRun}});
    }
  });
}

TEST("a hierarchy sums exactly, and a rank may exit as soon as it is done") {
  const Shape shapes[] = {on_machines({0, 0, 1}, {{0, 1}, {2}}),
                          on_machines({0, 1, 0, 1, 2, 0}, {{4}, {5, 0, 2}, {1, 3}}, {64, 5, 0}),
                          on_machines({0, 1, 2, 3}, {{1, 0}, {2, 3}}),  // TCP within hosts too
                          on_machines({0, 0, 0}, {{2, 0, 1}})};
  for (const Shape& shape : shapes) {
    scenario(field("ranks", shape.ranks) + field("hosts", shape.hosts.size()));
    Group group(shape);
    in_threads(shape.ranks, [&](std::size_t rank) {
      for (const std::size_t count : {0u, 1u, 2u, 17u, 32u, 49u, 97u, 500u}) {
        Tensor data(values_of(rank, count), count % 2 ? kRun : SIZE_MAX);
        Values expected(count);
        for (std::size_t other = 0; other < shape.ranks; ++other) {
          const Values terms = values_of(other, count);
          for (std::size_t at = 0; at < count; ++at) expected[at] += terms[at];
        }
        group.call(rank, all_reduce(data));
        if (count == 500) group[rank].close();
        CHECK(data.values() == expected);
      }
    });
  }
}

// All that a few calls of each kind leave behind on each rank.
std::vector<ByRank> trail_of(const Shape& shape) {
  Group group(shape);
  std::vector<ByRank> trail;
  for (const std::size_t count : {3u, 301u}) {
    const ByRank data = inputs(shape.ranks, count);
    for (const Compression format : kFormats) {
      ByRank residuals(shape.ranks, Floats(count));
      for (int step = 0; step < 2; ++step) {
        trail.push_back({average(group, data, format, &residuals).mean});
        trail.push_back(residuals);
      }
    }
    for (const Operation operation : {Operation::Reduce, Operation::ReduceScatter}) {
      ByRank given = inputs(shape.ranks, shape.ranks * count);
      ByRank& results = trail.emplace_back(shape.ranks);
      in_threads(shape.ranks, [&](std::size_t rank) {
        const bool rooted = operation == Operation::Reduce;
        results[rank].resize(!rooted ? count : rank == 1 ? given[rank].size() : 0);
        group.call(rank, {operation,
                          DType::Float32,
                          Reduction::Sum,
                          rooted ? 1 : kNoRank,
                          0,
                          {std::as_writable_bytes(std::span(given[rank]))},
                          {std::as_writable_bytes(std::span(results[rank]))},
                          std::vector(shape.ranks, 4 * count)});
      });
    }
  }
  return trail;
}

TEST("shortcuts and wide links give the plain ring's results and residuals, to the bit") {
  for (const Shape& shape : {on_machines({0, 1}, {}), on_machines({0, 1, 2, 3, 4}, {}, kTiny, 2),
                             on_machines({0, 0, 1, 2}, {}, kRoomy),
                             on_machines({0, 1, 0, 2, 0}, {{3}, {2, 4, 0}, {1}})}) {
    scenario(field("ranks", shape.ranks) + field("hosts", shape.hosts.size()));
    Shape wide = shape;
    wide.geometry.wide_slots = 11;
    wide.geometry.streams = 3;
    const auto plain = trail_of(shape);
    CHECK(trail_of(with_shortcuts(shape)) == plain && trail_of(wide) == plain);
  }
}

// Only the order of additions shows which path a call took: 1 is lost beside 2^25.
TEST("a hierarchy adds within each host first") {
  Group group(on_machines({0, 1, 0, 1}, {{0, 2}, {1, 3}}));
  const ByRank data{Floats(99, 0x1p25f), Floats(99, 1), Floats(99, -0x1p25f), Floats(99, 1)};
  CHECK(average(group, data, None).mean == Floats(99, 0.5f));
}

TEST("no rank finishes when one differs in its compression or its path") {
  each_case([](const Case& each, Group&) {
    for (const std::size_t odd : {std::size_t{0}, each.shape.ranks - 1}) {
      for (const bool by_size : {false, true}) {
        Shape shape = each.shape;
        shape.timeout = 0.05;  // ranks on different paths merely block
        ByRank data = inputs(shape.ranks, 100);
        if (by_size) data[odd].resize(2);
        Group group(shape);
        in_threads(shape.ranks, [&](std::size_t rank) {
          const Compression format = by_size ? None : rank == odd ? Int8 : Float16;
          thrown<Fault>([&] { group.call(rank, averaging(data[rank], format)); });
        });
      }
    }
  });
}

TEST("a gradient's extras are checked before the call is queued") {
  Floats values(10), residual(11);
  const auto refused = [](const Request& request) {
    thrown<std::invalid_argument>([&] { check_request(request, 0, 2); });
  };
  const Span room = std::as_writable_bytes(std::span(residual));
  refused(averaging(values, Int8, room));
  refused(averaging(values, Int8, std::as_writable_bytes(std::span(values))));
  refused(averaging(values, Compression{9}));
  Request request = averaging(values, Int8, room.first(40));
  CHECK(describe(check_request(request, 0, 2)) == "all_reduce(avg, float32 x 10, as int8)");
  request.reduction = Reduction::Max;
  refused(request);
}

}  // namespace
}  // namespace ring::test::gradients
