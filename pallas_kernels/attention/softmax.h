// The online softmax of queries that share their keys.
//
// A query's sums are formed in the order of the channels and of the rows, and a masked row adds an exact zero. So its
// result does not depend on the other queries.
#pragma once

#include <cmath>
#include <limits>

#include "pallas_kernels/attention/kv_block.h"
#include "pallas_kernels/cpu/functions.h"

namespace hla::attention {

constexpr float kMasked = -1e30f;  // the log-sum-exp of a query that sees no rows
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// One query's softmax over some rows, in memory that its owner provides. Scores are in units of log 2.
class Softmax {
 public:
  static Index floats_needed(RowShape shape) { return shape.padded_values() + 2 * kLanes; }

  Softmax(float* memory, RowShape shape) : memory_(memory), values_(shape.padded_values()) {}

  // The highest score so far, in every lane.
  Vec& peak() const { return reinterpret_cast<Vec*>(memory_)[0]; }
  // The weights' sum, spread over the lanes.
  Vec& total() const { return reinterpret_cast<Vec*>(memory_)[1]; }
  float* sums() const { return memory_ + 2 * kLanes; }

  void clear() const {
    peak() = splat(std::numeric_limits<float>::lowest()), total() = Vec{};
    std::fill_n(sums(), values_, 0.f);
  }

  // Adds the same query's softmax over later rows. One that saw no rows changes no bit.
  void merge(const Softmax& later) const {
    const Vec higher = at_least(peak(), later.peak());
    const Vec own = exp2(peak() - higher), other = exp2(later.peak() - higher);
    peak() = higher, total() = fma(total(), own, later.total() * other);
    for (Index i = 0; i < values_; i += kLanes)
      store(sums() + i, fma(load(sums() + i), own, load(later.sums() + i) * other));
  }

  // Writes the result, and returns the log-sum-exp.
  float write(const RealsOut& out, Index at, Index width) const {
    const float all = sum(total()), factor = all == 0 ? 0 : 1 / all;
    for (Index i = 0; i < width; i += kLanes) out.store(at + i, load(sums() + i) * factor, width - i);
    return all == 0 ? kMasked : peak()[0] * kLn2 + std::log(all);
  }

 private:
  float* memory_;
  Index values_;
};

// Up to Dot::kTileRows consecutive queries.
struct QueryTile {
  const float* words;  // [queries, word_stride]
  float* softmaxes;    // [queries, Softmax::floats_needed]
  Index word_stride;
  const Index* seen;  // how many of the block's rows each sees; it never falls from one to the next
};

// Turns a query's scores into weights relative to its highest score so far, as words for the dot product. Returns the
// factor by which its earlier sums shrink.
template <class Dot>
HLA_INLINE Vec weigh(Vec (&scores)[kBlock / kLanes], float scale, Index seen, const Softmax& softmax) {
  constexpr int kVectors = kBlock / kLanes;
  constexpr bool kIsBfloat16 = Dot::kValuesPerWord == 2;
  Vec weights[kVectors], peak = softmax.peak(), total{};
  HLA_UNROLL
  for (int v = 0; v < kVectors; ++v) weights[v] = scores[v] * scale;
  if (seen < kBlock) {
    HLA_UNROLL
    for (int v = 0; v < kVectors; ++v)
      weights[v] = lane_numbers() < int32_t(seen - v * kLanes) ? weights[v] : splat(-INFINITY);
  }
  HLA_UNROLL
  for (const Vec& each : weights) peak = at_least(peak, each);
  peak = greatest(peak, at_least);
  HLA_UNROLL
  for (Vec& each : weights) total += each = exp2<kIsBfloat16>(each - peak);
  const Vec shrink = exp2(softmax.peak() - peak);
  softmax.peak() = peak, softmax.total() = fma(softmax.total(), shrink, total);
  HLA_UNROLL
  for (int v = 0; v < kVectors; v += Dot::kValuesPerWord) {
    if constexpr (kIsBfloat16) {
      scores[v / 2] = (Vec)join_halves((Bits)weights[v] + 0x8000, (Bits)weights[v + 1] + 0x8000);
    } else {
      scores[v] = weights[v];
    }
  }
  return shrink;
}

// Adds a block of rows to the softmaxes of Rows queries.
template <class Dot, int Rows>
void absorb(const KvBlock<Dot>& block, RowShape shape, QueryTile tile, float scale, RowPrefetcher& ahead) {
  const auto for_each = [](auto body) {
    HLA_UNROLL
    for (int i = 0; i < Rows * kTileVectors; ++i) body(i / kTileVectors, i % kTileVectors);
  };
  const auto softmax = [&](int r) { return Softmax(tile.softmaxes + r * Softmax::floats_needed(shape), shape); };
  const Index rows = tile.seen[Rows - 1];
  Vec scores[Rows][kBlock / kLanes], shrink[Rows];
  ahead.some();
  for (Index row = 0; row < rows; row += kPanelLanes) {
    Vec sums[Rows][kTileVectors] = {};
    accumulate_words<Dot>(sums, tile.words, 4 * tile.word_stride, block.keys(row), block.key_words());
    for_each([&](int r, int v) { scores[r][row / kLanes + v] = sums[r][v]; });
  }
  for (int r = 0; r < Rows; ++r) shrink[r] = weigh<Dot>(scores[r], scale, tile.seen[r], softmax(r));
  ahead.some();
  for (Index channel = 0; channel < shape.value_width; channel += kPanelLanes) {
    Vec sums[Rows][kTileVectors];
    for_each([&](int r, int v) { sums[r][v] = load(softmax(r).sums() + channel + v * kLanes) * shrink[r]; });
    accumulate_words<Dot>(sums, scores, sizeof scores[0], block.values(channel), block.words_of(rows));
    for_each([&](int r, int v) { store(softmax(r).sums() + channel + v * kLanes, sums[r][v]); });
  }
}

}  // namespace hla::attention
