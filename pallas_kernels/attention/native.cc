// Paged attention, over selected positions or over all visible ones.
#include "pallas_kernels/attention/packed_block.h"
#include "pallas_kernels/attention/softmax.h"
#include "pallas_kernels/attention/streamed_block.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::attention {

constexpr Index kMostQueries = 192;          // that share one packing of the rows
constexpr Index kMostSplitFloats = 8 << 20;  // of softmaxes that wait to be merged

// A query's rows are cut into parts, each with a softmax of its own, and the parts are merged in order. Threads can
// then share one token's context, as in flash-decoding, and give the same bits as one thread.
inline Index part_end(Index start) { return start + std::max<Index>(256, start / 8 / kBlock * kBlock); }

inline std::vector<Index> part_edges(Index entries) {
  std::vector<Index> edges{0};
  while (edges.back() < entries) edges.push_back(part_end(edges.back()));
  return edges;
}

struct Call {
  const PagedSequences& sequences;
  Reals queries, pool;
  ScaledRows scaled;
  RowShape shape;
  Index heads, key_heads, picks;
  const int32_t* selected;
  bool causal;
  float scale;

  Index sharing() const { return heads / key_heads; }
  Index head_bytes() const { return shape.width * pool.value_bytes(); }

  // Counts the rows that a token may see.
  Index visible(Index sequence, Index token) const {
    return sequences.visible(sequence, causal ? token : sequences.start(sequence + 1) - 1);
  }
};

// Consecutive tokens of one sequence, consecutive key heads, and some of the query heads that share each.
struct Item {
  Index token, tokens, key_head, key_heads, head, heads;
};

// The queries of one item. They are numbered by key head, then token, then head.
template <class Dot>
class Attender {
 public:
  Attender(const Call& call, Item item, Scratch& query_memory, Scratch& block_memory)
      : call_(call),
        item_(item),
        sequence_(call.sequences.sequence_of(item.token)),
        visible_(call.visible(sequence_, item.token + item.tokens - 1)),
        each_(item.tokens * item.heads),
        block_memory_(block_memory),
        word_stride_(round_up(ceil_div(call.shape.key_width, Dot::kValuesPerWord), kLanes)),
        words_(query_memory.floats(count() * word_stride_)) {
    const Index width = call.shape.key_width;
    for (Index n = 0; n < count(); ++n) {
      const Reals values = call.queries.from(query(n) * width);
      for (Index word = 0, i = 0; i < width; word += kLanes, i += kLanes * Dot::kValuesPerWord)
        store(words_ + n * word_stride_ + word, load_words<Dot>(values, i, width - i));
    }
    for (Index n = 0; n < each_; ++n) visible_to_[n] = call.visible(sequence_, item.token + n / item.heads);
  }

  Index count() const { return item_.key_heads * each_; }
  Index entries() const { return call_.picks ? call_.picks : visible_; }

  // The index of the item's nth query among all tokens' heads.
  Index query(Index n) const {
    const Index key_head = item_.key_head + n / each_, token = item_.token + n % each_ / item_.heads;
    return token * call_.heads + key_head * call_.sharing() + item_.head + n % item_.heads;
  }

  // Computes each query's softmax over the part of its entries from `start` on.
  void attend(Index start, float* softmaxes) const {
    const Index size = Softmax::floats_needed(call_.shape), end = std::min(entries(), part_end(start));
    for (Index n = 0; n < count(); ++n) Softmax(softmaxes + n * size, call_.shape).clear();
    RowList lists[2];
    Index next = list_rows(start, end, lists[0]);
    for (Index first = start, turn = 0; lists[turn].count > 0; first += kBlock, turn ^= 1) {
      const bool is_last = next >= end;  // the next part is then most likely this thread's next work
      next = list_rows(next, is_last ? std::min(entries(), end + kBlock) : end, lists[turn ^ 1]);
      absorb_block(lists[turn], lists[lists[turn ^ 1].count ? turn ^ 1 : turn], first, softmaxes);
      if (is_last) break;
    }
  }

 private:
  // Lists the visible rows among entries `entry` to `end`, until the list is full. Returns the next entry.
  Index list_rows(Index entry, Index end, RowList& rows) const {
    const Index head_bytes = call_.head_bytes(), row_bytes = call_.key_heads * head_bytes;
    Index count = 0;
    while (entry < end && count < kBlock) {
      const Index position = call_.picks ? call_.selected[item_.token * call_.picks + entry] : entry;
      const Index run =
          call_.picks ? 1 : std::min({end - entry, kBlock - count, call_.sequences.consecutive_rows(position)});
      entry += run;
      if (position < 0 || position >= visible_) continue;
      const Index first = call_.sequences.row(sequence_, position) * row_bytes + item_.key_head * head_bytes;
      for (Index n = 0; n < run; ++n) rows.at[count++] = first + n * row_bytes;
    }
    if (count > 0) std::fill(rows.at + count, rows.at + kBlock, rows.at[count - 1]);
    rows.count = count;
    return entry;
  }

