// KDA on a CPU, token by token. A head's state stays in cache for a whole chunk, so the plain
// recurrence needs less arithmetic than the matrix form, is right at any decay, and gives the same
// bits however a sequence is split.
#include <cmath>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::kda {

constexpr Index kChunk = 16;
constexpr int kStripVectors = kRegisters / 8;

// Up to kChunk tokens of one head, as inputs of the recurrence. Rows are padded to whole vectors.
struct Chunk {
  Index keys, values, stride;
  float *q, *k, *v, *decay, *kept_keys, *out, *strip, beta[kChunk];

  Chunk(Index keys, Index values) : keys(keys), values(values), stride(round_up(std::max(keys, values), kLanes)) {
    static thread_local Scratch memory;
    strip = memory.floats(6 * kChunk * stride + keys * kStripVectors * kLanes);
    for (float** part : {&q, &k, &v, &decay, &kept_keys, &out}) *part = std::exchange(strip, strip + kChunk * stride);
  }

  // The state's columns are independent, so each strip of columns runs through all the tokens in turn.
  void advance(float* state, Index tokens) const {
    for (Index i = 0; i < tokens * stride; i += kLanes) store(kept_keys + i, load(decay + i) * load(k + i));
    Index column = 0;
    for (; column + kStripVectors * kLanes <= values; column += kStripVectors * kLanes)
      advance_strip<kStripVectors>(state + column, tokens, column, kLanes);
    for (; column < values; column += kLanes) advance_strip<1>(state + column, tokens, column, values - column);
  }

  // Between tokens the strip lies in memory of its own: in the state, its rows would crowd a few sets of the cache.
  template <int Vectors>
  HLA_INLINE void advance_strip(float* state, Index tokens, Index column, Index lanes) const {
    const Index rows = keys, width = values;
    Vec recalled[Vectors] = {};  // what the decayed state holds for the next token's key
    for (Index i = 0; i < rows; ++i) {
      HLA_UNROLL
      for (int j = 0; j < Vectors; ++j)
        recalled[j] = fma(load(state + i * width + j * kLanes, lanes), splat(kept_keys[i]), recalled[j]);
    }
    for (Index t = 0; t < tokens; ++t) {
      const bool is_first = t == 0, is_last = t + 1 == tokens;
      const float *query = q + t * stride, *key = k + t * stride, *keep = decay + t * stride;
      const float *next_key = kept_keys + (is_last ? t : t + 1) * stride, *from = is_first ? state : strip;
      float* to = is_last ? state : strip;
      const Index from_step = is_first ? width : Vectors * kLanes, to_step = is_last ? width : Vectors * kLanes;
      Vec update[Vectors], read[Vectors] = {};
      HLA_UNROLL
      for (int j = 0; j < Vectors; ++j)
        update[j] = (load(v + t * stride + column + j * kLanes) - std::exchange(recalled[j], Vec{})) * beta[t];
      for (Index i = 0; i < rows; ++i, from += from_step, to += to_step) {
        const Vec keep_i = splat(keep[i]), key_i = splat(key[i]);
        const Vec query_i = splat(query[i]), next_key_i = splat(next_key[i]);
        HLA_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          const Vec next = fma(update[j], key_i, load(from + j * kLanes, lanes) * keep_i);
          store(to + j * kLanes, next, lanes);
          read[j] = fma(next, query_i, read[j]), recalled[j] = fma(next, next_key_i, recalled[j]);
        }
      }
      HLA_UNROLL
      for (int j = 0; j < Vectors; ++j) store(out + t * stride + column + j * kLanes, read[j]);
    }
  }
};

// The states are updated in place: each result aliases the argument of the same shape.
ffi::Error recurrence(ffi::ThreadPool pool, Floats q, Floats k, Floats v, Floats log_decay, Floats beta, Ints edges,
                      Floats, FloatsOut result, FloatsOut states) {
  const Boundaries sequences(edges);
  HLA_REQUIRE(sequences.fit(dim(q, 0)), kBadBoundaries);
  const Index heads = dim(q, 1), keys = dim(q, 2), values = dim(v, 2);
  float* out = writable(result, sequences.tokens(), dim(q, 0));
  const Index threads = threads_for(pool, 4 * sequences.tokens() * heads * keys * values);
  parallel_for(pool, threads, sequences.count() * heads, [&](Index item) {
    const Index sequence = item / heads, head = item % heads;
    Chunk chunk(keys, values);
    for (Index done = 0; done < sequences.length(sequence); done += kChunk) {
      const Index tokens = std::min(kChunk, sequences.length(sequence) - done);
      const Index first = (sequences.start(sequence) + done) * heads + head;
      for (Index t = 0, at = first; t < tokens; ++t, at += heads) {
        std::copy_n(q.typed_data() + at * keys, keys, chunk.q + t * chunk.stride);
        std::copy_n(k.typed_data() + at * keys, keys, chunk.k + t * chunk.stride);
        std::copy_n(v.typed_data() + at * values, values, chunk.v + t * chunk.stride);
        for (Index i = 0; i < keys; i += kLanes)
          store(chunk.decay + t * chunk.stride + i, exp(load(log_decay.typed_data() + at * keys + i, keys - i)));
        chunk.beta[t] = beta.typed_data()[at];
      }
      chunk.advance(states->typed_data() + item * keys * values, tokens);
      for (Index t = 0; t < tokens; ++t)
        std::copy_n(chunk.out + t * chunk.stride, values, out + (first + t * heads) * values);
    }
  });
  return ffi::Error::Success();
}

