// Panels: stored weights as words of BF16 or INT8, transposed so that each output has a vector lane.
#pragma once

#include "pallas_kernels/matmul/word_inputs.h"

namespace hla::matmul {

// Each unpacker turns a vector of stored words into kWords vectors of the dot product's words.
struct Bfloat16Words {
  static constexpr int kWords = 1;
  HLA_INLINE Bits word(Bits stored, int) const { return stored; }
};

template <class Dot>
struct Int8Words {
  static constexpr int kWords = 1;
  HLA_INLINE Bits word(Bits stored, int) const { return stored ^ Dot::kOffset * 0x01010101u; }
};

struct Int8AsBfloat16 {
  static constexpr int kWords = 2;
  HLA_INLINE Bits word(Bits stored, int nth) const {
    const auto exact = [&](int byte) { return (Bits)to_floats((SignedBits)(stored << (24 - 8 * byte)) >> 24); };
    return exact(nth) >> 16 | exact(nth + 2);
  }
};

// As in fp8.h, the two codes for NaN are read as numbers.
struct Fp8AsBfloat16 {
  static constexpr int kWords = 2;
  Halves subnormals{};

  Fp8AsBfloat16() {
    for (int code = 0; code < 8; ++code) subnormals[code] = ((Bits)decode_fp8(code + Bits{}))[0] >> 16;
  }

  HLA_INLINE Bits word(Bits stored, int nth) const {
    const Halves both = (Halves)stored, size = both >> 8 * nth & 127, sign = both << (8 - 8 * nth) & 0x8000;
    Halves value = (size << 4) + (120 << 7);
#if defined(__AVX512F__)
    const __mmask32 is_subnormal = _mm512_cmplt_epu16_mask((__m512i)size, _mm512_set1_epi16(8));
    value = (Halves)_mm512_mask_permutexvar_epi16((__m512i)value, is_subnormal, (__m512i)size, (__m512i)subnormals);
#else
    for (int i = 0; i < 2 * kLanes; ++i) value[i] = size[i] < 8 ? subnormals[size[i]] : value[i];
#endif
    return (Bits)(value | sign);
  }
};

// The integer that a nibble stands for. For E2M1 it is twice the value, and the scale is halved.
inline int nibble_integer(Format format, int code) { return format == Format::kInt4 ? code - 8 : 2 * kE2m1[code]; }

// Replaces each byte, which is below 16, by that byte of the table. The table is repeated in each 128 bits.
HLA_INLINE Bits look_up_bytes(Bits table, Bits codes) {
#if defined(__AVX2__)
  return (Bits)HLA_X86(shuffle_epi8)((X86Bits)table, (X86Bits)codes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  uint8_t bytes[kVectorBytes];
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = ((const uint8_t*)&table)[((const uint8_t*)&codes)[i]];
  return load_as<Bits>(bytes);
#endif
}

template <class Dot>
struct NibblesAsInt8 {
  static constexpr int kWords = 2;
  Bytes table;

  explicit NibblesAsInt8(Format format) {
    for (int i = 0; i < kVectorBytes; ++i) table[i] = nibble_integer(format, i % 16) + Dot::kOffset;
  }

  HLA_INLINE Bits word(Bits stored, int nth) const {
    return look_up_bytes((Bits)table, stored >> 4 * nth & 0x0f0f0f0fu);
  }
};

struct NibblesAsBfloat16 {
  using Table = uint16_t __attribute__((vector_size(64)));
  static constexpr int kWords = 4;
  Table table;

  explicit NibblesAsBfloat16(Format format) {
    for (int i = 0; i < 32; ++i) table[i] = ((Bits)splat(nibble_integer(format, i % 16)))[0] >> 16;
  }

  HLA_INLINE Bits word(Bits stored, int nth) const {
    Bits codes = stored >> 4 * nth;
#if defined(__AVX512F__)
    return (Bits)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)table);  // reads the low 5 bits of each half
#else
    for (int i = 0; i < kLanes; ++i) codes[i] = table[codes[i] & 15] | uint32_t(table[codes[i] >> 16 & 15]) << 16;
    return codes;
#endif
  }
};

template <class Unpacker>
const Unpacker& nibble_unpacker(Format format) {
  static const Unpacker floats(Format::kMxfp4), integers(Format::kInt4);
  return format == Format::kInt4 ? integers : floats;
}

// kLanes consecutive rows of weights. Lanes beyond the `count` that exist repeat the last.
struct LaneRows {
  Index first, count;
  Index operator[](Index lane) const { return first + std::min(lane, count - 1); }
};

// Loads a vector of each row's bytes, from byte `at` on, and transposes them. With `Stream` it also prefetches as many
// bytes of the next rows, in the order of their addresses, which memory serves fastest.
template <bool Stream>
HLA_INLINE void load_transposed(const uint8_t* data, Index row_bytes, LaneRows rows, Index at, Vec (&stored)[kLanes]) {
  const uint8_t* row = data + rows.first * row_bytes + at;
  const uint8_t* ahead = data + (rows.first + kLanes) * row_bytes + at * kLanes;
  const auto next = [&](int r, Index step) {
    if (Stream && r * kVectorBytes % kLineBytes == 0) __builtin_prefetch(ahead + r * kVectorBytes);
    row += step;
    asm("" : "+r"(row));  // or the compiler would keep an address for each row, and spill them
  };
  if (row_bytes - at >= kVectorBytes && rows.count >= kLanes) {
    HLA_UNROLL
    for (int r = 0; r < kLanes; ++r) stored[r] = load_as<Vec>(row), next(r, row_bytes);
  } else {
    HLA_UNROLL
    for (int r = 0; r < kLanes; ++r)
      stored[r] = (Vec)load_as<Bytes>(row, row_bytes - at), next(r, r + 1 < rows.count ? row_bytes : 0);
  }
  transpose(stored);
}

