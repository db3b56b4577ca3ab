// The backward pass of KDA's recurrence, token by token.
//
// A decay cannot be undone, since it may be zero. So a first sweep keeps the state at the start of each chunk, and the
// reverse sweep computes one chunk's states again before it goes back through them.
#include <cmath>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::kda_backward {

// The recurrence's inputs, or their gradients, as [tokens, heads, ...].
template <class Float>
struct Inputs {
  Float *q, *k, *v, *log_decay, *beta;
};

// One head of one sequence. A state has a row for each key channel, padded with zeros to whole vectors. `at` numbers a
// token's head among all tokens' heads.
class Head {
 public:
  Head(Inputs<const float> in, Inputs<float> of, const float* of_out, Index keys, Index values)
      : in_(in), of_(of), of_out_(of_out), keys_(keys), values_(values), stride_(round_up(values, kLanes)) {}

  // The head's tokens are `apart` places apart. `of_state` starts as the final state's gradient, and ends as the
  // first's.
  void run(Index first, Index apart, Index tokens, const float* initial, float* of_state) {
    const Index chunk = std::max<Index>(8, std::sqrt(tokens) / 4), chunks = ceil_div(tokens, chunk);
    const Index size = keys_ * stride_, step = size + stride_;
    static thread_local Scratch memory;
    float* starts = memory.floats((chunks + 2) * size + chunk * step + 3 * stride_ + round_up(keys_, kLanes));
    float *state = starts + chunks * size, *change = state + size, *steps = change + size;
    given_ = steps + chunk * step, update_ = given_ + stride_, of_error_ = update_ + stride_,
    decay_ = of_error_ + stride_;

    for (Index i = 0; i < keys_; ++i)
      pad(initial + i * values_, state + i * stride_), pad(of_state + i * values_, change + i * stride_);
    for (Index c = 0; c < chunks; ++c) {
      std::copy_n(state, size, starts + c * size);
      if (c + 1 == chunks) break;
      for (Index t = c * chunk; t < (c + 1) * chunk; ++t) advance(first + t * apart, state, state, steps);
    }
    for (Index c = chunks - 1; c >= 0; --c) {
      const Index count = std::min(chunk, tokens - c * chunk), start = first + c * chunk * apart;
      for (Index t = 0; t < count; ++t)
        advance(start + t * apart, starts + c * size, steps + t * step, steps + t * step + size);
      for (Index t = count - 1; t >= 0; --t)
        retreat(start + t * apart, steps + t * step, steps + t * step + size, change);
    }
    for (Index i = 0; i < keys_; ++i) std::copy_n(change + i * stride_, values_, of_state + i * values_);
  }

 private:
  static constexpr int kMostVectors = 4;  // of a state's columns that one pass over its rows takes

  void pad(const float* from, float* to) const {
    for (Index j = 0; j < stride_; j += kLanes) store(to + j, load(from + j, values_ - j));
  }

  void read_decay(Index at) const {
    for (Index i = 0; i < keys_; i += kLanes) store(decay_ + i, exp(load(in_.log_decay + at * keys_ + i, keys_ - i)));
  }

  // Calls body(first column, number of vectors) for runs of a state's columns.
  template <class Body>
  HLA_INLINE void for_columns(Body body) const {
    for (Index j = 0; j < stride_; j += kMostVectors * kLanes)
      with_constant<kMostVectors>((stride_ - j) / kLanes, [&](auto vectors) { body(j, vectors); });
  }

  // decayed = decay * state;  error = v - decayed^T k;  state = decayed + k (beta error)^T
  void advance(Index at, float* state, float* decayed, float* error) const {
    const float* k = in_.k + at * keys_;
    read_decay(at), pad(in_.v + at * values_, error);
    for_columns([&](Index j, auto vectors) {
      Vec sums[kMostVectors] = {};
      for (Index i = 0, row = j; i < keys_; ++i, row += stride_) {
        for (int n = 0; n < vectors; ++n) {
          const Vec kept = load(state + row + n * kLanes) * decay_[i];
          store(decayed + row + n * kLanes, kept), sums[n] = fma(splat(k[i]), kept, sums[n]);
        }
      }
      for (int n = 0; n < vectors; ++n) {
        const Vec missing = load(error + j + n * kLanes) - sums[n];
        store(error + j + n * kLanes, missing), sums[n] = missing * in_.beta[at];
      }
      for (Index i = 0, row = j; i < keys_; ++i, row += stride_)
        for (int n = 0; n < vectors; ++n)
          store(state + row + n * kLanes, fma(splat(k[i]), sums[n], load(decayed + row + n * kLanes)));
    });
  }