  // Prefetches the `later` rows meanwhile. Without a selection, `first` is the position of the block's first row.
  void absorb_block(const RowList& rows, const RowList& later, Index first, float* softmaxes) const {
    const RowShape shape = call_.shape;
    const Index head_bytes = call_.head_bytes();
    Index seen[kMostQueries];
    for (Index n = 0; n < each_; ++n) seen[n] = call_.picks ? rows.count : std::min(rows.count, visible_to_[n] - first);
    static thread_local Scratch decoded_memory;
    const ReadableRows<Dot> readable(call_.pool, call_.scaled, head_bytes, rows, decoded_memory);
    RowListPrefetcher ahead(call_.pool, later, item_.key_heads * head_bytes);
    const auto absorb_tile = [&](const auto& block, Index key_head, Index n, auto count) {
      const Index at = key_head * each_ + n;
      const QueryTile tile{words_ + at * word_stride_, softmaxes + at * Softmax::floats_needed(shape), word_stride_,
                           seen + n};
      absorb<Dot, count>(block, shape, tile, call_.scale * kLog2E);
    };

    const auto try_streaming = [&](auto widens) {
      using Streamed = StreamedBlock<Dot, widens>;
      if (each_ > Streamed::kMostQueries || !Streamed::can_read(readable.values(), shape)) return false;
      for (Index key_head = 0; key_head < item_.key_heads; ++key_head) {
        const Streamed block(readable.of_key_head(key_head), shape, readable.list(), ahead);
        with_constant<Streamed::kMostQueries>(each_, [&](auto count) { absorb_tile(block, key_head, 0, count); });
      }
      return true;
    };
    if (try_streaming(std::false_type{})) return;
    if constexpr (Dot::kValuesPerWord == 1) {
      if (try_streaming(std::true_type{})) return;
    }

    constexpr int kRows = Dot::kTileRows;
    const Index calls = PackedBlock<Dot>::kPrefetchCalls + 2 * ceil_div(each_, kRows);
    const PackedBlock<Dot> block(shape, block_memory_, ahead, ceil_div(later.count * head_bytes, calls));
    for (Index key_head = 0; key_head < item_.key_heads; ++key_head) {
      block.pack(readable.of_key_head(key_head), readable.list());
      for (Index n = 0; n < each_; n += kRows) {
        if (seen[std::min(each_, n + kRows) - 1] <= 0) continue;
        with_constant<kRows>(each_ - n, [&](auto count) { absorb_tile(block, key_head, n, count); });
      }
    }
  }

  const Call& call_;
  const Item item_;
  const Index sequence_, visible_, each_;
  Scratch& block_memory_;
  const Index word_stride_;
  float* const words_;
  Index visible_to_[kMostQueries];
};

// `splits` is the number of items that each will become, by parts of the rows.
inline std::vector<Item> plan_items(const Call& call, Index threads, Index splits) {
  const PagedSequences& sequences = call.sequences;
  const Index tokens = sequences.tokens(), sharing = call.sharing();
  // Neighbouring tokens share their rows, unless each has its own selection.
  const Index together = call.picks ? 1 : std::max<Index>(1, kMostQueries / sharing);
  std::vector<Item> tiles, items;
  for (Index s = 0; s < sequences.count(); ++s)
    for (Index t = 0; t < sequences.length(s); t += together)
      tiles.push_back({sequences.start(s) + t, std::min(together, sequences.length(s) - t)});
  if (tiles.empty()) return items;

  // Single tokens are bound by memory, where sequential reads are fastest, so they take consecutive key heads.
  const Index wanted = ceil_div(threads, tiles.size() * splits);
  const Index run = Index(tiles.size()) == tokens ? ceil_div(call.key_heads, wanted) : 1;
  const Index groups = std::max(ceil_div(sharing, kMostQueries), ceil_div(wanted, ceil_div(call.key_heads, run)));
  const Index group = std::min(sharing, round_up(ceil_div(sharing, groups), 6));
  for (const Item& tile : tiles)
    for (Index key_head = 0; key_head < call.key_heads; key_head += run)
      for (Index head = 0; head < sharing; head += group)
        items.push_back({tile.token, tile.tokens, key_head, std::min(run, call.key_heads - key_head), head,
                         std::min(group, sharing - head)});
  return items;
}