// The short causal convolution over one head's channels. Rows of the inputs are `inputs_stride`
// apart, and those of the history and the weights `stride`.
struct Convolution {
  Reals inputs;    // from the sequence's first token in this step
  float* history;  // the taps - 1 inputs before that
  const Reals& weights;
  Index weights_at, taps, width, inputs_stride, stride;

  Reals input(Index token) const {
    return token < 0 ? Reals(history + (token + taps - 1) * stride) : inputs.from(token * inputs_stride);
  }

  // Writes the results of `tokens` tokens from `first` on, `to_stride` apart.
  void apply(Index first, Index tokens, float* to, Index to_stride) const {
    static thread_local Scratch memory;
    const Index vectors = ceil_div(width, kLanes);
    Vec *own_weights = memory.room_for<Vec>((2 * taps - 1 + tokens) * vectors), *window = own_weights + taps * vectors;
    const auto widen = [vectors, width = width](const Reals row, Vec* floats) {
      for (Index i = 0; i < vectors; ++i) floats[i] = row.load(i * kLanes, width - i * kLanes);
    };
    for (Index tap = 0; tap < taps; ++tap) widen(weights.from(weights_at + tap * stride), own_weights + tap * vectors);
    for (Index t = 0; t < taps - 1 + tokens; ++t) widen(input(first + t + 1 - taps), window + t * vectors);
    for (Index t = 0; t < tokens; ++t, window += vectors, to += to_stride) {
      for (Index i = 0; i < vectors; ++i) {
        Vec total{};
        for (Index tap = 0; tap < taps; ++tap)
          total = fma(own_weights[tap * vectors + i], window[tap * vectors + i], total);
        store(to + i * kLanes, silu(total));
      }
    }
  }

  void forget() const {
    for (Index row = 0; row < taps - 1; ++row) std::fill_n(history + row * stride, width, 0.f);
  }

  void remember(Index tokens) const {
    for (Index row = 0; row < taps - 1; ++row) input(tokens + row + 1 - taps).copy(0, width, history + row * stride);
  }
};

void normalise(float* x, Index width, float scale) {
  const float factor = scale / std::sqrt(dot(x, x, width) + 1e-6f);
  for (Index i = 0; i < width; i += kLanes) store(x + i, load(x + i) * factor);
}

// Rows of one head lie far apart, where the hardware does not prefetch.
void prefetch_row(const Reals row, Index width) {
  for (Index i = 0; i < width * row.value_bytes(); i += kLineBytes) __builtin_prefetch(row.address(0) + i, 0, 2);
}

