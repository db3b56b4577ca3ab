// Products of small float32 matrices in the cache, as sums of outer products. Backward passes are built from them.
#pragma once

#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/dot_products.h"

namespace hla::outer {

constexpr int kRows = 6, kVectors = kRegisters == 32 ? 4 : 2;  // of a tile of sums, which fills the registers
constexpr Index kColumns = kVectors * kLanes;

// Rows of floats. They are a vector longer than whole tiles, so that a column does not fall into few cache sets.
struct Matrix {
  float* data;
  Index stride;

  static constexpr Index stride_for(Index columns) { return round_up(columns, kColumns) + kLanes; }
  float* operator[](Index row) const { return data + row * stride; }
  Matrix from_column(Index column) const { return {data + column, stride}; }
};

template <int Rows, int Vectors, bool Transposed>
void multiply_tile(Matrix out, Matrix a, Matrix b, Index depth, bool adds) {
  const Index down = Transposed ? 1 : a.stride, across = Transposed ? a.stride : 1;
  Vec sums[Rows][Vectors];
  for_each_cell<Rows, Vectors>([&](int r, int v) { sums[r][v] = Vec{}, __builtin_prefetch(out[r] + v * kLanes); });
  const float *left = a.data, *right = b.data;
  _Pragma("GCC unroll 2") for (Index i = 0; i < depth; ++i, left += across, right += b.stride) {
    for_each_cell<Rows, Vectors>(
        [&](int r, int v) { sums[r][v] = fma(splat(left[r * down]), load(right + v * kLanes), sums[r][v]); });
  }
  if (adds) for_each_cell<Rows, Vectors>([&](int r, int v) { sums[r][v] += load(out[r] + v * kLanes); });
  for_each_cell<Rows, Vectors>([&](int r, int v) { store(out[r] + v * kLanes, sums[r][v]); });
}

// Computes out = a b, or out += a b, in whole vectors of columns. With Transposed, `a` is stored as [depth, rows].
template <bool Transposed = false>
void multiply(Matrix out, Matrix a, Matrix b, Index rows, Index depth, Index columns, bool adds = false) {
  for (Index column = 0; column < columns; column += kColumns) {
    with_constant<kVectors>(ceil_div(columns - column, kLanes), [&](auto vectors) {
      for (Index row = 0; row < rows; row += kRows) {
        const Matrix tile{out[row] + column, out.stride}, left{Transposed ? a.data + row : a[row], a.stride};
        with_constant<kRows>(rows - row, [&](auto count) {
          multiply_tile<count, decltype(vectors)::value, Transposed>(tile, left, b.from_column(column), depth, adds);
        });
      }
    });
  }
}

// Copies `width` values, and fills the rest of the last vector with zeros.
HLA_INLINE void read_padded(const Reals from, Index width, float* to) {
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) store(to + i, from.load(i, kLanes));
  if (i < width) store(to + i, from.load(i, width - i));
}

// Transposes `rows` rows of `width` values, `stride` apart, and pads both sides to whole vectors.
inline void read_transposed(const Reals from, Index stride, Index rows, Index width, Matrix to) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index i = 0; i < width; i += kLanes) {
      Vec square[kLanes];
      HLA_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = from.load(std::min(row + r, rows - 1) * stride + i, width - i);
      transpose(square);
      HLA_UNROLL
      for (int r = 0; r < kLanes; ++r) store(to[i + r] + row, square[r]);
    }
  }
}

}  // namespace hla::outer
