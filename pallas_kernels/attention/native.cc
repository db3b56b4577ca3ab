// Paged attention with a running softmax, over selected positions or over all visible ones.
#include <limits>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/heads.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::attention {

constexpr Index kBlock = 64;  // rows between two updates of the softmax

struct RowShape {
  Index width, key_width, value_start, value_width;
};

// The attention of up to Vectors * kLanes heads of one token, which share their keys.
template <int Vectors>
class Softmax {
 public:
  static constexpr Index kHeads = Vectors * kLanes;

  Softmax(const float* queries, Index heads, float scale, RowShape shape) : shape_(shape), heads_(heads) {
    static thread_local Scratch memory;
    queries_ = memory.floats((shape.key_width + shape.value_width + kBlock) * kHeads + kBlock * shape.width);
    sums_ = queries_ + shape.key_width * kHeads;
    weights_ = sums_ + shape.value_width * kHeads;
    widened_ = weights_ + kBlock * kHeads;
    spread_heads(queries, heads, shape.key_width, scale, kHeads, queries_);
    std::fill(sums_, weights_, 0.f);
    for (Vec& peak : peaks_) peak = splat(std::numeric_limits<float>::lowest());
  }

  void add(const Reals& pool, Index row) {
    rows_[count_] = pool.floats(row * shape_.width, shape_.width, widened_ + count_ * shape_.width);
    if (++count_ == kBlock) absorb();
  }

  void write(float* out) {
    if (count_ > 0) absorb();
    for (Index head = 0; head < heads_; ++head) {
      const float total = totals_[head / kLanes][head % kLanes], factor = total == 0 ? 0 : 1 / total;
      for (Index i = 0; i < shape_.value_width; ++i) *out++ = sums_[i * kHeads + head] * factor;
    }
  }

 private:
  void absorb() {
    std::fill(rows_ + count_, rows_ + round_up(count_, kRowsAtOnce), rows_[0]);
    for (Index first = 0; first < count_; first += kRowsAtOnce) score(first);
    for (int v = 0; v < Vectors; ++v) weigh(v);
    Index i = 0;
    for (; i + kRowsAtOnce <= shape_.value_width; i += kRowsAtOnce) add_values<kRowsAtOnce>(i);
    for (; i < shape_.value_width; ++i) add_values<1>(i);
    count_ = 0;
  }

  void score(Index first) {
    Vec scores[kRowsAtOnce][Vectors] = {};
    const float* const* keys = rows_ + first;
    accumulate(scores, queries_, shape_.key_width, [&](int r, Index i) { return keys[r][i]; });
    put(scores, weights_ + first * kHeads);
  }

  // Turns the block's scores into weights, relative to the highest score so far.
  void weigh(int v) {
    float* column = weights_ + v * kLanes;
    Vec peak = peaks_[v], total{};
    for (Index r = 0; r < count_; ++r) peak = at_least(peak, load(column + r * kHeads));
    for (Index r = 0; r < count_; ++r) {
      const Vec weight = exp(load(column + r * kHeads) - peak);
      store(column + r * kHeads, weight);
      total += weight;
    }
    shrink_[v] = exp(peaks_[v] - peak);
    totals_[v] = fma(totals_[v], shrink_[v], total);
    peaks_[v] = peak;
  }

  template <int Channels>
  void add_values(Index first) {
    Vec sums[Channels][Vectors];
    float* kept = sums_ + first * kHeads;
    HLA_UNROLL
    for (int i = 0; i < Channels * Vectors; ++i)
      sums[i / Vectors][i % Vectors] = load(kept + i * kLanes) * shrink_[i % Vectors];
    const Index at = shape_.value_start + first;
    accumulate(sums, weights_, count_, [&](int c, Index r) { return rows_[r][at + c]; });
    put(sums, kept);
  }

  template <int Rows>
  static HLA_INLINE void put(const Vec (&tile)[Rows][Vectors], float* to) {
    HLA_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) store(to + i * kLanes, tile[i / Vectors][i % Vectors]);
  }

  RowShape shape_;
  Index heads_, count_ = 0;
  float *queries_, *sums_, *weights_, *widened_;
  const float* rows_[kBlock];
  Vec peaks_[Vectors], totals_[Vectors] = {}, shrink_[Vectors];
};

// `selected` has no columns for dense attention.
ffi::Error attend(ffi::ThreadPool pool, Floats queries, Any cache, Ints edges, Ints past, Ints table, Ints selected,
                  float scale, int64_t value_start, FloatsOut result) {
  const PagedSequences sequences(edges, past, table, cache);
  HLA_REQUIRE(sequences.fit(dim(queries, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const Index tokens = sequences.tokens(), heads = dim(queries, 1), key_heads = dim(cache, 2), picks = dim(selected, 1);
  const RowShape shape{dim(cache, 3), dim(queries, 2), value_start, dim(*result, 2)};
  const Reals rows(cache);
  float* out = writable(result, tokens, dim(queries, 0));

  const Index pairs = sequences.pairs(picks ? picks : std::numeric_limits<Index>::max());
  const Index threads = threads_for(pool, pairs * heads * (shape.key_width + shape.value_width));
  // Wide groups of heads reuse each row more; narrow ones keep all threads busy on few tokens.
  const Index sharing = heads / key_heads, vectors = ceil_div(sharing, kLanes);
  const Index wanted =
      std::max(ceil_div(vectors, kHeadVectors), ceil_div(threads, std::max<Index>(1, tokens * key_heads)));
  const Index group_size = ceil_div(vectors, wanted) * kLanes, groups = ceil_div(sharing, group_size);

  parallel_for(pool, threads, tokens * key_heads * groups, [&](Index item) {
    const Index token = item / groups / key_heads, key_head = item / groups % key_heads;
    const Index first = item % groups * group_size, count = std::min(group_size, sharing - first);
    const Index at = token * heads + key_head * sharing + first;
    const Index sequence = sequences.sequence_of(token), visible = sequences.visible(sequence, token);
    with_constant<kHeadVectors>(ceil_div(count, kLanes), [&](auto width) {
      Softmax<width> softmax(queries.typed_data() + at * shape.key_width, count, scale, shape);
      for (Index i = 0; i < (picks ? picks : visible); ++i) {
        const Index position = picks ? selected.typed_data()[token * picks + i] : i;
        if (0 <= position && position < visible)
          softmax.add(rows, sequences.row(sequence, position) * key_heads + key_head);
      }
      softmax.write(out + at * shape.value_width);
    });
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_attention, attend,
            .Arg<Floats>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                .Attr<float>("scale").Attr<int64_t>("value_start").Ret<Floats>());

}  // namespace hla::attention
