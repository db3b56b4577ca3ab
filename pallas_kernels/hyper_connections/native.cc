// Reads from and writes to the streams of hyper-connections; see reference.py.
#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"

namespace hla::hyper_connections {

// Divides each row of a square matrix by its sum plus `eps`. With the strides swapped, it does so for each column.
void normalise(float* matrix, Index count, Index row_stride, Index column_stride, float eps) {
  for (Index r = 0; r < count; ++r, matrix += row_stride) {
    float total = 0;
    for (Index c = 0; c < count; ++c) total += matrix[c * column_stride];
    for (Index c = 0; c < count; ++c) matrix[c * column_stride] /= total + eps;
  }
}

// Turns logits into a doubly stochastic matrix, in place.
void sinkhorn(float* matrix, Index count, float eps, Index iterations) {
  for (float* row = matrix; row < matrix + count * count; row += count) {
    const float peak = *std::max_element(row, row + count);
    for (Index c = 0; c < count; c += kLanes) store(row + c, exp(load(row + c, count - c) - peak), count - c);
  }
  normalise(matrix, count, count, 1, 0);
  for (Index i = 0; i < count * count; ++i) matrix[i] += eps;
  normalise(matrix, count, 1, count, eps);
  for (Index done = 1; done < iterations; ++done) {
    normalise(matrix, count, count, 1, eps);
    normalise(matrix, count, 1, count, eps);
  }
}

ffi::Error read_streams(ffi::ThreadPool pool, Floats streams, Floats logits, Any scales, Any bias, float eps,
                        int64_t iterations, FloatsOut result, FloatsOut output_shares, FloatsOut stream_shares) {
  const Index count = dim(streams, 1), width = dim(streams, 2);
  float* x = writable(result);
  parallel_rows(pool, dim(streams, 0), count * width, [&](Index token) {
    const auto logit = [&](Index part, Index nth) {
      const Index at = part * count + nth;
      return logits.typed_data()[token * dim(logits, 1) + at] * Reals(scales).load(part, 1)[0] +
             Reals(bias).load(at, 1)[0];
    };
    float *to = x + token * width, *matrix = stream_shares->typed_data() + token * count * count;
    for (Index s = 0; s < count; ++s) {
      const Vec share = sigmoid(splat(logit(0, s))) + eps;
      const float* from = streams.typed_data() + (token * count + s) * width;
      for (Index i = 0; i < width; i += kLanes)
        store(to + i, (s ? load(to + i, width - i) : Vec{}) + share * load(from + i, width - i), width - i);
      output_shares->typed_data()[token * count + s] = 2 * sigmoid(splat(logit(1, s)))[0];
    }
    for (Index i = 0; i < count * count; ++i) matrix[i] = logit(2, i);
    sinkhorn(matrix, count, eps, iterations);
  });
  return ffi::Error::Success();
}

// The result is the first argument's memory.
ffi::Error write_streams(ffi::ThreadPool pool, Floats, Floats output_shares, Floats stream_shares, Any out,
                         FloatsOut streams) {
  const Index count = dim(*streams, 1), width = dim(*streams, 2);
  parallel_rows(pool, dim(*streams, 0), count * count * width, [&](Index token) {
    static thread_local Scratch memory;
    Vec* old = memory.room_for<Vec>(count);
    float* own = streams->typed_data() + token * count * width;
    const float* matrix = stream_shares.typed_data() + token * count * count;
    for (Index i = 0; i < width; i += kLanes) {
      const Vec added = Reals(out).load(token * width + i, width - i);
      for (Index s = 0; s < count; ++s) old[s] = load(own + s * width + i, width - i);
      for (Index s = 0; s < count; ++s) {
        Vec mixed = output_shares.typed_data()[token * count + s] * added;
        for (Index from = 0; from < count; ++from) mixed += matrix[from * count + s] * old[from];
        store(own + s * width + i, mixed, width - i);
      }
    }
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_read_streams, read_streams,
            .Arg<Floats>().Arg<Floats>().Arg<Any>().Arg<Any>().Attr<float>("eps").Attr<int64_t>("iterations")
                .Ret<Floats>().Ret<Floats>().Ret<Floats>());
HLA_HANDLER(hla_write_streams, write_streams, .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Any>().Ret<Floats>());

}  // namespace hla::hyper_connections