// Runs a KDA layer between its projections. A lower bound of zero selects the softplus decay.
ffi::Error gated(ffi::ThreadPool pool, Any q, Any k, Any v, Floats decay, Floats beta, Any gate, Any taps_buffer,
                 Any log_rate_buffer, Any bias_buffer, Any gain_buffer, Ints edges, Ints past, Ints slots, Floats,
                 Floats, float lower_bound, int64_t silu_gate, float eps, AnyOut result, FloatsOut states,
                 FloatsOut histories) {
  const Boundaries sequences(edges);
  HLA_REQUIRE(sequences.fit(dim(q, 0)), kBadBoundaries);
  for (Index s = 0; s < sequences.count(); ++s) {
    const Index slot = slots.typed_data()[s];
    HLA_REQUIRE(sequences.length(s) == 0 || (0 <= slot && slot < dim(*states, 0)), "a state slot is out of range");
  }
  const Index key_heads = dim(q, 1), keys = dim(q, 2), heads = dim(v, 1), values = dim(v, 2), decays = dim(decay, 2);
  const Index sharing = heads / key_heads, taps = dim(taps_buffer, 0), channels = dim(taps_buffer, 2);
  const Reals tap_weights(taps_buffer), log_rates(log_rate_buffer), biases(bias_buffer), gains(gain_buffer);
  const Reals gates(gate);
  const RealsOut out(result, sequences.tokens());

  const Index threads = threads_for(pool, 4 * sequences.tokens() * heads * keys * values);
  parallel_for(pool, threads, sequences.count() * key_heads, [&](Index item) {
    const Index sequence = item / key_heads, key_head = item % key_heads;
    const Index start = sequences.start(sequence), length = sequences.length(sequence);
    if (length == 0) return;
    const Index slot = slots.typed_data()[sequence], first_head = key_head * sharing;
    // The convolution of `width` of this key head's channels, from `channel` on, read from `head` of `inputs`.
    const auto convolution = [&](const Any& inputs, Index head, Index channel, Index width) {
      const Index stride = key_heads * channels, at = key_head * channels + channel;
      const Reals from = Reals(inputs).from((start * dim(inputs, 1) + head) * dim(inputs, 2));
      float* history = histories->typed_data() + slot * (taps - 1) * stride + at;
      return Convolution{from, history, tap_weights, at, taps, width, dim(inputs, 1) * dim(inputs, 2), stride};
    };
    const Convolution all[] = {convolution(q, key_head, 0, keys), convolution(k, key_head, keys, keys),
                               convolution(v, first_head, 2 * keys, sharing * values)};
    float* first_state = states->typed_data() + (slot * heads + first_head) * keys * values;
    if (past.typed_data()[sequence] == 0) {
      std::fill_n(first_state, sharing * keys * values, 0.f);
      for (const Convolution& each : all) each.forget();
    }
    Chunk chunk(keys, values);

    const auto prepare_keys = [&](Index token, Index t) {
      for (const Convolution& each : all) prefetch_row(each.input(token + kChunk), each.width);
      normalise(chunk.q + t * chunk.stride, keys, 1 / std::sqrt(float(keys)));
      normalise(chunk.k + t * chunk.stride, keys, 1);
    };
    // `at` counts heads, from the step's first token.
    const auto prepare_gates = [&](Index head, float rate, Index at, Index t) {
      const float* z = decay.typed_data() + at * decays;
      prefetch_row(gates.from(at * values), values);
      prefetch_row(Reals(z + 4 * heads * decays), decays);
      float* keep = chunk.decay + t * chunk.stride;
      for (Index i = 0; i < decays; i += kLanes) {
        const Vec biased = load(z + i, decays - i) + biases.load(head * decays + i, decays - i);
        store(keep + i, exp(lower_bound == 0 ? -rate * softplus(biased) : lower_bound * sigmoid(rate * biased)));
      }
      std::fill(keep + decays, keep + keys, keep[0]);
      chunk.beta[t] = sigmoid(splat(beta.typed_data()[at]))[0];
    };
    const auto finish = [&](Index at, Index t) {
      const float* read = chunk.out + t * chunk.stride;
      const float factor = 1 / std::sqrt(dot(read, read, values) / values + eps);
      for (Index i = 0; i < values; i += kLanes) {
        const Vec z = gates.load(at * values + i, values - i), open = silu_gate ? silu(z) : sigmoid(z);
        out.store(at * values + i, load(read + i) * factor * gains.load(i, values - i) * open, values - i);
      }
    };
    for (Index done = 0; done < length; done += kChunk) {
      const Index tokens = std::min(kChunk, length - done);
      all[0].apply(done, tokens, chunk.q, chunk.stride);
      all[1].apply(done, tokens, chunk.k, chunk.stride);
      for (Index t = 0; t < tokens; ++t) prepare_keys(done + t, t);
      for (Index nth = 0; nth < sharing; ++nth) {
        const Index head = first_head + nth, first = (start + done) * heads + head;
        convolution(v, head, 2 * keys + nth * values, values).apply(done, tokens, chunk.v, chunk.stride);
        const float rate = exp(log_rates.load(head, 1))[0];
        for (Index t = 0; t < tokens; ++t) prepare_gates(head, rate, first + t * heads, t);
        chunk.advance(first_state + nth * keys * values, tokens);
        for (Index t = 0; t < tokens; ++t) finish(first + t * heads, t);
      }
    }
    for (const Convolution& each : all) each.remember(length);
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_kda, recurrence,
            .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Floats>().Ret<Floats>().Ret<Floats>());
HLA_HANDLER(hla_gated_kda, gated,
            .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Floats>().Arg<Floats>().Arg<Any>()
                .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>()
                .Arg<Floats>().Arg<Floats>()
                .Attr<float>("lower_bound").Attr<int64_t>("silu_gate").Attr<float>("eps")
                .Ret<Any>().Ret<Floats>().Ret<Floats>());

}  // namespace hla::kda