  // Writes a token's gradients, and turns `change` from the gradient of the state after it into that of the one before.
  void retreat(Index at, const float* decayed, const float* error, float* change) const {
    const float *q = in_.q + at * keys_, *k = in_.k + at * keys_, beta = in_.beta[at];
    read_decay(at), pad(of_out_ + at * values_, given_);
    Vec of_beta{};
    for_columns([&](Index j, auto vectors) {
      Vec of_update[kMostVectors] = {};
      for (Index i = 0, row = j; i < keys_; ++i, row += stride_) {
        for (int n = 0; n < vectors; ++n) {
          const Vec total = fma(splat(q[i]), load(given_ + j + n * kLanes), load(change + row + n * kLanes));
          store(change + row + n * kLanes, total), of_update[n] = fma(splat(k[i]), total, of_update[n]);
        }
      }
      for (int n = 0; n < vectors; ++n, j += kLanes) {
        of_beta = fma(of_update[n], load(error + j), of_beta);
        store(update_ + j, load(error + j) * beta), store(of_error_ + j, of_update[n] * beta);
      }
    });
    of_.beta[at] = sum(of_beta);
    std::copy_n(of_error_, values_, of_.v + at * values_);

    const float read_update = dot(update_, given_, stride_);
    for (Index i = 0; i < keys_; ++i, decayed += stride_, change += stride_) {
      const Vec key = splat(-k[i]), decay = splat(decay_[i]);
      Vec sums[3] = {};
      for (Index j = 0; j < stride_; j += kLanes) {
        const Vec kept = load(decayed + j), after = load(change + j), of_error = load(of_error_ + j);
        const Vec of_kept = fma(key, of_error, after);
        sums[0] = fma(kept, load(given_ + j), sums[0]);
        sums[1] = fma(after, load(update_ + j), fma(-kept, of_error, sums[1]));
        sums[2] = fma(of_kept, kept, sums[2]);
        store(change + j, of_kept * decay);
      }
      sum_each<3>(sums);
      const Index place = at * keys_ + i;
      of_.q[place] = sums[0][0] + k[i] * read_update, of_.k[place] = sums[0][1], of_.log_decay[place] = sums[0][2];
    }
  }

  const Inputs<const float> in_;
  const Inputs<float> of_;
  const float* of_out_;
  const Index keys_, values_, stride_;
  float *given_, *update_, *of_error_, *decay_;  // one token's vectors
};

ffi::Error differentiate(ffi::ThreadPool pool, Floats q, Floats k, Floats v, Floats log_decay, Floats beta, Ints edges,
                         Floats states, Floats of_out, Floats of_finals, FloatsOut of_q, FloatsOut of_k, FloatsOut of_v,
                         FloatsOut of_log_decay, FloatsOut of_beta, FloatsOut of_states) {
  const Boundaries sequences(edges);
  const Index rows = dim(q, 0), heads = dim(q, 1), keys = dim(q, 2), values = dim(v, 2), size = keys * values;
  HLA_REQUIRE(sequences.fit(rows), kBadBoundaries);
  const auto result = [&](FloatsOut& out) { return writable(out, sequences.tokens(), rows); };
  const Inputs<const float> in{q.typed_data(), k.typed_data(), v.typed_data(), log_decay.typed_data(),
                               beta.typed_data()};
  const Inputs<float> of{result(of_q), result(of_k), result(of_v), result(of_log_decay), result(of_beta)};
  float* of_state = writable(of_states);
  std::copy_n(of_finals.typed_data(), of_finals.element_count(), of_state);
  const Index threads = threads_for(pool, sequences.tokens() * heads * size);
  parallel_for(pool, threads, sequences.count() * heads, [&](Index item) {
    const Index sequence = item / heads, tokens = sequences.length(sequence);
    if (tokens == 0) return;
    Head(in, of, of_out.typed_data(), keys, values)
        .run(sequences.start(sequence) * heads + item % heads, heads, tokens, states.typed_data() + item * size,
             of_state + item * size);
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_kda_backward, differentiate,
            .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Floats>()
                .Arg<Floats>().Arg<Floats>()
                .Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());

}  // namespace hla::kda_backward
