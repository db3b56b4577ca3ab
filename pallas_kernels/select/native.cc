// Indexer scores, fed straight into a running exact top-k.
#include <functional>
#include <limits>
#include <numeric>

#include "pallas_kernels/cpu/heads.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/scaled_rows.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::select {

// A score and a position in one integer that orders by score, then by lower position.
using Candidate = uint64_t;

HLA_INLINE Candidate candidate(float score, uint32_t position) {
  const uint32_t bits = load_as<uint32_t>(&(score += 0.f));  // -0 ties with +0
  return Candidate{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | uint32_t{~position};
}

HLA_INLINE float score_of(Candidate next) {
  const uint32_t rank = next >> 32, bits = rank >> 31 ? rank ^ 1u << 31 : ~rank;
  return load_as<float>(&bits);
}

// Holds at most twice k candidates, among them the best k so far.
class Best {
 public:
  explicit Best(Index k) : k_(k) {}

  HLA_INLINE void offer(Candidate next) {
    if (next <= worst_) return;
    kept_.push_back(next);
    if (kept_.size() >= 2 * k_) prune();
  }

  // A later position must score above this to be kept. NaN until k are known.
  float bar() const { return score_of(worst_); }

  void merge(const Best& other) {
    for (Candidate next : other.kept_) offer(next);
  }

  // Writes the best k in ascending order of position. `scores` may be null.
  void write(int32_t* positions, float* scores) {
    prune();
    std::sort(kept_.begin(), kept_.end(), [](Candidate a, Candidate b) { return uint32_t(a) > uint32_t(b); });
    for (size_t i = 0; i < kept_.size(); ++i) positions[i] = ~uint32_t(kept_[i]);
    if (scores) std::transform(kept_.begin(), kept_.end(), scores, score_of);
  }

 private:
  void prune() {
    if (kept_.size() <= k_) return;
    std::nth_element(kept_.begin(), kept_.begin() + k_ - 1, kept_.end(), std::greater<>());
    kept_.resize(k_);
    worst_ = kept_.back();
  }

  size_t k_;
  Candidate worst_ = 0;
  std::vector<Candidate> kept_;
};

struct KeyPool {
  Reals values;
  ScaledRows scaled;
};

// Finds kRowsAtOnce keys from `position` on. Past `end`, the last key is repeated.
HLA_INLINE void find_keys(const KeyPool& pool, const PagedSequences& sequences, Index sequence, Index position,
                          Index end, Index width, float* widened, const float** keys) {
  const auto& [values, scaled] = pool;
  const Index stride = scaled ? scaled.row_bytes() : width;
  for (Index r = 0; r < kRowsAtOnce; ++r) {
    const Index at = sequences.row(sequence, std::min(position + r, end - 1)) * stride;
    float* spare = widened + r * width;
    keys[r] = scaled ? scaled.decode(values.address(at), spare) : values.floats(at, width, spare);
    values.prefetch(at + 2 * kRowsAtOnce * stride, stride);
  }
}

// Scores keys for one token. The heads are taken in groups of Vectors vectors.
template <int Vectors>
class Scorer {
 public:
  static constexpr Index kGroup = Vectors * kLanes;

  Scorer(const float* queries, const float* weights, Index heads, Index width)
      : groups_(ceil_div(heads, kGroup)), width_(width) {
    static thread_local Scratch memory;
    queries_ = memory.floats(groups_ * kGroup * (width + 1) + kRowsAtOnce * width);
    weights_ = queries_ + groups_ * kGroup * width;
    widened_ = weights_ + groups_ * kGroup;
    if (heads % kGroup) std::fill(queries_ + (groups_ - 1) * kGroup * width, weights_, 0.f);
    std::fill(std::copy_n(weights, heads, weights_), widened_, 0.f);
    for (Index head = 0; head < heads; head += kGroup)
      spread_heads(queries + head * width, std::min(kGroup, heads - head), width, 1, kGroup, queries_ + head * width);
  }

  void scan(const KeyPool& pool, const PagedSequences& sequences, Index sequence, Index begin, Index end, Best& best) {
    for (Index position = begin; position < end; position += kRowsAtOnce) {
      const Index count = std::min<Index>(kRowsAtOnce, end - position);
      const float* keys[kRowsAtOnce];
      find_keys(pool, sequences, sequence, position, end, width_, widened_, keys);
      Vec scores[kRowsAtOnce] = {};
      for (Index group = 0; group < groups_; ++group) add_group(group, keys, scores);
      sum_each<kRowsAtOnce>(scores);
      for (Index r = 0; r < count; ++r) best.offer(candidate(scores[r / kLanes][r % kLanes], position + r));
    }
  }

 private:
  HLA_INLINE void add_group(Index group, const float* const* keys, Vec* scores) const {
    Vec dots[kRowsAtOnce][Vectors] = {};
    accumulate(dots, queries_ + group * kGroup * width_, width_, [&](int r, Index i) { return keys[r][i]; });
    HLA_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      HLA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        scores[r] = fma(at_least(dots[r][v], Vec{}), load(weights_ + group * kGroup + v * kLanes), scores[r]);
    }
  }

  Index groups_, width_;
  float *queries_, *weights_, *widened_;
};

// Consecutive tokens of one sequence.
struct Run {
  Index sequence, first, count;
};

// This few heads would leave most lanes empty, so each token of a run takes a lane instead.
constexpr Index kFewHeads = 2;

