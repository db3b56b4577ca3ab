// Readers of stored weights. Each turns one step of a row, 2 * kLanes values, into two float
// vectors: the even-numbered values, then the odd-numbered. Packed formats split that way for
// free, and the activations are arranged to match.
#pragma once

#include <cmath>

#include "pallas_kernels/cpu/buffers.h"

namespace hla::matmul {

constexpr int kStep = 2 * kLanes;
constexpr int kGroup = 32;  // MXFP4 values that share a scale

struct Pair {
  Vec even, odd;
};

HLA_INLINE Pair split(Vec first, Vec second) { return {evens(first, second), odds(first, second)}; }

// The last step of a row, of which only `count` values exist.
template <class Value>
HLA_INLINE Pair split_partial(const Value* from, Index count) {
  return split(load(from, count), count > kLanes ? load(from + kLanes, count - kLanes) : Vec{});
}

// Positions count values from the start of the whole array, and are multiples of kStep in a row.
struct Float32Reader {
  static constexpr int kValuesPerLine = 16;
  const float* data;

  HLA_INLINE Pair step(Index at) const { return split(load(data + at), load(data + at + kLanes)); }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

struct Bfloat16Reader {
  static constexpr int kValuesPerLine = 32;
  const uint16_t* data;

  HLA_INLINE Pair step(Index at) const {
    const Bits both = load_as<Bits>(data + at);
    return {(Vec)(both << 16), (Vec)(both & 0xffff0000u)};
  }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

// The sixteen values of a code under each scale byte.
struct Mxfp4Table {
  alignas(64) float values[256][16];

  Mxfp4Table() {
    constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 8; ++code) {
        values[scale][code] = scale == 255 ? NAN : std::ldexp(kMagnitudes[code], scale - 127);
        values[scale][code + 8] = -values[scale][code];
      }
    }
  }

  static const Mxfp4Table& get() {
    static const Mxfp4Table table;
    return table;
  }
};

struct Mxfp4Reader {
  static constexpr int kValuesPerLine = 128;
  const uint8_t *packed, *scales;
  const Mxfp4Table* table = &Mxfp4Table::get();

  HLA_INLINE Pair step(Index at) const {
    const float* values = table->values[scales[uint64_t(at) / kGroup]];
    const uint8_t* bytes = packed + uint64_t(at) / 2;
#if defined(__AVX512F__)
    const Bits codes = (Bits)_mm512_cvtepu8_epi32(load_as<__m128i>(bytes));
    const auto look_up = [&](Bits code) { return _mm512_permutexvar_ps((__m512i)code, load(values)); };
    return {look_up(codes), look_up(codes >> 4)};
#elif defined(__AVX2__)
    const Bits codes = (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(bytes)));
    const auto look_up = [&](Bits code) {
      return (Vec)((Bits)_mm256_permutevar8x32_ps(load(values), (__m256i)code) ^ (code << 28 & 0x80000000u));
    };
    return {look_up(codes), look_up(codes >> 4)};
#else
    Pair pair;
    HLA_UNROLL
    for (int i = 0; i < kLanes; ++i) pair.even[i] = values[bytes[i] & 15], pair.odd[i] = values[bytes[i] >> 4];
    return pair;
#endif
  }
  HLA_INLINE Pair partial(Index at, Index) const { return step(at); }  // rows hold whole groups
  HLA_INLINE void prefetch(Index at) const {
    __builtin_prefetch(packed + uint64_t(at) / 2, 0, 2);
    __builtin_prefetch(scales + uint64_t(at) / kGroup, 0, 2);
  }
};

// One matrix [outputs, inputs], or a stack of them. `scales` is read only for MXFP4.
struct Weights {
  ffi::DataType type;
  const void* data;
  const uint8_t* scales;
  Index outputs, inputs;

  Weights(const Any& values, const Any& scale_bytes)
      : type(values.element_type()),
        data(values.untyped_data()),
        scales(static_cast<const uint8_t*>(scale_bytes.untyped_data())),
        outputs(dim(values, -2)),
        inputs(dim(values, -1) * (type == ffi::U8 ? 2 : 1)) {}

  template <class Body>
  void read(Body&& body) const {
    if (type == ffi::F32) return body(Float32Reader{static_cast<const float*>(data)});
    if (type == ffi::U8) return body(Mxfp4Reader{static_cast<const uint8_t*>(data), scales});
    body(Bfloat16Reader{static_cast<const uint16_t*>(data)});
  }
};

}  // namespace hla::matmul
