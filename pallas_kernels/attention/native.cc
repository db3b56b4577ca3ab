// Paged attention, over selected positions or over all visible ones.
#include "pallas_kernels/attention/softmax.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::attention {

constexpr Index kRowsAhead = 8;

thread_local Scratch working;

// Calls body with the layout, ByRow or ByQuery, that suits this number of queries.
template <class Body>
void with_form(Index queries, RowShape shape, Body body) {
  if (queries <= kFewQueries && shape.key_width % kLanes == 0 && shape.value_width % kLanes == 0)
    return with_constant<kFewQueries>(queries, [&](auto count) { body(ByRow<count>{}); });
  with_constant<kHeadVectors>(ceil_div(queries, kLanes), [&](auto vectors) { body(ByQuery<vectors>{}); });
}

// `selected` has no columns for dense attention.
ffi::Error attend(ffi::ThreadPool pool, Floats queries, Any cache, Ints edges, Ints past, Ints table, Ints selected,
                  float scale, int64_t value_start, int64_t causal, int64_t every, FloatsOut result,
                  FloatsOut totals) {
  const PagedSequences sequences(edges, past, table, cache, every, every * dim(cache, 1));
  HLA_REQUIRE(sequences.fit(dim(queries, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const Index tokens = sequences.tokens(), heads = dim(queries, 1), key_heads = dim(cache, 2), picks = dim(selected, 1);
  const RowShape shape{dim(cache, 3), dim(queries, 2), value_start, dim(*result, 2), key_heads > 1};
  const Reals rows(cache);
  float* out = writable(result, tokens, dim(queries, 0));
  std::fill_n(totals->typed_data(), totals->element_count(), kMasked);

  const Index pairs = sequences.pairs(picks ? picks : std::numeric_limits<Index>::max());
  const Index threads = threads_for(pool, pairs * heads * (shape.key_width + shape.value_width));
  // Wide groups of heads reuse each row more; narrow ones keep all threads busy on few tokens.
  const Index sharing = heads / key_heads, vectors = ceil_div(sharing, kLanes);
  const Index wanted =
      std::max(ceil_div(vectors, kHeadVectors), ceil_div(threads, std::max<Index>(1, tokens * key_heads)));
  const Index group_size = ceil_div(vectors, wanted) * kLanes, groups = ceil_div(sharing, group_size);

  // Where few heads share a key, neighbouring tokens fill the lanes, unless each has its own selection.
  const Index together = picks || groups > 1 ? 1 : std::max<Index>(1, kHeadVectors * kLanes / sharing);
  std::vector<Index> starts;
  for (Index s = 0; s < sequences.count(); ++s)
    for (Index t = 0; t < sequences.length(s); t += together) starts.push_back(sequences.start(s) + t);
  const Index tiles = starts.size();
  starts.push_back(tokens);

  // Decoding is memory-bound, and sequential reads are fastest, so a work item takes consecutive key heads.
  const Index fewest_runs = ceil_div(threads, std::max<Index>(1, tiles * groups));
  const Index run = tiles == tokens && tokens <= sequences.count() ? ceil_div(key_heads, fewest_runs) : 1;

  parallel_for(pool, threads, ceil_div(key_heads, run) * tiles * groups, [&](Index item) {
    const Index key_head = item / groups / tiles * run, own_key_heads = std::min(run, key_heads - key_head);
    const Index tile = item / groups % tiles, first = item % groups * group_size;
    const Index token = starts[tile], count = starts[tile + 1] - token, sequence = sequences.sequence_of(token);
    const Index visible = sequences.visible(sequence, causal ? token + count - 1 : sequences.start(sequence + 1) - 1);
    const Index added = picks ? picks : visible;
    const Index reach = causal && !picks ? sequences.position(sequence, token) + 1 : added * every;
    const Index first_query = token * heads + key_head * sharing + first;
    Queries own{first_query, count, std::min(group_size, sharing - first), heads, reach, every};
    const auto position_of = [&](Index i) { return picks ? selected.typed_data()[token * picks + i] : i; };
    const auto is_visible = [&](Index position) { return 0 <= position && position < visible; };
    const auto row_of = [&](Index position) { return sequences.row(sequence, position) * key_heads + key_head; };
    with_form(count * own.heads, shape, [&](auto form) {
      using Running = Softmax<decltype(form)>;
      float* memory = working.floats(own_key_heads * Running::floats_needed(shape));
      std::vector<Running> softmaxes;
      for (Index n = 0; n < own_key_heads; ++n, own.first += sharing, memory += Running::floats_needed(shape))
        softmaxes.emplace_back(queries.typed_data(), own, scale, shape, memory);
      for (Index i = 0; i < added; ++i) {
        if (!is_visible(position_of(i))) continue;
        if ((shape.scattered || picks) && i + kRowsAhead < added && is_visible(position_of(i + kRowsAhead)))
          rows.prefetch(row_of(position_of(i + kRowsAhead)) * shape.width, own_key_heads * shape.width);
        Index row = row_of(position_of(i));
        for (Running& softmax : softmaxes) softmax.add(rows, row++);
      }
      for (Running& softmax : softmaxes) softmax.write(out, totals->typed_data());
    });
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_attention, attend,
            .Arg<Floats>().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                .Attr<float>("scale").Attr<int64_t>("value_start").Attr<int64_t>("causal")
                .Attr<int64_t>("every").Ret<Floats>().Ret<Floats>());

}  // namespace hla::attention