// `queries` and `weights` start at the run's first token.
void scan_by_token(const float* queries, const float* weights, Index heads, Index width, const KeyPool& pool,
                   const PagedSequences& sequences, Run run, Index begin, Index end, Best* best) {
  constexpr Index kRow = kFewHeads * kLanes;
  static thread_local Scratch memory;
  float* spread = memory.floats(kRow * width + kRowsAtOnce * width);
  std::fill_n(spread, kRow * width, 0.f);
  Vec factors[kFewHeads] = {}, bars = splat(std::numeric_limits<float>::infinity());
  for (Index lane = 0; lane < run.count; ++lane) {
    bars[lane] = best[lane].bar();
    for (Index head = 0; head < heads; ++head) {
      factors[head][lane] = weights[lane * heads + head];
      spread_heads(queries + (lane * heads + head) * width, 1, width, 1, kRow, spread + head * kLanes + lane);
    }
  }
  for (Index position = begin; position < end; position += kRowsAtOnce) {
    const float* keys[kRowsAtOnce];
    find_keys(pool, sequences, run.sequence, position, end, width, spread + kRow * width, keys);
    Vec dots[kRowsAtOnce][kFewHeads] = {}, scores[kRowsAtOnce] = {};
    accumulate(dots, spread, width, [&](int r, Index i) { return keys[r][i]; });
    Bits above{};
    HLA_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      HLA_UNROLL
      for (int head = 0; head < kFewHeads; ++head)
        scores[r] = fma(at_least(dots[r][head], Vec{}), factors[head], scores[r]);
      above |= ~(Bits)(scores[r] <= bars);
    }
    if (const Bits none{}; std::memcmp(&above, &none, sizeof none) == 0) continue;
    for (Index lane = 0; lane < run.count; ++lane) {
      if (!above[lane]) continue;
      const Index count = std::min(end, sequences.visible(run.sequence, run.first + lane)) - position;
      for (Index r = 0; r < std::min<Index>(count, kRowsAtOnce); ++r)
        best[lane].offer(candidate(scores[r][lane], position + r));
      bars[lane] = best[lane].bar();
    }
  }
}

// `scores` has no columns if they are not wanted.
ffi::Error top_positions(ffi::ThreadPool pool, Any queries, Floats weights, Any keys, Ints edges, Ints past, Ints table,
                         ScaledArgument layout, int64_t pooled, int64_t page_size, IntsOut result, FloatsOut scores) {
  const PagedSequences sequences(edges, past, table, keys, pooled, page_size);
  HLA_REQUIRE(sequences.fit(dim(queries, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const Index tokens = sequences.tokens(), heads = dim(queries, 1), width = dim(queries, 2), k = dim(*result, 1);
  const KeyPool key_pool{Reals(keys), ScaledRows(keys, layout)};
  HLA_REQUIRE(key_pool.scaled.fit_exactly(width), kBadScaledRows);
  int32_t* out = result->typed_data();
  std::fill_n(out, result->element_count(), -1);
  std::fill_n(scores->typed_data(), scores->element_count(), 0.f);
  const bool scored = dim(*scores, 1) > 0;
  const auto write = [&](Best& best, Index token) {
    best.write(out + token * k, scored ? scores->typed_data() + token * k : nullptr);
  };
  if (tokens == 0) return ffi::Error::Success();

  const bool by_token = heads <= kFewHeads;
  std::vector<Run> runs;
  for (Index token = 0; token < tokens; ++token) {
    const Index sequence = sequences.sequence_of(token);
    if (!by_token || runs.empty() || runs.back().sequence != sequence || runs.back().count == kLanes)
      runs.push_back({sequence, token, 0});
    ++runs.back().count;
  }

  // With fewer runs than threads, each one's context is cut into parts.
  const Index threads = threads_for(pool, sequences.pairs(std::numeric_limits<Index>::max()) * heads * width);
  const Index parts = threads > 1 ? ceil_div(2 * threads, runs.size()) : 1;
  std::vector<Best> partial(parts > 1 ? tokens * parts : 0, Best(k));
  parallel_for(pool, threads, runs.size() * parts, [&](Index item) {
    const Run run = runs[item / parts];
    const Index part = item % parts, stop = run.first + run.count, visible = sequences.visible(run.sequence, stop - 1);
    if (visible <= k && !scored) {
      for (Index token = run.first; part == 0 && token < stop; ++token)
        std::iota(out + token * k, out + token * k + sequences.visible(run.sequence, token), 0);
      return;
    }
    static thread_local Scratch widened;
    const Index values = run.count * heads * width;
    const float* own_queries = Reals(queries).floats(run.first * heads * width, values, widened.floats(values));
    const float* own_weights = weights.typed_data() + run.first * heads;
    const Index begin = visible * part / parts, end = visible * (part + 1) / parts;
    std::vector<Best> best(run.count, Best(k));
    if (by_token) {
      scan_by_token(own_queries, own_weights, heads, width, key_pool, sequences, run, begin, end, best.data());
    } else {
      with_constant<2>(ceil_div(heads, kLanes), [&](auto vectors) {
        Scorer<vectors>(own_queries, own_weights, heads, width)
            .scan(key_pool, sequences, run.sequence, begin, end, best[0]);
      });
    }
    for (Index token = run.first; token < stop; ++token) {
      if (parts == 1) write(best[token - run.first], token);
      if (parts > 1) partial[token * parts + part] = std::move(best[token - run.first]);
    }
  });
  for (size_t first = 0; first < partial.size(); first += parts) {
    for (Index part = 1; part < parts; ++part) partial[first].merge(partial[first + part]);
    write(partial[first], first / parts);
  }
  return ffi::Error::Success();
}

HLA_HANDLER(hla_select, top_positions,
            .Arg<Any>().Arg<Floats>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().OptionalArg<Ints>()
                .Attr<int64_t>("tokens").Attr<int64_t>("page_size").Ret<Ints>().Ret<Floats>());

}  // namespace hla::select
