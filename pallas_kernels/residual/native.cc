// RMSNorm and LayerNorm, the mix of attention residuals fused with RMSNorm, gates and residual sums.
#include <cmath>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::residual {

float inverse_rms(const float* x, Index width, float eps) { return 1 / std::sqrt(dot(x, x, width) / width + eps); }

void rms_norm(const float* x, const Reals gain, float gain_offset, Index width, float eps, const RealsOut out,
              Index at) {
  const float factor = inverse_rms(x, width, eps);
  for (Index i = 0; i < width; i += kLanes)
    out.store(at + i, load(x + i, width - i) * factor * (gain.load(i, width - i) + gain_offset), width - i);
}

// Calls body(row, the result, room for one row) for the rows in use, and zeroes the others.
template <class Body>
ffi::Error for_each_row(ffi::ThreadPool& pool, const Ints& edges, Index reads, AnyOut& result, Body body) {
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(*result, 0)), kBadBoundaries);
  const Index width = dim(*result, 1);
  const RealsOut out(result, used.tokens());
  parallel_rows(pool, used.tokens(), width * reads, [&](Index row) {
    static thread_local Scratch memory;
    body(row, out, memory.floats(width));
  });
  return ffi::Error::Success();
}

// With an empty bias this is RMSNorm, and otherwise LayerNorm.
ffi::Error norm(ffi::ThreadPool pool, Any x, Any gain_buffer, Any bias_buffer, Ints edges, float eps, float gain_offset,
                AnyOut result) {
  const Index width = dim(x, 1);
  const Reals gain(gain_buffer), bias(bias_buffer);
  const bool centred = bias_buffer.element_count() > 0;
  return for_each_row(pool, edges, 1, result, [&](Index row, const RealsOut& out, float* spare) {
    const float* from = Reals(x).floats(row * width, width, spare);
    if (!centred) return rms_norm(from, gain, gain_offset, width, eps, out, row * width);
    Vec total{};
    for (Index i = 0; i < width; i += kLanes) total += load(from + i, width - i);
    const float mean = sum(total) / width;
    for (Index i = 0; i < width; ++i) spare[i] = from[i] - mean;
    rms_norm(spare, gain, gain_offset, width, eps, RealsOut(spare), 0);
    for (Index i = 0; i < width; i += kLanes)
      out.store(row * width + i, load(spare + i, width - i) + bias.load(i, width - i), width - i);
  });
}

ffi::Error mix_norm(ffi::ThreadPool pool, Floats sources, Ints count_buffer, Any score_gain, Any score_weight,
                    Any gain_buffer, Ints edges, float eps, AnyOut result) {
  const Index count = *count_buffer.typed_data(), width = dim(sources, 2), stride = dim(sources, 1) * width;
  HLA_REQUIRE(1 <= count && count <= dim(sources, 0), "the count of sources is out of range");
  const Reals gain(gain_buffer);
  std::vector<float> probe(round_up(width, kLanes));
  for (Index i = 0; i < width; i += kLanes)
    store(&probe[i], Reals(score_gain).load(i, width - i) * Reals(score_weight).load(i, width - i));

  return for_each_row(pool, edges, 3 * count, result, [&](Index row, const RealsOut& out, float* spare) {
    static thread_local Scratch memory;
    float *shares = memory.floats(count), total = 0;
    const float* first = sources.typed_data() + row * width;
    for (Index s = 0; s < count; ++s)
      shares[s] = dot(first + s * stride, probe.data(), width) * inverse_rms(first + s * stride, width, eps);
    const float peak = *std::max_element(shares, shares + count);
    for (Index s = 0; s < count; ++s) total += shares[s] = exp(splat(shares[s] - peak))[0];
    for (Index s = 0; s < count; ++s) shares[s] /= total;
    for (Index i = 0; i < width; i += kLanes) {
      Vec mixed{};
      for (Index s = 0; s < count; ++s) mixed = fma(splat(shares[s]), load(first + s * stride + i, width - i), mixed);
      store(spare + i, mixed, width - i);
    }
    rms_norm(spare, gain, 0, width, eps, out, row * width);
  });
}

// base + x * sigmoid(gate). The base and the gate are empty where there are none. A gate may have one column, and a
// base one row.
ffi::Error gated_sum(ffi::ThreadPool pool, Any base, Any x, Any gate, Ints edges, AnyOut result) {
  const Index width = dim(x, 1), gates = gate.element_count() ? dim(gate, 1) : 0;
  return for_each_row(pool, edges, 4, result, [&](Index row, const RealsOut& out, float*) {
    const Reals added = Reals(base).from(base.dimensions().size() > 1 ? row * width : 0);
    for (Index i = 0, at = row * width; i < width; i += kLanes, at += kLanes) {
      Vec value = Reals(x).load(at, width - i);
      if (gates) value *= sigmoid(gates == 1 ? splat(Reals(gate).load(row, 1)[0]) : Reals(gate).load(at, width - i));
      out.store(at, base.element_count() ? added.load(i, width - i) + value : value, width - i);
    }
  });
}

// The result is the first argument's memory.
ffi::Error add_to_sum(ffi::ThreadPool pool, Floats, Ints index, Any x, Ints edges, FloatsOut sums) {
  const Boundaries used(edges);
  const Index nth = *index.typed_data(), width = dim(x, 1);
  HLA_REQUIRE(used.fit(dim(x, 0)), kBadBoundaries);
  HLA_REQUIRE(0 <= nth && nth < dim(*sums, 0), "the index of the sum is out of range");
  parallel_rows(pool, used.tokens(), width, [&](Index row) {
    float* to = sums->typed_data() + (nth * dim(x, 0) + row) * width;
    const Reals from = Reals(x).from(row * width);
    for (Index i = 0; i < width; i += kLanes)
      store(to + i, load(to + i, width - i) + from.load(i, width - i), width - i);
  });
  return ffi::Error::Success();
}

// Says for each row whether all its values are finite.
ffi::Error finite_rows(ffi::ThreadPool pool, Any x, ffi::ResultBuffer<ffi::PRED> result) {
  const Index width = dim(x, 1);
  parallel_rows(pool, dim(x, 0), width, [&](Index row) {
    const Reals values = Reals(x).from(row * width);
    Vec zeros{};  // unless a value is infinite or NaN
    for (Index i = 0; i < width; i += kLanes) zeros += values.load(i, width - i) * 0.f;
    result->typed_data()[row] = sum(zeros) == 0;
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_finite_rows, finite_rows, .Arg<Any>().Ret<ffi::Buffer<ffi::PRED>>());
HLA_HANDLER(hla_norm, norm,
            .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Ints>().Attr<float>("eps").Attr<float>("gain_offset").Ret<Any>());
HLA_HANDLER(hla_mix_norm, mix_norm,
            .Arg<Floats>().Arg<Ints>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Ints>().Attr<float>("eps").Ret<Any>());
HLA_HANDLER(hla_gated_sum, gated_sum, .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Ints>().Ret<Any>());
HLA_HANDLER(hla_add_to_sum, add_to_sum, .Arg<Floats>().Arg<Ints>().Arg<Any>().Arg<Ints>().Ret<Floats>());

}  // namespace hla::residual
