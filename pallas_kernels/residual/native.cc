// RMSNorm and LayerNorm, and the mix of attention residuals fused with RMSNorm.
#include <cmath>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::residual {

float inverse_rms(const float* x, Index width, float eps) { return 1 / std::sqrt(dot(x, x, width) / width + eps); }

void rms_norm(const float* x, const Reals& gain, Index width, float eps, float* to) {
  const float factor = inverse_rms(x, width, eps);
  for (Index i = 0; i < width; i += kLanes)
    store(to + i, load(x + i, width - i) * factor * gain.load(i, width - i), width - i);
}

// Calls body(row, its result) for the rows in use, and zeroes the others.
template <class Body>
ffi::Error for_each_row(ffi::ThreadPool& pool, const Ints& edges, Index reads, FloatsOut& result, Body body) {
  constexpr Index kRowsPerItem = 8;
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(*result, 0)), kBadBoundaries);
  const Index rows = used.tokens(), width = dim(*result, 1);
  float* out = writable(result, rows, dim(*result, 0));
  parallel_for(pool, threads_for(pool, rows * width * reads), ceil_div(rows, kRowsPerItem), [&](Index item) {
    for (Index row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row)
      body(row, out + row * width);
  });
  return ffi::Error::Success();
}

// With an empty bias this is RMSNorm, and otherwise LayerNorm.
ffi::Error norm(ffi::ThreadPool pool, Floats x, Any gain_buffer, Any bias_buffer, Ints edges, float eps,
                FloatsOut result) {
  const Index width = dim(x, 1);
  const Reals gain(gain_buffer), bias(bias_buffer);
  const bool centred = bias_buffer.element_count() > 0;
  return for_each_row(pool, edges, 1, result, [&](Index row, float* out) {
    const float* from = x.typed_data() + row * width;
    if (!centred) return rms_norm(from, gain, width, eps, out);
    Vec total{};
    for (Index i = 0; i < width; i += kLanes) total += load(from + i, width - i);
    const float mean = sum(total) / width;
    for (Index i = 0; i < width; ++i) out[i] = from[i] - mean;
    rms_norm(out, gain, width, eps, out);
    for (Index i = 0; i < width; i += kLanes)
      store(out + i, load(out + i, width - i) + bias.load(i, width - i), width - i);
  });
}

ffi::Error mix_norm(ffi::ThreadPool pool, Floats sources, Ints count_buffer, Any score_gain, Any score_weight,
                    Any gain_buffer, Ints edges, float eps, FloatsOut result) {
  const Index count = *count_buffer.typed_data(), width = dim(sources, 2), stride = dim(sources, 1) * width;
  HLA_REQUIRE(1 <= count && count <= dim(sources, 0), "the count of sources is out of range");
  const Reals gain(gain_buffer);
  std::vector<float> probe(round_up(width, kLanes));
  for (Index i = 0; i < width; i += kLanes)
    store(&probe[i], Reals(score_gain).load(i, width - i) * Reals(score_weight).load(i, width - i));

  return for_each_row(pool, edges, 3 * count, result, [&](Index row, float* out) {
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
      store(out + i, mixed, width - i);
    }
    rms_norm(out, gain, width, eps, out);
  });
}

HLA_HANDLER(hla_norm, norm, .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>().Attr<float>("eps").Ret<Floats>());
HLA_HANDLER(hla_mix_norm, mix_norm,
            .Arg<Floats>().Arg<Ints>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Ints>().Attr<float>("eps").Ret<Floats>());

}  // namespace hla::residual
