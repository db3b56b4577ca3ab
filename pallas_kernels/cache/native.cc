// Writes to the KV cache, alone and fused with RoPE. The first result is the first argument's memory.
#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/scaled_rows.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::cache {

// Calls body(token, its sequence) on the pool.
template <class Body>
void for_each_token(ffi::ThreadPool& pool, const PagedSequences& sequences, Index values, Body body) {
  parallel_rows(pool, sequences.tokens(), values, [&](Index token) { body(token, sequences.sequence_of(token)); });
}

// Where the scaled row of one key head lies, if the pool's key heads are numbered across all its tokens.
inline char* place_of(AnyOut& cache, Index key_head) {
  return static_cast<char*>(cache->untyped_data()) + key_head * dim(*cache, -1);
}

ffi::Error write_rows(ffi::ThreadPool pool, Any cache, Any rows, Ints edges, Ints past, Ints table,
                      ScaledArgument layout, int64_t tokens, int64_t page_size, AnyOut result) {
  const PagedSequences sequences(edges, past, table, cache, tokens, page_size);
  HLA_REQUIRE(sequences.fit(dim(rows, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const ScaledRows scaled(cache, layout);
  HLA_REQUIRE(scaled.fit_exactly(dim(rows, -1)), kBadScaledRows);
  const Index width = rows.element_count() / std::max<Index>(1, dim(rows, 0));
  const RealsOut out(*result);
  for_each_token(pool, sequences, width, [&](Index token, Index sequence) {
    const Index position = sequences.position(sequence, token);
    if ((position + 1) % tokens) return;
    const Index row = sequences.row(sequence, position / tokens);
    const Reals own = Reals(rows).from(token * width);
    if (!scaled) return out.copy(row * width, width, own);
    for (Index head = 0; head * scaled.width() < width; ++head)
      scaled.encode(own.from(head * scaled.width()), place_of(result, row * (width / scaled.width()) + head));
  });
  return ffi::Error::Success();
}

// The rotation of one position.
class Rotation {
 public:
  Rotation(Index position, const Floats& frequencies, float scale) : pairs_(frequencies.element_count()) {
    static thread_local Scratch memory;
    turns_ = memory.room_for<SineAndCosine>(ceil_div(pairs_, kLanes));
    for (Index i = 0; i < pairs_; i += kLanes) {
      const SineAndCosine turn = sine_and_cosine(load(frequencies.typed_data() + i, pairs_ - i) * float(position));
      turns_[i / kLanes] = {turn.sine * scale, turn.cosine * scale};
    }
  }

  // Writes a head of `width` channels, turned. As in the reference, the result first has the head's own precision.
  void apply(const Reals head, Index width, const RealsOut& out, Index at) const {
    const auto write = [&](Index channel, Vec v, Index count) {
      out.store(at + channel, head.value_bytes() == 2 ? (Vec)(round_to_bfloat16(v) & 0xffff0000u) : v, count);
    };
    for (Index i = 0; i < pairs_; i += kLanes) {
      const auto [sine, cosine] = turns_[i / kLanes];
      const Vec a = head.load(i, pairs_ - i), b = head.load(pairs_ + i, pairs_ - i);
      write(i, a * cosine - b * sine, pairs_ - i);
      write(pairs_ + i, b * cosine + a * sine, pairs_ - i);
    }
    out.copy(at + 2 * pairs_, width - 2 * pairs_, head.from(2 * pairs_));
  }

 private:
  Index pairs_;
  SineAndCosine* turns_;
};

ffi::Error rotate_and_cache(ffi::ThreadPool pool, Any cache, Any q, Any k, Any v, Floats frequencies, Ints edges,
                            Ints past, Ints table, ScaledArgument layout, float scale, AnyOut new_cache,
                            AnyOut new_q) {
  const PagedSequences sequences(edges, past, table, cache, 1, dim(cache, 1));
  HLA_REQUIRE(sequences.fit(dim(q, 0)), kBadBoundaries);
  HLA_REQUIRE(sequences.pages_exist(), kBadPages);
  const Index heads = dim(q, 1), key_heads = dim(k, 1), width = dim(q, 2);
  const ScaledRows scaled(cache, layout);
  HLA_REQUIRE(scaled.fit_exactly(2 * width), kBadScaledRows);
  const RealsOut queries(new_q, sequences.tokens());
  for_each_token(pool, sequences, (heads + 2 * key_heads) * width, [&](Index token, Index sequence) {
    const Index position = sequences.position(sequence, token);
    const Rotation rotation(position, frequencies, scale);
    for (Index at = token * heads * width, head = 0; head < heads; ++head, at += width)
      rotation.apply(Reals(q).from(at), width, queries, at);
    static thread_local Scratch memory;
    float* unscaled = memory.floats(2 * width);
    const RealsOut rows = scaled ? RealsOut(unscaled) : RealsOut(*new_cache);
    for (Index head = 0; head < key_heads; ++head) {
      const Index from = (token * key_heads + head) * width;
      const Index place = sequences.row(sequence, position) * key_heads + head, to = scaled ? 0 : place * 2 * width;
      rotation.apply(Reals(k).from(from), width, rows, to);
      rows.copy(to + width, width, Reals(v).from(from));
      if (scaled) scaled.encode(Reals(unscaled), place_of(new_cache, place));
    }
  });
  return ffi::Error::Success();
}

#define HLA_PAGES .Arg<Ints>().Arg<Ints>().Arg<Ints>().OptionalArg<Ints>()
HLA_HANDLER(hla_write_rows, write_rows,
            .Arg<Any>().Arg<Any>() HLA_PAGES.Attr<int64_t>("tokens").Attr<int64_t>("page_size").Ret<Any>());
HLA_HANDLER(hla_rotate_and_cache, rotate_and_cache,
            .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Floats>() HLA_PAGES
                .Attr<float>("scale").Ret<Any>().Ret<Any>());

}  // namespace hla::cache
