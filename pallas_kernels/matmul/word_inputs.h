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

// Puts values in the order in which a stored word of Codes codes unpacks. For nibbles that is 0 2 4 6 1 3 5 7 as bytes,
// and 0 4 1 5 2 6 3 7 as BF16. For bytes as BF16 it is 0 2 1 3.
template <int Codes, int ValuesPerWord>
HLA_INLINE void order_as_codes(Vec& first, Vec& second) {
  static constexpr auto source = [](int i) {
    return i / Codes * Codes + i % ValuesPerWord * (Codes / ValuesPerWord) + i % Codes / ValuesPerWord;
  };
  const Vec a = first, b = second;
  first = pick_by(a, b, source), second = pick_by(a, b, [](int i) { return source(i + kLanes); });
}

// Writes the sum of each segment, and the start that cancels `offset` in each of its weights.
template <int Segments, class Chunk>
HLA_INLINE void sum_segments(const Vec (&values)[kGroupVectors], int offset, Chunk& to) {
  Vec sums[Segments] = {};
  HLA_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) sums[i * Segments / kGroupVectors] += values[i];
  sum_each<Segments>(sums);
  HLA_UNROLL
  for (int i = 0; i < Segments; i += kLanes) {
    store(to.sums + i, sums[i / kLanes], Segments);
    store_as(to.starts + i, __builtin_convertvector(sums[i / kLanes], SignedBits) * -offset, Segments);
  }
}

// `factor` turns values into INT8 codes.
template <class Dot>
HLA_INLINE void prepare_chunk(const Reals x, Index count, float factor, Index codes_per_word, Index segment,
                              InputChunk<Dot::kValuesPerWord>& to) {
  constexpr bool kIsInt8 = Dot::kValuesPerWord == 4;
  Vec values[kGroupVectors];
  load_group(x, count, values);
  HLA_UNROLL
  for (Vec& each : values) each = kIsInt8 ? code_of(each, factor) : (Vec)(round_to_bfloat16(each) & 0xffff0000u);
  if (const bool is_quantised = codes_per_word > 2; is_quantised) {
    with_constant<4>(__builtin_ctzll(kChunk / segment) + 1,
                     [&](auto bits) { sum_segments<1 << (bits - 1)>(values, Dot::kOffset, to); });
  }
  HLA_UNROLL
  for (int i = 0; i < kGroupVectors; i += 2) {
    Vec first = values[i], second = values[i + 1];
    if (codes_per_word == 8) order_as_codes<8, Dot::kValuesPerWord>(first, second);
    if (codes_per_word == 4 && !kIsInt8) order_as_codes<4, 2>(first, second);
    uint32_t* words = to.words + i * kLanes / Dot::kValuesPerWord;
    if constexpr (kIsInt8) {
      store_as(words, low_bytes((Bits)(first + kRounder)));
      store_as(words + kLanes / 4, low_bytes((Bits)(second + kRounder)));
    } else {
      store_as(words, (Bits)evens(first, second) >> 16 | (Bits)odds(first, second));
    }
  }
}

// Writes a row's chunks, Dot::kTileRows apart.
template <class Dot>
void prepare_row(const Reals x, Index inputs, Index codes_per_word, Index segment,
                 InputChunk<Dot::kValuesPerWord>* to) {
  if constexpr (Dot::kValuesPerWord == 4) {
    for_each_group(x, inputs, [&](Index at, float factor, float scale) {
      prepare_chunk<Dot>(x.from(at), inputs - at, factor, codes_per_word, segment, *to);
      to->scale = scale, to += Dot::kTileRows;
    });
  } else {
    for (Index at = 0; at < inputs; at += kChunk, to += Dot::kTileRows) {
      if (codes_per_word == 2 && x.value_bytes() == 2 && inputs - at >= kChunk) {
        std::memcpy(to->words, x.address(at), sizeof to->words);
      } else {
        prepare_chunk<Dot>(x.from(at), inputs - at, 1, codes_per_word, segment, *to);
      }
    }
  }
}

// Returns a block's rows as [tiles, chunks, Dot::kTileRows]. A thread keeps the last block that it prepared, since
// its next work item is mostly other columns, or another matrix, for the same rows.
template <class Dot>
const InputChunk<Dot::kValuesPerWord>* prepared_inputs(const Block& block, const Weights& weights, Scratch& memory,
                                                       std::array<Index, 4>& held) {
  constexpr int kRows = Dot::kTileRows;
  const Index chunks = ceil_div(weights.inputs, kChunk), segment = segment_size(weights);
  auto* all = memory.room_for<InputChunk<Dot::kValuesPerWord>>(round_up(block.rows, kRows) * chunks);
  const std::array<Index, 4> wanted{block.serial, Index(weights.dot), weights.codes_per_word(), segment};
  if (std::exchange(held, wanted) == wanted) return all;
  for (Index r = 0; r < block.rows; ++r) {
    if (r + 1 < block.rows) block.row(r + 1).prefetch(0, std::min<Index>(weights.inputs, 4 * kChunk));
    auto* to = all + r / kRows * kRows * chunks + r % kRows;
    prepare_row<Dot>(block.row(r), weights.inputs, weights.codes_per_word(), segment, to);
  }
  return all;
}

}  // namespace hla::matmul
