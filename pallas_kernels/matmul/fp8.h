// The reader of FP8 (E4M3) weights with a scale for each block.
//
// A code's bits, moved into a float16, give its value divided by 256, subnormal ones too. The two
// codes for NaN are read as numbers: telling them apart would add work to every load.
#pragma once

#include <cmath>

#include "pallas_kernels/matmul/float_readers.h"

namespace hla::matmul {

struct Fp8Table {
  float values[256];

  Fp8Table() {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3, fraction = code & 7;
      values[code] = std::ldexp(exponent ? 8 + fraction : 2 * fraction, exponent - 18);
      values[code + 128] = -values[code];
    }
  }

  static const Fp8Table& get() {
    static const Fp8Table table;
    return table;
  }
};

// With Regular blocks, whose sides are powers of two and hold whole steps or rows, a step has one scale.
template <bool Regular>
struct Fp8Reader {
  using Order = EvenOdd;
  static constexpr int kValuesPerLine = 64, kSteps = 1, kFactor = 256;
  const uint8_t* codes;
  const float* scales;
  Index inputs, blocks_across, block_rows, block_columns, column = 0;
  const Fp8Table* table = &Fp8Table::get();

  static HLA_INLINE Index block_of(Index at, Index side) { return Regular ? at >> __builtin_ctzll(side) : at / side; }

  HLA_INLINE Fp8Reader from(Index row, Index first) const {
    Fp8Reader moved = *this;
    moved.codes += row * inputs + first;
    moved.scales += block_of(row, block_rows) * blocks_across;
    moved.column = first;
    return moved;
  }

  HLA_INLINE Pair step(Index at, int) const {
#if defined(__F16C__)
    if constexpr (Regular) {
      using Words = int16_t __attribute__((vector_size(2 * kLanes)));
      const auto widen = [](Words high_byte) -> Vec {
        const Words half = high_byte >> 1 & int16_t(0xbf80);
#if defined(__AVX512F__)
        return _mm512_cvtph_ps((__m256i)half);
#else
        return _mm256_cvtph_ps((__m128i)half);
#endif
      };
      const HalfBits both = load_as<HalfBits>(codes + at);
      const Vec scale = splat(scales[block_of(column + at, block_columns)]);
      return {widen((Words)(both << 8)) * scale, widen((Words)both) * scale};
    }
#endif
    return partial(at, kStep);
  }

  Pair partial(Index at, Index count) const {
    float values[kStep] = {};
    for (Index i = 0; i < count; ++i)
      values[i] = table->values[codes[at + i]] * scales[block_of(column + at + i, block_columns)];
    return Order::split(load(values), load(values + kLanes));
  }

  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(codes + at, 0, 2); }
};

}  // namespace hla::matmul
