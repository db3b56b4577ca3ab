// Activations as words of BF16 or INT8, laid out in the order in which the kernel reads them.
#pragma once

#include <array>

#include "pallas_kernels/matmul/blocks.h"
#include "pallas_kernels/matmul/int8_inputs.h"
#include "pallas_kernels/matmul/weights.h"

namespace hla::matmul {

// A row is cut into chunks, and a chunk into segments: runs of inputs whose products share a scale.
constexpr int kChunk = kInputGroup, kLeastSegment = 16, kMostSegments = kChunk / kLeastSegment;

inline Index segment_size(const Weights& weights) {
  if (weights.is_dense() || weights.groups == 1) return kChunk;
  return std::min<Index>(kChunk, weights.block_columns & -weights.block_columns);
}

template <int ValuesPerWord>
struct InputChunk {
  uint32_t words[kChunk / ValuesPerWord];
  float scale;
  float sums[kMostSegments];      // of each segment's values, for zero points
  int32_t starts[kMostSegments];  // cancel the offset of the weights' bytes in each segment's sum
};

// Puts each 8 values in the order in which a word of nibbles unpacks: 0 2 4 6 1 3 5 7 as bytes, and
// 0 4 1 5 2 6 3 7 as BF16.
template <int ValuesPerWord>
HLA_INLINE void order_as_nibbles(Vec& first, Vec& second) {
  static constexpr int kWords = 8 / ValuesPerWord;
  static constexpr auto source = [](int i) { return i / 8 * 8 + i % ValuesPerWord * kWords + i % 8 / ValuesPerWord; };
  const Vec a = first, b = second;
  first = pick_by(a, b, source), second = pick_by(a, b, [](int i) { return source(i + kLanes); });
}

HLA_INLINE void sum_segments(const Vec (&values)[kGroupVectors], Index segment, float* to) {
  Vec sums[kMostSegments] = {};
  HLA_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) sums[i * kLanes / kLeastSegment] += values[i];
  for (Index size = kLeastSegment; size < segment; size *= 2) {
    HLA_UNROLL
    for (int i = 0; i < kMostSegments / 2; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
  }
  sum_each<kMostSegments>(sums);
  std::memcpy(to, sums, kMostSegments * sizeof(float));
}

template <class Dot>
HLA_INLINE void prepare_chunk(const Reals x, Index count, const Weights& weights, Index segment,
                              InputChunk<Dot::kValuesPerWord>& to) {
  constexpr bool kIsInt8 = Dot::kValuesPerWord == 4;
  to.scale = 1;
  if (!kIsInt8 && weights.is_dense() && x.value_bytes() == 2 && count >= kChunk)
    return (void)std::memcpy(to.words, x.address(0), sizeof to.words);
  Vec values[kGroupVectors];
  load_group(x, count, values);
  if constexpr (kIsInt8) {
    to.scale = round_group(values);
    sum_segments(values, segment, to.sums);
    for (int i = 0; i < kMostSegments; ++i) to.starts[i] = -Dot::kOffset * int32_t(to.sums[i]);
  } else {
    HLA_UNROLL
    for (Vec& each : values) each = (Vec)(round_to_bfloat16(each) & 0xffff0000u);
    if (weights.zeros) sum_segments(values, segment, to.sums);
  }
  HLA_UNROLL
  for (int i = 0; i < kGroupVectors; i += 2) {
    Vec first = values[i], second = values[i + 1];
    if (weights.has_nibbles()) order_as_nibbles<Dot::kValuesPerWord>(first, second);
    uint32_t* words = to.words + i * kLanes / Dot::kValuesPerWord;
    if constexpr (kIsInt8) {
      store_as(words, low_bytes((Bits)(first + kRounder)));
      store_as(words + kLanes / 4, low_bytes((Bits)(second + kRounder)));
    } else {
      store_as(words, (Bits)evens(first, second) >> 16 | (Bits)odds(first, second));
    }
  }
}

// Returns a block's rows as [tiles, chunks, Dot::kTileRows]. A thread keeps the last block that it prepared, since
// its next work item is mostly other columns, or another matrix, for the same rows.
template <class Dot>
const InputChunk<Dot::kValuesPerWord>* prepared_inputs(const Block& block, const Weights& weights, Scratch& memory,
                                                       std::array<Index, 5>& held) {
  constexpr int kRows = Dot::kTileRows;
  const Index chunks = ceil_div(weights.inputs, kChunk), segment = segment_size(weights);
  auto* all = memory.room_for<InputChunk<Dot::kValuesPerWord>>(round_up(block.rows, kRows) * chunks);
  const std::array<Index, 5> wanted{block.serial, Index(weights.dot), weights.has_nibbles(), segment, !!weights.zeros};
  if (std::exchange(held, wanted) == wanted) return all;
  for (Index r = 0; r < block.rows; ++r) {
    auto* to = all + r / kRows * kRows * chunks + r % kRows;
    const Reals row = block.row(r);
    for (Index at = 0; at < weights.inputs; at += kChunk, to += kRows)
      prepare_chunk<Dot>(row.from(at), weights.inputs - at, weights, segment, *to);
  }
  return all;
}

}  // namespace hla::matmul