thread_local Scratch query_memory, block_memory, softmax_memory, split_memory;

template <class Dot>
void attend_all(ffi::ThreadPool& pool, const Call& call, const RealsOut& out, float* log_totals) {
  const PagedSequences& sequences = call.sequences;
  const RowShape shape = call.shape;
  const Index pairs = sequences.pairs(call.picks ? call.picks : std::numeric_limits<Index>::max());
  const Index threads = threads_for(pool, pairs * call.heads * (shape.key_width + shape.value_width));
  const Index size = Softmax::floats_needed(shape), queries = sequences.tokens() * call.heads;
  const std::vector<Index> edges = part_edges(call.picks ? call.picks : sequences.most_rows());
  const Index parts = edges.size() - 1;
  const bool is_split =
      threads > 1 && parts > 1 && sequences.tokens() < 4 * threads && parts * queries * size <= kMostSplitFloats;
  const std::vector<Item> items = plan_items(call, threads, is_split ? parts : 1);
  const auto write = [&](const Softmax& softmax, Index query) {
    log_totals[query] = softmax.write(out, query * shape.value_width, shape.value_width);
  };

  if (!is_split) {
    return parallel_for(pool, threads, items.size(), [&](Index item) {
      const Attender<Dot> attender(call, items[item], query_memory, block_memory);
      const Index count = attender.count();
      float *merged = softmax_memory.floats(2 * count * size), *part = merged + count * size;
      attender.attend(0, merged);
      for (Index start = part_end(0); start < attender.entries(); start = part_end(start)) {
        attender.attend(start, part);
        for (Index n = 0; n < count; ++n) Softmax(merged + n * size, shape).merge({part + n * size, shape});
      }
      for (Index n = 0; n < count; ++n) write({merged + n * size, shape}, attender.query(n));
    });
  }
  float* all = split_memory.floats(queries * parts * size);
  parallel_for(pool, threads, items.size() * parts, [&](Index item) {
    const Attender<Dot> attender(call, items[item / parts], query_memory, block_memory);
    float* own = softmax_memory.floats(attender.count() * size);
    attender.attend(edges[item % parts], own);
    for (Index n = 0; n < attender.count(); ++n)
      std::copy_n(own + n * size, size, all + (attender.query(n) * parts + item % parts) * size);
  });
  parallel_for(pool, threads_for(pool, queries * parts * size), queries, [&](Index query) {
    const Softmax merged(all + query * parts * size, shape);
    for (Index part = 1; part < parts; ++part) merged.merge({all + (query * parts + part) * size, shape});
    write(merged, query);
  });
}

// `selected` has no columns for dense attention. With a BF16 `dot`, the queries and the pool are exact in BF16.
ffi::Error attend(ffi::ThreadPool pool, Any queries, Any cache, Ints edges, Ints past, Ints table, Ints selected,
                  ScaledArgument layout, float scale, int64_t value_start, int64_t causal, int64_t every, int64_t dot,
                  AnyOut result, FloatsOut totals) {
  const PagedSequences sequences(edges, past, table, cache, every, every * dim(cache, 1));
  HLA_REQUIRE(sequences.fit(dim(queries, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const RowShape shape{dim(cache, 3), dim(queries, 2), value_start, dim(*result, 2)};
  const ScaledRows scaled(cache, layout);
  HLA_REQUIRE(scaled.fit(std::max(shape.key_width, value_start + shape.value_width)), kBadScaledRows);
  const Call call{sequences,     Reals(queries),   Reals(cache),          scaled,      shape, dim(queries, 1),
                  dim(cache, 2), dim(selected, 1), selected.typed_data(), causal != 0, scale};
  const RealsOut out(result, sequences.tokens());
  float* log_totals = totals->typed_data();
  std::fill_n(log_totals, totals->element_count(), kMasked);
  if (is_bfloat16(DotKind(dot))) {
    with_bfloat16_dot([&](auto kind) { attend_all<decltype(kind)>(pool, call, out, log_totals); });
  } else {
    attend_all<Float32Dot>(pool, call, out, log_totals);
  }
  return ffi::Error::Success();
}

HLA_HANDLER(hla_attention, attend,
            .Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().OptionalArg<Ints>()
                .Attr<float>("scale").Attr<int64_t>("value_start").Attr<int64_t>("causal")
                .Attr<int64_t>("every").Attr<int64_t>("dot").Ret<Any>().Ret<Floats>());

}  // namespace hla::attention
