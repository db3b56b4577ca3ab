// The float32 readers of INT8, INT4, NVFP4 and MXFP8, whose rows are equal groups with a scale each.
#pragma once

#include "pallas_kernels/matmul/float_readers.h"

namespace hla::matmul {

// Each decoder gives the codes of a step as floats.
struct Int8Codes {
  static constexpr int kBits = 8;
  static HLA_INLINE Pair step(const uint8_t* bytes) {
    const Bits both = widen(load_as<HalfBits>(bytes));
    return {to_floats((SignedBits)(both << 24) >> 24), to_floats((SignedBits)(both << 16) >> 24)};
  }
};

struct Fp8Codes {
  static constexpr int kBits = 8;
  static HLA_INLINE Pair step(const uint8_t* bytes) {
    const Bits both = widen(load_as<HalfBits>(bytes));
    return {decode_fp8(both), decode_fp8(both >> 8)};
  }
};

struct Int4Codes {
  static constexpr int kBits = 4;
  static HLA_INLINE Pair step(const uint8_t* bytes) {
    const SignedBits both = (SignedBits)widen(load_as<QuarterBits>(bytes));
    return {to_floats((both & 15) - 8), to_floats((both >> 4) - 8)};
  }
};

struct E2m1Codes {
  static constexpr int kBits = 4;
  static HLA_INLINE Pair step(const uint8_t* bytes) {
    const Bits both = widen(load_as<QuarterBits>(bytes));
    return {decode(both), decode(both >> 4)};
  }

  static HLA_INLINE Vec decode(Bits code) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)code, load(kE2m1));
#elif defined(__AVX2__)
    return (Vec)((Bits)_mm256_permutevar8x32_ps(load(kE2m1), (__m256i)code) | (code & 8) << 28);
#else
    Vec values;
    for (int i = 0; i < kLanes; ++i) values[i] = kE2m1[code[i] & 15];
    return values;
#endif
  }
};

// The value of each byte that is a scale.
struct ScaleTables {
  float e4m3[256], e8m0[256];

  ScaleTables() {
    for (uint32_t code = 0; code < 256; ++code)
      e4m3[code] = decode_fp8(code + Bits{})[0], e8m0[code] = decode_e8m0(code + Bits{})[0];
  }

  static const ScaleTables& get() {
    static const ScaleTables tables;
    return tables;
  }
};

template <class Codes>
struct GroupedReader {
  using Order = EvenOdd;
  static constexpr int kValuesPerLine = 8 * kLineBytes / Codes::kBits, kSteps = 1, kFactor = 1;
  const Weights* weights;
  Index row, column = 0;
  const ScaleTables* tables = &ScaleTables::get();
  uint64_t reciprocal = ceil_div(Index{1} << 42, weights->block_columns);  // divides columns below 2^21 exactly

  HLA_INLINE GroupedReader from(Index rows, Index columns) const {
    return {weights, row + rows, columns, tables, reciprocal};
  }

  HLA_INLINE Pair step(Index at, int) const {
    if (!kIsNvfp4 && weights->groups > 1 && weights->block_columns % kStep) return partial(at, kStep);
    const Index group = group_of(at);
    Pair pair = Codes::step(bytes(at));
    if (kIsInteger && weights->zeros) pair.even -= zero(group), pair.odd -= zero(group);
    Vec factors = splat(scale(group));
    if constexpr (kIsNvfp4 && kStep > 16)
      factors = pick_by(factors, splat(scale(group + 1)), [](int i) { return i / 8 * kLanes; });
    return {pair.even * factors, pair.odd * factors};
  }

  Pair partial(Index at, Index count) const {
    uint8_t codes[kStep] = {};
    std::memcpy(codes, bytes(at), count * Codes::kBits / 8);
    const Pair decoded = Codes::step(codes);
    Pair pair{};
    for (Index i = 0; i < count; ++i) {
      const Index group = group_of(at + i);
      const float code = (i % 2 ? decoded.odd : decoded.even)[i / 2] - (weights->zeros ? zero(group) : 0);
      (i % 2 ? pair.odd : pair.even)[i / 2] = code * scale(group);
    }
    return pair;
  }

  HLA_INLINE void prefetch(Index at) const { __builtin_prefetch(bytes(at), 0, 2); }

 private:
  static constexpr bool kIsNvfp4 = std::is_same_v<Codes, E2m1Codes>;
  static constexpr bool kIsInteger = !kIsNvfp4 && !std::is_same_v<Codes, Fp8Codes>;

  HLA_INLINE const uint8_t* bytes(Index at) const {
    return weights->data + row * weights->row_bytes + uint64_t(column + at) * Codes::kBits / 8;
  }
  HLA_INLINE Index group_of(Index at) const { return row * weights->groups + ((column + at) * reciprocal >> 42); }
  HLA_INLINE float zero(Index group) const { return weights->zeros[group]; }

  HLA_INLINE float scale(Index group) const {
    const uint8_t* scales = weights->scale_bytes();
    if (kIsNvfp4) return tables->e4m3[scales[group]] * weights->row_scales[row];
    if (!kIsInteger) return tables->e8m0[scales[group]];
    if (weights->scales.value_bytes() == 4) return load_as<float>(scales + 4 * group);
    const uint32_t bits = uint32_t(load_as<uint16_t>(scales + 2 * group)) << 16;
    return load_as<float>(&bits);
  }
};

}  // namespace hla::matmul
