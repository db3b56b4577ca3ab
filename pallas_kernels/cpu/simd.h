// Vector arithmetic for the instruction set that this file is compiled for.
//
// Everything is built with contraction off and calls fma() by name, so a value's rounding never
// depends on how the compiler treated the loop around it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HLA_INLINE inline __attribute__((always_inline))
#define HLA_UNROLL _Pragma("GCC unroll 32")

namespace hla {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Index = int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class V>
HLA_INLINE V load_as(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

HLA_INLINE Vec splat(float x) { return x - Vec{}; }
HLA_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
HLA_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// The overloads with `count` touch only that many values, or a whole vector if there are more.
HLA_INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  Vec v{};
  for (Index i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

HLA_INLINE void store(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  for (Index i = 0; i < count; ++i) to[i] = v[i];
}

HLA_INLINE Vec load(const uint16_t* bfloat16, Index count) {
  HalfBits half{};
  if (count >= kLanes) {
    half = load_as<HalfBits>(bfloat16);
  } else {
    for (Index i = 0; i < count; ++i) half[i] = bfloat16[i];
  }
  return (Vec)(__builtin_convertvector(half, Bits) << 16);
}

// E4M3. Its subnormal codes are converted as integers, since XLA has the processor flush subnormal floats.
HLA_INLINE Vec load_fp8(const uint8_t* codes, Index count) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  using Signed = int32_t __attribute__((vector_size(4 * kLanes)));
  Bytes bytes{};
  if (count >= kLanes) {
    bytes = load_as<Bytes>(codes);
  } else {
    for (Index i = 0; i < count; ++i) bytes[i] = codes[i];
  }
  const Signed code = __builtin_convertvector(__builtin_convertvector(bytes, HalfBits), Signed), size = code & 127;
  const Signed small = (Signed)(__builtin_convertvector(size, Vec) * (1.f / 512)), is_small = size < 8;
  const Signed magnitude = (small & is_small) | (((size << 20) + (120 << 23)) & ~is_small) | (size == 127);
  return (Vec)((Bits)magnitude | (Bits)(code & 128) << 24);
}

HLA_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Both return a NaN in `x` as it is, so that a fault stays visible.
HLA_INLINE Vec at_least(Vec x, Vec floor) { return x < floor ? floor : x; }
HLA_INLINE Vec at_most(Vec x, Vec ceiling) { return x > ceiling ? ceiling : x; }

// Picks values by index from the concatenation of `a` and `b`.
template <int... Number>
HLA_INLINE Vec pick(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Number...);
#else
  return __builtin_shuffle(a, b, Bits{Number...});
#endif
}

template <int First, int... Lane>
HLA_INLINE Vec alternate(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return pick<(2 * Lane + First)...>(a, b);
}

// The even-numbered, or odd-numbered, values of `a` followed by `b`.
HLA_INLINE Vec evens(Vec a, Vec b) { return alternate<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
HLA_INLINE Vec odds(Vec a, Vec b) { return alternate<1>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// Lane r of to[i] becomes rows[r][at + i].
HLA_INLINE void load_transposed(const float* const* rows, Index at, Vec (&to)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Moves between 128-bit halves are slow, so the loads do them.
  HLA_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const auto half = [&](int r) { return load_as<__m128>(rows[r] + at + i); };
    const auto two = [&](int r) { return _mm256_set_m128(half(r + 4), half(r)); };
    const Vec a = _mm256_shuffle_ps(two(0), two(1), 0x44), b = _mm256_shuffle_ps(two(2), two(3), 0x44);
    const Vec c = _mm256_shuffle_ps(two(0), two(1), 0xee), d = _mm256_shuffle_ps(two(2), two(3), 0xee);
    to[i] = _mm256_shuffle_ps(a, b, 0x88), to[i + 1] = _mm256_shuffle_ps(a, b, 0xdd);
    to[i + 2] = _mm256_shuffle_ps(c, d, 0x88), to[i + 3] = _mm256_shuffle_ps(c, d, 0xdd);
  }
#else
  HLA_UNROLL
  for (int r = 0; r < kLanes; ++r) to[r] = load(rows[r] + at);
  for (int left = kLanes; left > 1; left /= 2) {
    Vec next[kLanes];
    HLA_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = evens(to[2 * i], to[2 * i + 1]);
      next[i + kLanes / 2] = odds(to[2 * i], to[2 * i + 1]);
    }
    std::copy_n(next, kLanes, to);
  }
#endif
}

// One level of sum_each, at which each vector's sum is still spread over Width lanes.
template <int Width>
HLA_INLINE Vec add_neighbours(Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Moves between 128-bit halves are slow, so only the last level has them.
  if constexpr (Width > 2) return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  return _mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21);
#else
  return evens(a, b) + odds(a, b);
#endif
}

// Sums the lanes of each of Count vectors. Sum i ends in lane i % kLanes of v[i / kLanes], and is
// formed by the same tree of additions whatever i and Count are.
template <int Count, int Width = kLanes>
HLA_INLINE void sum_each(Vec* v) {
  if constexpr (Width > 1) {
    HLA_UNROLL
    for (int i = 0; i < Count; i += 2) v[i / 2] = add_neighbours<Width>(v[i], v[i + 1 < Count ? i + 1 : i]);
    sum_each<(Count + 1) / 2, Width / 2>(v);
  }
}

HLA_INLINE float sum(Vec v) {
  sum_each<1>(&v);
  return v[0];
}

inline float dot(const float* a, const float* b, Index count) {
  Vec total{};
  for (Index i = 0; i < count; i += kLanes) total = fma(load(a + i, count - i), load(b + i, count - i), total);
  return sum(total);
}

// Calls body(std::integral_constant<int, n>) for a run-time n in 1..Most.
template <int Most, class Body>
HLA_INLINE void with_constant(Index n, Body&& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace hla
