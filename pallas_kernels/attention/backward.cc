// The backward pass of dense paged attention, as in FlashAttention: a block of weights is computed again from the
// log-sum-exp, used for all three gradients, and dropped.
#include "pallas_kernels/attention/softmax.h"
#include "pallas_kernels/cpu/outer_products.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::attention::backward {

using outer::Matrix, outer::multiply, outer::read_padded;

constexpr Index kTokens = 256, kKeys = 256;  // of a work item
constexpr Index kQueries = 96;               // whose weights are held at once
constexpr Index kDepth = 128;                // keys that stay in the L1 cache
constexpr Index kAhead = 8;                  // queries that are prefetched

inline void add_to(float* to, const float* from, Index width) {
  for (Index i = 0; i < width; i += kLanes) store(to + i, load(to + i, width - i) + load(from + i), width - i);
}

struct Call {
  const PagedSequences& sequences;
  Reals queries, pool, of_out;
  const float *log_totals, *baselines;
  float *of_queries, *of_pool;
  RowShape shape;
  Index heads, key_heads;
  bool causal;
  float scale;

  Index visible(Index sequence, Index token) const {
    return sequences.visible(sequence, causal ? token : sequences.start(sequence + 1) - 1);
  }
};

// Consecutive tokens of a sequence, and consecutive cached rows of one key head.
struct Item {
  Index sequence, token, tokens, key_head, key, keys;
};

// Turns one query's scores into its weights, and the weights' gradients into those of the scores.
inline void differentiate_softmax(const Call& call, Index query, Index seen, Index keys, float* scores,
                                  float* changes) {
  const Vec log_total = splat(call.log_totals[query]), baseline = splat(call.baselines[query]),
            scale = splat(call.scale);
  const auto convert = [&](Index i, auto mask) {
    const Vec weights = exp2(at_most(fma(load(scores + i), scale, -log_total) * kLog2E, Vec{}));
    store(scores + i, mask(weights)), store(changes + i, mask(weights * (load(changes + i) - baseline) * scale));
  };
  Index i = 0;
  for (; i + kLanes <= seen; i += kLanes) convert(i, [](Vec v) { return v; });
  for (; i < keys; i += kLanes)
    convert(i, [&](Vec v) { return lane_numbers() < int32_t(std::max<Index>(seen - i, 0)) ? v : Vec{}; });
}

inline void add_gradients(const Call& call, const Item& item) {
  const Index key_width = call.shape.key_width, value_width = call.shape.value_width;
  const Index widest = Matrix::stride_for(std::max({key_width, value_width, kKeys}));
  static thread_local Scratch memory;
  float* next = memory.floats(widest * (4 * kKeys + 5 * kQueries) + 2 * widest * Matrix::stride_for(kKeys));
  const auto matrix = [&](Index rows, Index columns) {
    const Index stride = Matrix::stride_for(columns);
    return Matrix{std::exchange(next, next + rows * stride), stride};
  };
  const Matrix keys = matrix(kKeys, key_width), values = matrix(kKeys, value_width);
  const Matrix of_keys = matrix(kKeys, key_width), of_values = matrix(kKeys, value_width);
  const Matrix key_columns = matrix(keys.stride, kKeys), value_columns = matrix(values.stride, kKeys);
  const Matrix queries = matrix(kQueries, key_width), of_queries = matrix(kQueries, key_width);
  const Matrix of_out = matrix(kQueries, value_width);
  const Matrix weights = matrix(kQueries, kKeys), of_scores = matrix(kQueries, kKeys);

  Index places[kKeys];
  for (Index n = 0; n < item.keys; ++n) {
    const Index row = call.sequences.row(item.sequence, item.key + n);
    places[n] = (row * call.key_heads + item.key_head) * call.shape.width;
    read_padded(call.pool.from(places[n]), key_width, keys[n]);
    read_padded(call.pool.from(places[n] + call.shape.value_start), value_width, values[n]);
  }
  outer::read_transposed(Reals(keys.data), keys.stride, item.keys, key_width, key_columns);
  outer::read_transposed(Reals(values.data), values.stride, item.keys, value_width, value_columns);
  std::fill(of_keys[0], of_keys[item.keys], 0.f), std::fill(of_values[0], of_values[item.keys], 0.f);

  const Index sharing = call.heads / call.key_heads, all = item.tokens * sharing;
  for (Index first = 0; first < all; first += kQueries) {
    const Index count = std::min(kQueries, all - first);
    Index query[kQueries], seen[kQueries];
    for (Index n = 0, token = item.token + first / sharing, head = first % sharing; n < count; ++n) {
      query[n] = token * call.heads + item.key_head * sharing + head;
      seen[n] = n > 0 && head > 0 ? seen[n - 1] : std::min(item.keys, call.visible(item.sequence, token) - item.key);
      if (++head == sharing) head = 0, ++token;
    }
    const Index most = seen[count - 1];
    if (most <= 0) continue;
    for (Index n = 0; n < count; ++n) {
      const Index ahead = query[std::min(n + kAhead, count - 1)];
      call.queries.prefetch(ahead * key_width, key_width), call.of_out.prefetch(ahead * value_width, value_width);
      read_padded(call.queries.from(query[n] * key_width), key_width, queries[n]);
      read_padded(call.of_out.from(query[n] * value_width), value_width, of_out[n]);
    }
    multiply(weights, queries, key_columns, count, key_width, most);
    multiply(of_scores, of_out, value_columns, count, value_width, most);
    for (Index n = 0; n < count; ++n) {
      Reals(call.of_queries).prefetch(query[n] * key_width, key_width);
      differentiate_softmax(call, query[n], seen[n], most, weights[n], of_scores[n]);
    }
    multiply<true>(of_values, weights, of_out, most, count, value_width, true);
    multiply<true>(of_keys, of_scores, queries, most, count, key_width, true);
    for (Index key = 0; key < most; key += kDepth) {
      const Matrix some{keys[key], keys.stride};
      multiply(of_queries, of_scores.from_column(key), some, count, std::min(kDepth, most - key), key_width, key > 0);
    }
    for (Index n = 0; n < count; ++n) add_to(call.of_queries + query[n] * key_width, of_queries[n], key_width);
  }
  for (Index n = 0; n < item.keys; ++n) {
    add_to(call.of_pool + places[n], of_keys[n], key_width);
    add_to(call.of_pool + places[n] + call.shape.value_start, of_values[n], value_width);
  }
}

