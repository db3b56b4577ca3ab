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
using SignedBits = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));    // four to a lane
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));
using QuarterBits = uint8_t __attribute__((vector_size(kLanes)));
constexpr int kVectorBytes = 4 * kLanes, kLineBytes = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class V>
HLA_INLINE V load_as(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Loads the first `count` lanes, or all if there are fewer. The others are zero, and their memory is not touched.
template <class V>
HLA_INLINE V load_as(const void* from, Index count) {
  constexpr Index kLaneBytes = sizeof(V{}[0]), kCount = sizeof(V) / kLaneBytes;
  if (count >= kCount) return load_as<V>(from);
  const Index bytes = std::max<Index>(0, count) * kLaneBytes;
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(mask, from);
#endif
  V v{};
  std::memcpy(&v, from, bytes);
  return v;
}

template <class V>
HLA_INLINE void store_as(void* to, V v, Index count = sizeof(V)) {
  constexpr Index kLaneBytes = sizeof(v[0]), kCount = sizeof(V) / kLaneBytes;
  if (count >= kCount) return (void)std::memcpy(to, &v, sizeof v);
  const V copy = v;  // only this one has to be in memory
  std::memcpy(to, &copy, std::max<Index>(0, count) * kLaneBytes);
}

HLA_INLINE Vec splat(float x) { return x - Vec{}; }
HLA_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
HLA_INLINE void store(float* to, Vec v) { store_as(to, v); }

// The overloads with `count` touch only that many values, or a whole vector if there are more.
HLA_INLINE Vec load(const float* from, Index count) { return load_as<Vec>(from, count); }
HLA_INLINE void store(float* to, Vec v, Index count) { store_as(to, v, count); }

// GCC's own conversions between these widths take several instructions.
HLA_INLINE Bits widen(HalfBits half) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)half);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)half);
#else
  return __builtin_convertvector(half, Bits);
#endif
}

HLA_INLINE Bits widen(QuarterBits bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return widen(__builtin_convertvector(bytes, HalfBits));
#endif
}

HLA_INLINE QuarterBits low_bytes(Bits words) {
#if defined(__AVX512F__)
  return (QuarterBits)_mm512_cvtepi32_epi8((__m512i)words);
#else
  return __builtin_convertvector(__builtin_convertvector(words, HalfBits), QuarterBits);
#endif
}

HLA_INLINE Vec to_floats(SignedBits integers) { return __builtin_convertvector(integers, Vec); }

HLA_INLINE Vec load(const uint16_t* bfloat16, Index count) {
  return (Vec)(widen(load_as<HalfBits>(bfloat16, count)) << 16);
}

struct Pair {
  Vec even, odd;
};

// Widens the two BF16 values in each lane.
HLA_INLINE Pair split_bfloat16(Bits both) { return {(Vec)(both << 16), (Vec)(both & 0xffff0000u)}; }

// Rounds to the nearest BF16, which is then in the high half of each lane. The low half is arbitrary.
HLA_INLINE Bits round_to_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  return v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

HLA_INLINE void store(uint16_t* bfloat16, Vec v, Index count) {
  store_as(bfloat16, __builtin_convertvector(round_to_bfloat16(v) >> 16, HalfBits), count);
}

// Decodes the E4M3 code in each lane's low byte. Subnormal codes are converted as integers, since XLA has the
// processor flush subnormal floats.
HLA_INLINE Vec decode_fp8(Bits code) {
  const SignedBits size = (SignedBits)code & 127;
  const SignedBits small = (SignedBits)(to_floats(size) * (1.f / 512)), is_small = size < 8;
  const SignedBits magnitude = (small & is_small) | (((size << 20) + (120 << 23)) & ~is_small) | (size == 127);
  return (Vec)((Bits)magnitude | (code & 128) << 24);
}

// Rounds to the nearest E4M3, saturating at ±448, and returns the codes.
HLA_INLINE QuarterBits encode_fp8(Vec v) {
  Vec size = (Vec)((Bits)v & 0x7fffffffu);
  size = size > 448.f ? splat(448.f) : size;
  const Bits bits = (Bits)size, normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Bits small = (Bits)(size + 16384.f) & 15;  // the sum's last place is E4M3's least subnormal
  return low_bytes((v != v ? 127 + Bits{} : size < 1.f / 64 ? small : normal) | ((Bits)v >> 24 & 128));
}

