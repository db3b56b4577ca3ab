// Products of query heads with cached rows. Each head has a vector lane to itself, so no
// sum crosses lanes and a head's result does not depend on how the heads are grouped.
#pragma once

#include "pallas_kernels/cpu/simd.h"

namespace hla {

constexpr int kHeadVectors = 3;                        // the widest group of heads
constexpr int kRowsAtOnce = kRegisters == 32 ? 8 : 4;  // with kHeadVectors, fills the registers

// Scales queries [heads, width], and transposes them into the first lanes of [width, lanes].
inline void spread_heads(const float* queries, Index heads, Index width, float scale, Index lanes, float* to) {
  for (Index head = 0; head < heads; ++head)
    for (Index i = 0; i < width; ++i) to[i * lanes + head] = queries[head * width + i] * scale;
}

// sums[r][v] += the sum over i of scalar(r, i) * vectors[i][v], in order of i.
template <int Rows, int Vectors, class Scalar>
HLA_INLINE void accumulate(Vec (&sums)[Rows][Vectors], const float* vectors, Index count, Scalar scalar) {
  for (Index i = 0; i < count; ++i, vectors += Vectors * kLanes) {
    HLA_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(scalar(r, i));
      HLA_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, load(vectors + v * kLanes), sums[r][v]);
    }
  }
}

}  // namespace hla
