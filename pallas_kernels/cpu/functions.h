// Elementary functions on vectors, to a few units in the last place. NaN propagates.
#pragma once

#include "pallas_kernels/cpu/simd.h"

namespace hla {

// e^x = power * (1 + rest), where power is a power of two.
struct Exponential {
  Vec power, rest;

  HLA_INLINE explicit Exponential(Vec x) {
    x = at_most(at_least(x, splat(-87.f)), splat(88.f));
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const Vec shifted = fma(x, splat(1.44269504f), splat(12582912.f));
    const Vec n = shifted - 12582912.f;
    const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));
    Vec series = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) series = fma(series, r, splat(term));
    power = (Vec)(((Bits)shifted + 127) << 23);
    rest = fma(series * r, r, r);
  }
};

HLA_INLINE Vec exp(Vec x) {
  const Exponential e(x);
  return x < -87.f ? Vec{} : fma(e.power, e.rest, e.power);
}

// 2^x for x up to 0, and exactly 0 below -126.5. With `Coarse` it is right to 1e-4, which is finer than BF16.
template <bool Coarse = false>
HLA_INLINE Vec exp2(Vec x) {
  x = at_least(x, splat(-127.f));
  const Vec shifted = x + (12582912.f + 127), r = x - (shifted - (12582912.f + 127));
  Vec series = splat(Coarse ? 0.0545928247f : 0.000153707048f);
  if constexpr (Coarse) {
    for (float term : {0.242217838f, 0.693368601f, 1.f}) series = fma(series, r, splat(term));
  } else {
    HLA_UNROLL
    for (float term : {0.00133998483f, 0.00961837325f, 0.0555032904f, 0.240226485f, 0.693147206f, 1.f})
      series = fma(series, r, splat(term));
  }
  return series * (Vec)((Bits)shifted << 23);
}

HLA_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }
HLA_INLINE Vec silu(Vec x) { return x / (1.f + exp(-x)); }

// Uses e^2x - 1, which keeps the relative accuracy near zero.
HLA_INLINE Vec tanh(Vec x) {
  const Exponential e(at_most(x + x, splat(40.f)));
  const Vec grown = fma(e.power, e.rest, e.power - 1.f);
  return grown / (grown + 2.f);
}

// max(x, 0) + log(1 + u) with u = e^-|x|, and log(1 + u) = 2 atanh(u / (2 + u)).
HLA_INLINE Vec softplus(Vec x) {
  const Vec u = exp(x < 0.f ? x : -x);
  const Vec s = u / (2.f + u);
  Vec series = splat(1.f / 15);
  for (int n = 13; n > 0; n -= 2) series = fma(series, s * s, splat(1.f / n));
  return fma(s + s, series, at_least(x, Vec{}));
}

struct SineAndCosine {
  Vec sine, cosine;
};

// Whole quarter turns are taken off in double precision, so the error is as small at a million radians as at one.
inline SineAndCosine sine_and_cosine(Vec angle) {
  constexpr double kQuarterTurn = 1.5707963267948966, kRounder = 6755399441055744.0;
  Vec r;
  Bits quarters;
  for (int i = 0; i < kLanes; ++i) {
    const double shifted = angle[i] * (1 / kQuarterTurn) + kRounder;
    r[i] = angle[i] - (shifted - kRounder) * kQuarterTurn;
    quarters[i] = load_as<uint64_t>(&shifted);
  }
  Vec odd = splat(1.f / 362880), even = splat(-1.f / 3628800);
  for (float term : {-1.f / 5040, 1.f / 120, -1.f / 6}) odd = fma(odd, r * r, splat(term));
  for (float term : {1.f / 40320, -1.f / 720, 1.f / 24, -1.f / 2, 1.f}) even = fma(even, r * r, splat(term));
  odd = fma(odd * r, r * r, r);
  const auto swapped = (quarters & 1) != 0;
  return {(Vec)((Bits)(swapped ? even : odd) ^ (quarters & 2) << 30),
          (Vec)((Bits)(swapped ? odd : even) ^ ((quarters + 1) & 2) << 30)};
}

}  // namespace hla
