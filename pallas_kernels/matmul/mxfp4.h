// The reader of MXFP4 weights.
#pragma once

#include <cmath>

#include "pallas_kernels/matmul/float_readers.h"

namespace hla::matmul {

// The values of the sixteen codes under each scale byte.
struct Mxfp4Table {
  alignas(64) float values[256][16];
  alignas(64) uint8_t bfloat16_bytes[256][2][16];  // the low bytes, then the high; no bit is lost

  Mxfp4Table() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) {
        values[scale][code] = scale == 255 ? NAN : std::ldexp(kE2m1[code], scale - 127);
        const auto bits = load_as<uint32_t>(&values[scale][code]);
        bfloat16_bytes[scale][0][code] = bits >> 16;
        bfloat16_bytes[scale][1][code] = bits >> 24;
      }
    }
  }

  static const Mxfp4Table& get() {
    static const Mxfp4Table table;
    return table;
  }
};

struct Mxfp4Reader {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The low nibbles' values lie in one half of a vector, and the high nibbles' in the other.
  struct Order {
    static HLA_INLINE Pair split(Vec first, Vec second) {
      return {pick<0, 4, 8, 12, 1, 5, 9, 13>(first, second), pick<2, 6, 10, 14, 3, 7, 11, 15>(first, second)};
    }
  };
#else
  using Order = EvenOdd;
#endif
  static constexpr int kValuesPerLine = 128, kSteps = kGroup / kStep, kFactor = 1;
  const uint8_t *packed, *scales;
  Index inputs;
  const Mxfp4Table* table = &Mxfp4Table::get();

  HLA_INLINE Mxfp4Reader from(Index row, Index column) const {
    const uint64_t at = row * inputs + column;
    return {packed + at / 2, scales + at / kGroup, inputs, table};
  }
  HLA_INLINE Pair step(Index at, int nth) const {
    const uint8_t scale = scales[uint64_t(at) / kGroup], *bytes = packed + uint64_t(at) / 2;
#if defined(__AVX512F__)
    const Bits codes = (Bits)_mm512_cvtepu8_epi32(load_as<__m128i>(bytes));
    const auto look_up = [&](Bits code) { return _mm512_permutexvar_ps((__m512i)code, load(table->values[scale])); };
    return {look_up(codes), look_up(codes >> 4)};
#elif defined(__AVX2__)
    // Byte shuffles look up a whole group at once, and are much faster than shuffles across lanes.
    const auto in_both_halves = [](const uint8_t* from) { return _mm256_broadcastsi128_si256(load_as<__m128i>(from)); };
    const __m256i codes = (__m256i)((Bits)in_both_halves(bytes) >> Bits{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0fu);
    const __m256i low = _mm256_shuffle_epi8(in_both_halves(table->bfloat16_bytes[scale][0]), codes);
    const __m256i high = _mm256_shuffle_epi8(in_both_halves(table->bfloat16_bytes[scale][1]), codes);
    return split_bfloat16((Bits)(nth ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high)));
#else
    const float* values = table->values[scale];
    bytes += nth * kLanes;
    Pair pair;
    HLA_UNROLL
    for (int i = 0; i < kLanes; ++i) pair.even[i] = values[bytes[i] & 15], pair.odd[i] = values[bytes[i] >> 4];
    return pair;
#endif
  }
  HLA_INLINE Pair partial(Index, Index) const { __builtin_unreachable(); }  // rows hold whole groups
  HLA_INLINE void prefetch(Index at) const {
    __builtin_prefetch(packed + uint64_t(at) / 2, 0, 2);
    __builtin_prefetch(scales + uint64_t(at) / kGroup, 0, 2);
  }
};

}  // namespace hla::matmul