HLA_INLINE Vec load_fp8(const uint8_t* codes, Index count) {
  return decode_fp8(widen(load_as<QuarterBits>(codes, count)));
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

HLA_INLINE SignedBits lane_numbers() {
  SignedBits numbers{};
  HLA_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Picks values by index from the concatenation of `a` and `b`.
template <int... Number>
HLA_INLINE Vec pick(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Number...);
#else
  return __builtin_shuffle(a, b, Bits{Number...});
#endif
}

template <class Source, int... Lane>
HLA_INLINE Vec pick_by(Vec a, Vec b, Source source, std::integer_sequence<int, Lane...>) {
  return pick<source(Lane)...>(a, b);
}

// Lane i takes value number source(i) of `a` followed by `b`. `source` is a lambda that captures nothing.
template <class Source>
HLA_INLINE Vec pick_by(Vec a, Vec b, Source source) {
  return pick_by(a, b, source, std::make_integer_sequence<int, kLanes>{});
}

// The even-numbered, or odd-numbered, values of `a` followed by `b`.
HLA_INLINE Vec evens(Vec a, Vec b) {
  return pick_by(a, b, [](int i) { return 2 * i; });
}
HLA_INLINE Vec odds(Vec a, Vec b) {
  return pick_by(a, b, [](int i) { return 2 * i + 1; });
}

// Transposes quads, which are groups of four lanes. With Count = kLanes / 4, quad i of v[r] swaps with quad r of v[i].
// With n times as many vectors, it does so for each set of vectors that are n apart.
template <int Count>
HLA_INLINE void transpose_quads(Vec* v) {
  HLA_UNROLL
  for (int apart = 4 * Count / kLanes; apart < Count; apart *= 2) {
    HLA_UNROLL
    for (int pair = 0; pair < Count / 2; ++pair) {
      const int r = pair / apart * 2 * apart + pair % apart;
      const Vec a = v[r], b = v[r + apart];
      v[r] = pick_by(a, b, [](int i) { return (i / 4 * 8 + i % 4) % (2 * kLanes); });
      v[r + apart] = pick_by(a, b, [](int i) { return (i / 4 * 8 + i % 4 + 4) % (2 * kLanes); });
    }
  }
}

// Swaps lane i of v[r] with lane r of v[i]. Only bits move, so they need not be floats.
HLA_INLINE void transpose(Vec (&v)[kLanes]) {
  // First within each 128 bits, where every instruction set has its fastest shuffles.
  HLA_UNROLL
  for (int r = 0; r < kLanes; r += 4) {
    const auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
    const auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
    const auto first = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; };
    const auto second = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; };
    const Vec a = pick_by(v[r], v[r + 1], low), b = pick_by(v[r + 2], v[r + 3], low);
    const Vec c = pick_by(v[r], v[r + 1], high), d = pick_by(v[r + 2], v[r + 3], high);
    v[r] = pick_by(a, b, first), v[r + 1] = pick_by(a, b, second);
    v[r + 2] = pick_by(c, d, first), v[r + 3] = pick_by(c, d, second);
  }
  transpose_quads<kLanes>(v);
}

// One level of reduce_each, at which each vector's result is still spread over Width lanes.
template <int Width, class Combine>
HLA_INLINE Vec combine_neighbours(Vec a, Vec b, Combine combine) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Moves between 128-bit halves are slow, so only the last level has them.
  if constexpr (Width > 2) return combine(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
  return combine(_mm256_blend_ps(a, b, 0xf0), _mm256_permute2f128_ps(a, b, 0x21));
#else
  return combine(evens(a, b), odds(a, b));
#endif
}

// Combines the lanes of each of Count vectors. Result i ends in lane i % kLanes of v[i / kLanes], and is
// formed by the same tree whatever i and Count are.
template <int Count, int Width = kLanes, class Combine>
HLA_INLINE void reduce_each(Vec* v, Combine combine) {
  if constexpr (Width > 1) {
    HLA_UNROLL
    for (int i = 0; i < Count; i += 2)
      v[i / 2] = combine_neighbours<Width>(v[i], v[i + 1 < Count ? i + 1 : i], combine);
    reduce_each<(Count + 1) / 2, Width / 2>(v, combine);
  }
}

template <int Count>
HLA_INLINE void sum_each(Vec* v) {
  reduce_each<Count>(v, [](Vec a, Vec b) { return a + b; });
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
