// The rounding of activations to INT8, as int8_inputs.py defines it.
#pragma once

#include "pallas_kernels/cpu/buffers.h"

namespace hla::matmul {

constexpr int kInputGroup = 128, kGroupVectors = kInputGroup / kLanes;

// Adding it rounds a small float to an integer, and leaves that in the low bits.
constexpr float kRounder = 12582912.f;

// Replaces a group's values by their codes, still as floats, and returns the scale.
HLA_INLINE float round_group(Vec (&values)[kGroupVectors]) {
  // Magnitudes are compared as integers, where NaN is the greatest and so spreads to the scale.
  const auto greater = [](Vec a, Vec b) { return (Vec)((SignedBits)a > (SignedBits)b ? (Bits)a : (Bits)b); };
  Vec largest{};
  HLA_UNROLL
  for (const Vec& each : values) largest = greater(largest, (Vec)((Bits)each & 0x7fffffffu));
  reduce_each<1>(&largest, greater);
  const float magnitude = largest[0], factor = 127 / std::max(magnitude, 1e-30f);
  HLA_UNROLL
  for (Vec& each : values) each = (each * factor + kRounder) - kRounder;
  return magnitude * (1.f / 127);
}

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

// Writes a row's rounded values as floats, for weights that no integer kernel takes.
inline void round_row(const Reals x, Index inputs, float* to) {
  for (Index at = 0; at < inputs; at += kInputGroup) {
    Vec codes[kGroupVectors];
    load_group(x.from(at), inputs - at, codes);
    const float scale = round_group(codes);
    for (Index i = 0; i < kGroupVectors; ++i) store(to + at + i * kLanes, codes[i] * scale, inputs - at - i * kLanes);
  }
}

}  // namespace hla::matmul