// Takes the blocks of a sequence's weights one wrapped diagonal at a time. No two blocks of a diagonal share a query
// or a key, so threads need no locks, and every sum has a fixed order.
inline void add_sequence(ffi::ThreadPool& pool, const Call& call, Index sequence) {
  const Index start = call.sequences.start(sequence), length = call.sequences.length(sequence);
  const Index token_blocks = ceil_div(length, kTokens);
  const Index diagonals = std::max(token_blocks, ceil_div(call.visible(sequence, start + length - 1), kKeys));
  for (Index diagonal = 0; diagonal < diagonals; ++diagonal) {
    std::vector<Item> items;
    Index pairs = 0;
    for (Index block = 0; block < token_blocks; ++block) {
      const Index token = start + block * kTokens, tokens = std::min(kTokens, length - block * kTokens);
      const Index key = (block + diagonal) % diagonals * kKeys;
      const Index keys = std::min(kKeys, call.visible(sequence, token + tokens - 1) - key);
      if (keys <= 0) continue;
      pairs += tokens * keys;
      for (Index head = 0; head < call.key_heads; ++head) items.push_back({sequence, token, tokens, head, key, keys});
    }
    const Index threads = threads_for(pool, pairs * call.heads * call.shape.width);
    parallel_for(pool, threads, items.size(), [&](Index item) { add_gradients(call, items[item]); });
  }
}

// A query's baseline is its output times that output's gradient, less the gradient of its log-sum-exp.
ffi::Error differentiate(ffi::ThreadPool pool, Any queries, Any cache, Ints edges, Ints past, Ints table,
                         Floats log_totals, Floats baselines, Any of_out, float scale, int64_t value_start,
                         int64_t causal, int64_t every, FloatsOut of_queries, FloatsOut of_cache) {
  const PagedSequences sequences(edges, past, table, cache, every, every * dim(cache, 1));
  HLA_REQUIRE(sequences.fit(dim(queries, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const Call call{sequences,
                  Reals(queries),
                  Reals(cache),
                  Reals(of_out),
                  log_totals.typed_data(),
                  baselines.typed_data(),
                  writable(of_queries, 0, 1),
                  writable(of_cache, 0, 1),
                  {dim(cache, 3), dim(queries, 2), value_start, dim(of_out, 2)},
                  dim(queries, 1),
                  dim(cache, 2),
                  causal != 0,
                  scale};
  // One after another, since sequences may share pages.
  for (Index sequence = 0; sequence < sequences.count(); ++sequence)
    if (sequences.length(sequence) > 0) add_sequence(pool, call, sequence);
  return ffi::Error::Success();
}

HLA_HANDLER(hla_attention_backward, differentiate,
            .Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Any>()
                .Attr<float>("scale").Attr<int64_t>("value_start").Attr<int64_t>("causal").Attr<int64_t>("every")
                .Ret<Floats>().Ret<Floats>());

}  // namespace hla::attention::backward
