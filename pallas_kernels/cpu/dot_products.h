// The instructions that multiply vectors of 32-bit words, and add each lane's products to a sum.
//
// A word is one float32, two BF16 or four 8-bit integers. Instructions beyond a library's own set are written
// in assembly, so that one library serves processors with and without them. Python passes the one to use.
#pragma once

#include "pallas_kernels/cpu/simd.h"

namespace hla {

// In the order of `Dot` in library.py.
enum class DotKind : int64_t { kFloat32, kBfloat16, kScalarBfloat16, kVnni, kMaddubs, kSdot, kScalarInt8 };

// A tile of kTileVectors vectors in each of a dot product's kTileRows rows fills the registers.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

struct Float32Dot {
  using Sum = Vec;
  static constexpr int kValuesPerWord = 1, kTileRows = 6;
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) { return fma((Vec)w, (Vec)x, sum); }
};

// Stands in for AVX512-BF16's instruction, which adds the high halves' product and then the low halves'.
struct ScalarBfloat16Dot {
  using Sum = Vec;
  static constexpr int kValuesPerWord = 2, kOffset = 0, kTileRows = 2;
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
    return fma((Vec)(w << 16), (Vec)(x << 16), fma((Vec)(w & 0xffff0000u), (Vec)(x & 0xffff0000u), sum));
  }
};

// The bytes of `x` are signed, and never -128. Those of `w` are the weights plus kOffset.
template <int Offset, int TileRows>
struct Int8Dot {
  using Sum = SignedBits;
  static constexpr int kValuesPerWord = 4, kOffset = Offset, kTileRows = TileRows;
};

// Stands in for VNNI's instruction.
struct ScalarInt8Dot : Int8Dot<128, 2> {
  static Sum add(Sum sum, Bits w, Bits x) {
    for (int lane = 0; lane < kLanes; ++lane)
      for (int shift = 0; shift < 32; shift += 8) sum[lane] += uint8_t(w[lane] >> shift) * int8_t(x[lane] >> shift);
    return sum;
  }
};

#if defined(__AVX512F__)
struct Bfloat16Dot {
  using Sum = Vec;
  static constexpr int kValuesPerWord = 2, kOffset = 0, kTileRows = 6;
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
};
#define HLA_X86(name) _mm512_##name
using X86Bits = __m512i;
#elif defined(__AVX2__)
#define HLA_X86(name) _mm256_##name
using X86Bits = __m256i;
#endif

#if defined(__AVX2__)
struct VnniDot : Int8Dot<128, 6> {
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#endif
    return sum;
  }
};

// Without VNNI, pairs of products are summed in 16 bits. That cannot overflow for weights within ±16.
struct SmallMaddubsDot : Int8Dot<16, 4> {
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
    sum += (Sum)HLA_X86(madd_epi16)(HLA_X86(maddubs_epi16)((X86Bits)w, (X86Bits)x), HLA_X86(set1_epi16)(1));
    asm("" : "+v"(sum));  // or the compiler would reorder the sums, and run out of registers
    return sum;
  }
};

// Larger weights give their sign to `x`, so that no unsigned byte is above 128.
struct MaddubsDot : Int8Dot<0, 4> {
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
#if defined(__AVX512F__)
    const __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), __m512i{}, (__m512i)x);
#else
    const __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)w);
#endif
    return SmallMaddubsDot::add(sum, (Bits)HLA_X86(abs_epi8)((X86Bits)w), (Bits)signed_x);
  }
};
#elif defined(__aarch64__)
struct SdotDot : Int8Dot<0, 6> {
  static HLA_INLINE Sum add(Sum sum, Bits w, Bits x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (Sum)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
#else
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
#endif
  }
};
#endif

HLA_INLINE Bits broadcast_word(const void* word) { return load_as<uint32_t>(word) + Bits{}; }

// As Dot::add, with the word at `x` in every lane.
template <class Dot>
HLA_INLINE typename Dot::Sum add_broadcast(typename Dot::Sum sum, Bits w, const float* x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Dot, Bfloat16Dot>) {
    asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(*x));  // spares an instruction
    return sum;
  }
#endif
  return Dot::add(sum, w, broadcast_word(x));
}

// Calls body(the BF16 dot product of this library). Only the portable one has the stand-ins.
template <class Body>
void with_bfloat16_dot(Body&& body) {
#if defined(__AVX512F__)
  body(Bfloat16Dot{});
#elif !defined(__AVX2__)
  body(ScalarBfloat16Dot{});
#endif
}

inline bool is_bfloat16(DotKind kind) { return kind == DotKind::kBfloat16 || kind == DotKind::kScalarBfloat16; }

// Calls body(an INT8 dot product). With `Small`, the weights are within ±16.
template <bool Small, class Body>
void with_int8_dot([[maybe_unused]] DotKind kind, Body&& body) {
#if defined(__AVX2__)
  if (kind == DotKind::kVnni) return body(VnniDot{});
  body(std::conditional_t<Small, SmallMaddubsDot, MaddubsDot>{});
#else
#if defined(__aarch64__)
  if (kind == DotKind::kSdot) return body(SdotDot{});
#endif
  body(ScalarInt8Dot{});
#endif
}

// Calls body(r, v) for each cell of a tile, unrolled so that the tile can stay in registers.
template <int Rows, int Vectors, class Body>
HLA_INLINE void for_each_cell(Body body) {
  HLA_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) body(i / Vectors, i % Vectors);
}

// sums[r][v] += the products of word i of x's row r with panel[i][v], in order of i.
template <class Dot, int Rows, int Vectors>
HLA_INLINE void accumulate_words(typename Dot::Sum (&sums)[Rows][Vectors], const void* x, Index row_bytes,
                                 const Bits* panel, Index words) {
  const char* word = static_cast<const char*>(x);
  typename Dot::Sum own[Rows * Vectors];  // the compiler keeps this copy in registers, wherever `sums` is
  for_each_cell<Rows, Vectors>([&](int r, int v) { own[r * Vectors + v] = sums[r][v]; });
  for (Index i = 0; i < words; ++i, panel += Vectors, word += 4) {
    Bits w[Vectors];
    HLA_UNROLL
    for (int v = 0; v < Vectors; ++v) w[v] = panel[v];
    HLA_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Bits inputs = broadcast_word(word + r * row_bytes);
      HLA_UNROLL
      for (int v = 0; v < Vectors; ++v) own[r * Vectors + v] = Dot::add(own[r * Vectors + v], w[v], inputs);
    }
  }
  for_each_cell<Rows, Vectors>([&](int r, int v) { sums[r][v] = own[r * Vectors + v]; });
}

}  // namespace hla
