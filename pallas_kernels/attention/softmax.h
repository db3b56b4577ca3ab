// The online softmax of queries that share their keys.
//
// A query's sums are formed in the order of the channels and of the rows, and a finite masked row adds an exact zero.
// So its result does not depend on the other queries.
#pragma once

#include <cmath>
#include <limits>

#include "pallas_kernels/attention/cached_rows.h"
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

// Scales a query's scores and masks those that it does not see. Returns their highest in each lane.
HLA_INLINE Vec scale_and_mask(Vec (&scores)[kBlockVectors], float scale, Index seen, Vec peak) {
  HLA_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    scores[v] *= scale;
    if (seen < kBlock) scores[v] = lane_numbers() < int32_t(seen - v * kLanes) ? scores[v] : splat(-INFINITY);
    peak = at_least(peak, scores[v]);
  }
  return peak;
}

// Turns a query's scores into weights relative to `peak`, as words for the dot product. Returns their sum in each lane.
template <class Dot>
HLA_INLINE Vec weigh(Vec (&scores)[kBlockVectors], Vec peak) {
  constexpr bool kIsBfloat16 = Dot::kValuesPerWord == 2;
  Vec total{};
  HLA_UNROLL
  for (int v = 0; v < kBlockVectors; v += 2) {
    const Vec low = exp2<kIsBfloat16>(scores[v] - peak), high = exp2<kIsBfloat16>(scores[v + 1] - peak);
    total += low + high;
    if constexpr (kIsBfloat16) {
      scores[v / 2] = (Vec)(((Bits)low + 0x8000) >> 16 | (((Bits)high + 0x8000) & 0xffff0000u));
    } else {
      scores[v] = low, scores[v + 1] = high;
    }
  }
  return total;
}

// Adds a block of rows to the softmaxes of Rows queries.
template <class Dot, int Rows, class Block>
void absorb(const Block& block, RowShape shape, QueryTile tile, float scale) {
  const Index rows = tile.seen[Rows - 1], size = Softmax::floats_needed(shape);
  const auto softmax = [&](int r) { return Softmax(tile.softmaxes + r * size, shape); };
  Vec scores[Rows][kBlockVectors], peaks[Rows];
  block.score(tile, rows, scores);

  // Each phase takes all the queries, so that the processor can overlap their chains of dependent steps.
  HLA_UNROLL
  for (int r = 0; r < Rows; ++r) peaks[r] = scale_and_mask(scores[r], scale, tile.seen[r], softmax(r).peak());
  reduce_each<Rows>(peaks, [](Vec a, Vec b) { return at_least(a, b); });
  Vec shrink[Rows];
  HLA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec peak = splat(peaks[r / kLanes][r % kLanes]);
    shrink[r] = exp2<Dot::kValuesPerWord == 2>(softmax(r).peak() - peak);
    softmax(r).peak() = peak, softmax(r).total() = fma(softmax(r).total(), shrink[r], weigh<Dot>(scores[r], peak));
  }

  constexpr int kVectors = Block::template kValueVectors<Rows>;
  for (Index channel = 0; channel < shape.value_width; channel += kVectors * kLanes) {
    const auto kept = [&](int r, int v) { return softmax(r).sums() + channel + v * kLanes; };
    Vec sums[Rows][kVectors];
    for_each_cell<Rows, kVectors>([&](int r, int v) { sums[r][v] = load(kept(r, v)) * shrink[r]; });
    block.add_values(scores, rows, channel, sums);
    for_each_cell<Rows, kVectors>([&](int r, int v) { store(kept(r, v), sums[r][v]); });
  }
}

}  // namespace hla::attention
