// Attention's two matmuls over a block of cached rows, in two layouts. Both add the same terms in the
// same order, so a query gets the same bits from either.
#pragma once

#include "pallas_kernels/cpu/heads.h"

namespace hla::attention {

constexpr Index kBlock = 64;  // rows between two updates of the softmax

struct RowShape {
  Index width, key_width, value_start, value_width;
  bool scattered;
};

// Queries are [key_width, lanes], and weights [kBlock, lanes]. ByQuery and ByRow each lay out the sums.
struct Operands {
  RowShape shape;
  float *queries, *weights, *sums;
  const float* rows[kBlock];
};

// Gives each query a vector lane.
template <int Vectors>
struct ByQuery {
  static constexpr int kVectors = Vectors, kQueries = Vectors * kLanes;
  static constexpr int kRows = Vectors == 1 ? 8 : kRowsAtOnce;  // fewer accumulators would stall on latency
  static constexpr bool kRereadsRows = true;

  static Index sum_at(const RowShape&, Index query, Index channel) { return channel * kQueries + query; }

  // Scores kRows rows, from `first` on.
  static void score(const Operands& in, Index first) {
    Vec scores[kRows][Vectors] = {};
    const float* const* keys = in.rows + first;
    accumulate(scores, in.queries, in.shape.key_width, [&](int r, Index i) { return keys[r][i]; });
    put(scores, in.weights + first * kQueries);
  }

  static void add_values(const Operands& in, Index count, const Vec* shrink) {
    Index i = 0;
    for (; i + kRows <= in.shape.value_width; i += kRows) add_channels<kRows>(in, count, shrink, i);
    for (; i < in.shape.value_width; ++i) add_channels<1>(in, count, shrink, i);
  }

 private:
  template <int Channels>
  static void add_channels(const Operands& in, Index count, const Vec* shrink, Index first) {
    Vec sums[Channels][Vectors];
    float* kept = in.sums + first * kQueries;
    HLA_UNROLL
    for (int i = 0; i < Channels * Vectors; ++i)
      sums[i / Vectors][i % Vectors] = load(kept + i * kLanes) * shrink[i % Vectors];
    const Index at = in.shape.value_start + first;
    accumulate(sums, in.weights, count, [&](int c, Index r) { return in.rows[r][at + c]; });
    put(sums, kept);
  }

  template <int Rows>
  static HLA_INLINE void put(const Vec (&tile)[Rows][Vectors], float* to) {
    HLA_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) store(to + i * kLanes, tile[i / Vectors][i % Vectors]);
  }
};

// This few queries would leave most lanes empty, so ByRow vectorises scores over rows and values over channels.
constexpr int kFewQueries = kLanes / 2;

// The widths must be whole vectors.
template <int Queries>
struct ByRow {
  static constexpr int kVectors = 1, kQueries = kLanes, kRows = kLanes;
  static constexpr bool kRereadsRows = false;

  static Index sum_at(const RowShape& shape, Index query, Index channel) { return query * shape.value_width + channel; }

  static void score(const Operands& in, Index first) {
    Vec scores[Queries] = {};
    for (Index i = 0; i < in.shape.key_width; i += kLanes) {
      Vec keys[kLanes];
      load_transposed(in.rows + first, i, keys);
      HLA_UNROLL
      for (int n = 0; n < kLanes * Queries; ++n) {
        const int j = n / Queries, query = n % Queries;
        scores[query] = fma(keys[j], splat(in.queries[(i + j) * kLanes + query]), scores[query]);
      }
    }
    float* to = in.weights + first * kLanes;
    HLA_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      store(to + r * kLanes, Vec{});
      for (int query = 0; query < Queries; ++query) to[r * kLanes + query] = scores[query][r];
    }
  }

  static void add_values(const Operands& in, Index count, const Vec* shrink) {
    constexpr int kWide = 4 * Queries <= kRegisters * 3 / 4 ? 4 : 2;
    Index i = 0;
    for (; i + kWide * kLanes <= in.shape.value_width; i += kWide * kLanes) add_channels<kWide>(in, count, *shrink, i);
    for (; i < in.shape.value_width; i += kLanes) add_channels<1>(in, count, *shrink, i);
  }

 private:
  template <int Wide>
  static void add_channels(const Operands& in, Index count, Vec shrink, Index first) {
    const auto kept = [&](int n) { return in.sums + sum_at(in.shape, n / Wide, first + n % Wide * kLanes); };
    Vec sums[Queries * Wide];
    HLA_UNROLL
    for (int n = 0; n < Queries * Wide; ++n) sums[n] = load(kept(n)) * shrink[n / Wide];
    for (Index r = 0; r < count; ++r) {
      const float *values = in.rows[r] + in.shape.value_start + first, *weights = in.weights + r * kLanes;
      HLA_UNROLL
      for (int n = 0; n < Queries * Wide; ++n)
        sums[n] = fma(load(values + n % Wide * kLanes), splat(weights[n / Wide]), sums[n]);
    }
    HLA_UNROLL
    for (int n = 0; n < Queries * Wide; ++n) store(kept(n), sums[n]);
  }
};

}  // namespace hla::attention
