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

HLA_INLINE Pair split_bfloat16(Bits both) { return {(Vec)(both << 16), (Vec)(both & 0xffff0000u)}; }

// The last step of a row, of which only `count` values exist.
template <class Value>
HLA_INLINE Pair split_partial(const Value* from, Index count) {
  return split(load(from, count), count > kLanes ? load(from + kLanes, count - kLanes) : Vec{});
}

// Positions count values from where the reader starts. A reader decodes kSteps steps together:
// `at` is where they start, and `nth` picks one.
struct Float32Reader {
  static constexpr int kValuesPerLine = 16, kSteps = 1;
  const float* data;

  HLA_INLINE Float32Reader from(Index at) const { return {data + at}; }
  HLA_INLINE Pair step(Index at, int) const { return split(load(data + at), load(data + at + kLanes)); }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

struct Bfloat16Reader {
  static constexpr int kValuesPerLine = 32, kSteps = 1;
  const uint16_t* data;

  HLA_INLINE Bfloat16Reader from(Index at) const { return {data + at}; }
  HLA_INLINE Pair step(Index at, int) const { return split_bfloat16(load_as<Bits>(data + at)); }
  HLA_INLINE Pair partial(Index at, Index count) const { return split_partial(data + at, count); }
  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(data + at, 0, 2); }
};

// The sixteen values of a code under each scale byte.
struct Mxfp4Table {
  alignas(64) float values[256][16];
  alignas(64) uint8_t bfloat16_bytes[256][2][16];  // the low ones, then the high; no bit is lost

  Mxfp4Table() {
    constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 8; ++code) {
        values[scale][code] = scale == 255 ? NAN : std::ldexp(kMagnitudes[code], scale - 127);
        values[scale][code + 8] = -values[scale][code];
      }
      for (int code = 0; code < 16; ++code) {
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
  static constexpr int kValuesPerLine = 128, kSteps = kGroup / kStep;
  const uint8_t *packed, *scales;
  const Mxfp4Table* table = &Mxfp4Table::get();

  HLA_INLINE Mxfp4Reader from(Index at) const { return {packed + at / 2, scales + at / kGroup, table}; }
  HLA_INLINE Pair step(Index at, int nth) const {
    const uint8_t scale = scales[uint64_t(at) / kGroup], *bytes = packed + uint64_t(at) / 2;
#if defined(__AVX512F__)
    const Bits codes = (Bits)_mm512_cvtepu8_epi32(load_as<__m128i>(bytes));
    const auto look_up = [&](Bits code) { return _mm512_permutexvar_ps((__m512i)code, load(table->values[scale])); };
    return {look_up(codes), look_up(codes >> 4)};
#elif defined(__AVX2__)
    // Byte shuffles look up a whole group at once, and are much faster than shuffles across lanes.
    const auto in_both_halves = [](const uint8_t* from) { return _mm256_broadcastsi128_si256(load_as<__m128i>(from)); };
    const __m256i order = _mm256_setr_epi16(0x8000, 0x8001, 0x8002, 0x8003, 0x8008, 0x8009, 0x800a, 0x800b,  //
                                            0x8004, 0x8005, 0x8006, 0x8007, 0x800c, 0x800d, 0x800e, 0x800f);
    const Bits words = (Bits)_mm256_shuffle_epi8(in_both_halves(bytes), order);
    const __m256i codes = (__m256i)((words | words << 4) & 0x0f0f0f0fu);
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
