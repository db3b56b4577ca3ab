// The rounding of activations to INT8, as int8_inputs.py defines it.
#pragma once

#include "pallas_kernels/cpu/buffers.h"

namespace hla::matmul {

constexpr int kInputGroup = 128, kGroupVectors = kInputGroup / kLanes;

// Adding it rounds a small float to an integer, and leaves that in the low bits.
constexpr float kRounder = 12582912.f;

// Returns the codes of values, still as floats.
HLA_INLINE Vec code_of(Vec values, float factor) { return (values * factor + kRounder) - kRounder; }

// Loads the group that starts `x`, with zeros after its first `count` values.
HLA_INLINE void load_group(const Reals x, Index count, Vec (&values)[kGroupVectors]) {
  if (count >= kInputGroup) {
    HLA_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) values[i] = x.load(i * kLanes, kLanes);
  } else {
    HLA_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) values[i] = x.load(i * kLanes, count - i * kLanes);
  }
}

// Calls body(start, factor from values to codes, scale from codes to values) for each group of a row.
template <class Body>
HLA_INLINE void for_each_group(const Reals x, Index inputs, Body body) {
  constexpr int kTogether = 4;  // groups whose reductions and divisions share instructions
  // Magnitudes are compared as integers, where NaN is the greatest and so spreads to the scale.
  const auto greater = [](Vec a, Vec b) { return (Vec)((SignedBits)a > (SignedBits)b ? (Bits)a : (Bits)b); };
  for (Index first = 0; first < inputs; first += kTogether * kInputGroup) {
    const Index groups = std::min<Index>(kTogether, ceil_div(inputs - first, kInputGroup));
    Vec largest[kTogether] = {};
    for (Index g = 0, at = first; g < groups; ++g, at += kInputGroup) {
      Vec values[kGroupVectors], own{};
      load_group(x.from(at), inputs - at, values);
      HLA_UNROLL
      for (const Vec& each : values) own = greater(own, (Vec)((Bits)each & 0x7fffffffu));
      largest[g] = own;
    }
    reduce_each<kTogether>(largest, greater);
    const Vec factors = 127.f / at_least(largest[0], splat(1e-30f)), scales = largest[0] * (1.f / 127);
    for (Index g = 0; g < groups; ++g) body(first + g * kInputGroup, factors[g], scales[g]);
  }
}

// Writes a row's rounded values as floats, for weights that no integer kernel takes.
inline void round_row(const Reals x, Index inputs, float* to) {
  for_each_group(x, inputs, [&](Index start, float factor, float scale) {
    for (Index i = start; i < std::min(inputs, start + kInputGroup); i += kLanes)
      store(to + i, code_of(x.load(i, inputs - i), factor) * scale, inputs - i);
  });
}

}  // namespace hla::matmul