// Writes the words of bytes `begin` to `end` of each row, `stride` vectors apart.
template <bool Stream, class Unpacker>
void pack_rows(const Weights& weights, const Unpacker& given, LaneRows rows, Index begin, Index end, Bits* to,
               Index stride) {
  const Unpacker unpacker = given;
  const uint8_t* data = weights.data;
  for (const Index row_bytes = weights.row_bytes; begin < end; begin += kVectorBytes) {
    Vec stored[kLanes];
    load_transposed<Stream>(data, row_bytes, rows, begin, stored);
    HLA_UNROLL
    for (const Vec& each : stored) {
      HLA_UNROLL
      for (int nth = 0; nth < Unpacker::kWords; ++nth, to += stride) *to = unpacker.word((Bits)each, nth);
    }
  }
}

// Writes a vector for each segment of inputs `begin` to `end`, `stride` apart, with a value of each row's group.
// load(row, index among all groups, count) gives those of up to kLanes groups.
template <class Load>
void pack_groups(const Weights& weights, LaneRows rows, Index begin, Index end, Index segment, Vec* to, Index stride,
                 Load load) {
  const Index size = weights.block_columns, last = ceil_div(end, size), groups = weights.groups;
  for (Index first = begin / size, at = begin; first < last; first += kLanes) {
    Vec values[kLanes];
    const Index count = last - first;
    if (count >= kLanes && rows.count >= kLanes && size == segment) {  // the usual case, without a test in its loops
      HLA_UNROLL
      for (int r = 0; r < kLanes; ++r) values[r] = load(rows.first + r, (rows.first + r) * groups + first, kLanes);
      transpose(values);
      HLA_UNROLL
      for (const Vec& each : values) *to = each, to += stride, at += segment;
      continue;
    }
    for (int r = 0; r < kLanes; ++r) values[r] = load(rows[r], rows[r] * groups + first, count);
    transpose(values);
    for (Index g = 0; g < std::min<Index>(kLanes, count); ++g)
      for (; at < std::min(end, (first + g + 1) * size); at += segment, to += stride) *to = values[g];
  }
}

// Writes FP8's scales, each of which covers several rows.
inline void pack_block_scales(const Weights& weights, LaneRows rows, Index begin, Index end, Index segment, Vec* to,
                              Index stride) {
  const auto scales_of = [&](Index row) {
    const Index above = row / weights.outputs * ceil_div(weights.outputs, weights.block_rows);
    const Index block_row = above + row % weights.outputs / weights.block_rows;
    return reinterpret_cast<const float*>(weights.scale_bytes()) + block_row * weights.groups;
  };
  if (const float* shared = scales_of(rows.first); shared == scales_of(rows[kLanes - 1])) {
    for (Index at = begin; at < end; at += segment, to += stride) *to = splat(shared[at / weights.block_columns]);
    return;
  }
  pack_groups(weights, rows, begin, end, segment, to, stride,
              [&](Index row, Index at, Index n) { return load(scales_of(row) + at % weights.groups, n); });
}

// Writes the scales for the integers of the codes, and any negated zero points.
inline void pack_scales(const Weights& weights, LaneRows rows, Index begin, Index end, Index segment, Vec* scales,
                        Vec* zeros, Index stride) {
  const auto pack = [&](Vec* to, auto load) { pack_groups(weights, rows, begin, end, segment, to, stride, load); };
  const uint8_t* bytes = weights.scale_bytes();
  if (weights.format == Format::kMxfp4 || weights.format == Format::kMxfp8) {
    const float factor = weights.has_nibbles() ? 0.5f : 1;
    pack(scales,
         [=](Index, Index at, Index n) { return decode_e8m0(widen(load_as<QuarterBits>(bytes + at, n))) * factor; });
  } else if (weights.block_rows > 1) {
    pack_block_scales(weights, rows, begin, end, segment, scales, stride);
  } else if (const float* of_rows = weights.row_scales) {
    pack(scales, [=](Index row, Index at, Index n) { return load_fp8(bytes + at, n) * (of_rows[row] / 2); });
  } else if (weights.groups == 1) {  // the rows' scales are neighbours already
    for (Index at = begin; at < end; at += segment, scales += stride)
      *scales = weights.scales.load(rows.first, rows.count);
  } else if (weights.scales.value_bytes() == 2) {
    pack(scales, [=](Index, Index at, Index n) { return load(reinterpret_cast<const uint16_t*>(bytes) + at, n); });
  } else {
    pack(scales, [=](Index, Index at, Index n) { return load(reinterpret_cast<const float*>(bytes) + at, n); });
  }
  if (const int8_t* points = weights.zeros) {
    pack(zeros, [=](Index, Index at, Index n) {
      return to_floats(-((SignedBits)(widen(load_as<QuarterBits>(points + at, n)) << 24) >> 24));
    });
  }
}

}  // namespace hla::matmul
