// Readers of stored weights, for the float32 kernel. Each turns one step of a row, 2 * kLanes values, into
// two float vectors, in the order that its format gives for free. The activations are arranged to match.
#pragma once

#include "pallas_kernels/matmul/weights.h"

namespace hla::matmul {

constexpr int kStep = 2 * kLanes;
constexpr int kGroup = 32;  // MXFP4 values that share a scale

// The usual order: the even-numbered values, then the odd-numbered.
struct EvenOdd {
  static HLA_INLINE Pair split(Vec first, Vec second) { return {evens(first, second), odds(first, second)}; }
};

// The last step of a row, of which only `count` values exist.
template <class Value>
HLA_INLINE Pair split_partial(const Value* from, Index count) {
  return EvenOdd::split(load(from, count), count > kLanes ? load(from + kLanes, count - kLanes) : Vec{});
}

// `from` moves a reader to a row and column, and positions count values from there. A reader
// decodes kSteps steps together: `at` is where they start, and `nth` picks one. Its values must
// still be multiplied by kFactor, a power of two.
struct Float32Reader {
  using Order = EvenOdd;
  static constexpr int kValuesPerLine = 16, kSteps = 1, kFactor = 1;
  const float* data;
  Index inputs;

  HLA_INLINE Float32Reader from(Index row, Index column) const { return {data + row * inputs + column, inputs}; }
  HLA_INLINE Pair step(Index at, int) const { return Order::split(load(data + at), load(data + at + kLanes)); }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

struct Bfloat16Reader {
  using Order = EvenOdd;
  static constexpr int kValuesPerLine = 32, kSteps = 1, kFactor = 1;
  const uint16_t* data;
  Index inputs;

  HLA_INLINE Bfloat16Reader from(Index row, Index column) const { return {data + row * inputs + column, inputs}; }
  HLA_INLINE Pair step(Index at, int) const { return split_bfloat16(load_as<Bits>(data + at)); }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

// Reads a row of activations in the order of the weights' reader.
template <class Order>
struct InputReader {
  static constexpr int kSteps = 1;
  Reals row;

  HLA_INLINE Pair step(Index at, int) const { return partial(at, kStep); }
  HLA_INLINE Pair partial(Index at, Index count) const {
    return Order::split(row.load(at, count), row.load(at + kLanes, count - kLanes));
  }
};

}  // namespace hla::matmul
