// The online softmax of a few queries that share their keys.
#pragma once

#include <cmath>
#include <limits>

#include "pallas_kernels/attention/products.h"
#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/functions.h"

namespace hla::attention {

constexpr float kMasked = -1e30f;  // the log-sum-exp of a query that sees no rows

// Consecutive heads of consecutive tokens. Tokens are `stride` heads apart.
struct Queries {
  Index first, tokens, heads, stride;
  Index reach, every;  // token t sees (reach + t) / every rows

  Index start(Index token) const { return first + token * stride; }
};

// A masked row adds an exact zero, so a query's result does not depend on its neighbours.
template <class Form>
class Softmax {
 public:
  static Index floats_needed(RowShape shape) {
    return round_up((shape.key_width + shape.value_width + kBlock) * kQueries + kBlock * shape.width, kLanes);
  }

  Softmax(const float* all, Queries own, float scale, RowShape shape, float* memory) : own_(own) {
    in_.shape = shape;
    in_.queries = memory;
    in_.sums = in_.queries + shape.key_width * kQueries;
    in_.weights = in_.sums + shape.value_width * kQueries;
    widened_ = in_.weights + kBlock * kQueries;
    std::fill(in_.queries, in_.weights, 0.f);
    for (Index t = 0; t < own.tokens; ++t)
      spread_heads(all + own.start(t) * shape.key_width, own.heads, shape.key_width, scale, kQueries,
                   in_.queries + t * own.heads);
    for (Vec& peak : peaks_) peak = splat(std::numeric_limits<float>::lowest());
  }

  HLA_INLINE void add(const Reals& pool, Index row) {
    const Index width = in_.shape.width;
    float* spare = widened_ + count_ * width;
    // In the pool, one key head's rows lie far apart, and would evict each other from the cache.
    in_.rows[count_] = Form::kRereadsRows && in_.shape.scattered ? pool.copy(row * width, width, spare)
                                                                 : pool.floats(row * width, width, spare);
    if (++count_ % Form::kRows == 0) Form::score(in_, count_ - Form::kRows);
    if (count_ == kBlock) absorb();
  }

  void write(float* out, float* log_totals) {
    if (const Index unscored = count_ % Form::kRows) {
      std::fill_n(in_.rows + count_, Form::kRows - unscored, in_.rows[0]);
      Form::score(in_, count_ - unscored);
    }
    if (count_ > 0) absorb();
    for (Index lane = 0; lane < own_.tokens * own_.heads; ++lane) {
      const float total = totals_[lane / kLanes][lane % kLanes], factor = total == 0 ? 0 : 1 / total;
      const Index query = own_.start(lane / own_.heads) + lane % own_.heads;
      log_totals[query] = total == 0 ? kMasked : peaks_[lane / kLanes][lane % kLanes] + std::log(total);
      float* to = out + query * in_.shape.value_width;
      for (Index i = 0; i < in_.shape.value_width; ++i) to[i] = in_.sums[Form::sum_at(in_.shape, lane, i)] * factor;
    }
  }

 private:
  static constexpr Index kQueries = Form::kQueries;

  void absorb() {
    for (Index r = std::max<Index>(0, own_.reach / own_.every - absorbed_); r < count_; ++r) {
      const Index too_early = (absorbed_ + r + 1) * own_.every - own_.reach;
      std::fill_n(in_.weights + r * kQueries, too_early * own_.heads, -std::numeric_limits<float>::infinity());
    }
    for (int v = 0; v < Form::kVectors; ++v) weigh(v, count_);
    Form::add_values(in_, count_, shrink_);
    absorbed_ += std::exchange(count_, 0);
  }

  // Turns the block's scores into weights, relative to the highest score so far.
  void weigh(int v, Index count) {
    float* column = in_.weights + v * kLanes;
    Vec peak = peaks_[v], total{};
    for (Index r = 0; r < count; ++r) peak = at_least(peak, load(column + r * kQueries));
    for (Index r = 0; r < count; ++r) {
      const Vec weight = exp(load(column + r * kQueries) - peak);
      store(column + r * kQueries, weight);
      total += weight;
    }
    shrink_[v] = exp(peaks_[v] - peak);
    totals_[v] = fma(totals_[v], shrink_[v], total);
    peaks_[v] = peak;
  }

  Operands in_;
  Queries own_;
  Index count_ = 0, absorbed_ = 0;
  float* widened_;
  Vec peaks_[Form::kVectors], totals_[Form::kVectors] = {}, shrink_[Form::kVectors];
};

}  // namespace hla::attention
