// One row of INT8 activations times four-bit weights, as in the decode step of a quantised model.
//
// Integer sums are exact in any order. So this multiplies the weights as they are stored, and transposes only the sums,
// which are a quarter as many. It gives the bits of add_row.
#pragma once

#include "pallas_kernels/matmul/word_tiles.h"

namespace hla::matmul {

constexpr Index kQuadInputs = 32;   // a quad is four lanes of stored words
constexpr int kQuads = kLanes / 4;  // in a vector

// Adds up each four lanes: result[4 * q + r] is the sum of rows[r][4 * q] to rows[r][4 * q + 3].
HLA_INLINE SignedBits sum_quads(const SignedBits (&rows)[4]) {
  const auto add_pairs = [](SignedBits a, SignedBits b) {
    const auto even = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes; };
    const auto odd = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes + 1; };
    return (SignedBits)pick_by((Vec)a, (Vec)b, even) + (SignedBits)pick_by((Vec)a, (Vec)b, odd);
  };
  return add_pairs(add_pairs(rows[0], rows[1]), add_pairs(rows[2], rows[3]));
}

// Adds the products with kLanes rows at `data`, from byte `at` on. The panel's segments must be whole quads.
template <class Dot>
void add_nibble_row(const InputChunk<4>* x, const uint8_t* data, Index row_bytes, Index at,
                    const NibblesAsInt8<Dot>& given, Panel panel, Vec& out) {
  constexpr Index kChunkWords = kChunk / 4, kQuadWords = kQuadInputs / 4;
  const NibblesAsInt8<Dot> unpacker = given;
  const uint8_t* ahead = data + kLanes * row_bytes + at * kLanes;
  SegmentSums<Dot, 1, 1> segment;
  Vec total = out;
  for (Index left = panel.word_count, word = 0, nth = 0, in_segment = 0;; at += kVectorBytes) {
    const Vec first = load_as<Vec>(x->words + word), second = load_as<Vec>(x->words + word + kLanes);
    const Bits inputs[2] = {(Bits)evens(first, second), (Bits)odds(first, second)};
    const Index bytes = row_bytes - at;
    const uint8_t* row = data + at;
    Vec by_quad[kQuads];
    const auto multiply = [&](auto load) {
      HLA_UNROLL
      for (Vec& four_rows : by_quad) {
        SignedBits sums[4] = {};
        HLA_UNROLL
        for (int r = 0; r < 4; ++r, ahead += kVectorBytes) {
          if (r * kVectorBytes % kLineBytes == 0) __builtin_prefetch(ahead);
          const Bits stored = load(row);
          row += row_bytes;
          asm("" : "+r"(row));  // or the compiler would keep an address for each row, and spill them
          HLA_UNROLL
          for (int half = 0; half < 2; ++half) sums[r] = Dot::add(sums[r], unpacker.word(stored, half), inputs[half]);
        }
        four_rows = (Vec)sum_quads(sums);
      }
    };
    if (bytes >= kVectorBytes) {
      multiply([](const uint8_t* from) { return load_as<Bits>(from); });
    } else {
      multiply([&](const uint8_t* from) { return (Bits)load_as<Bytes>(from, bytes); });
    }
    transpose_quads<kQuads>(by_quad);
    HLA_UNROLL
    for (const Vec& sums : by_quad) {
      if (in_segment == 0) segment.start(x, nth);
      segment.sums[0][0] += (SignedBits)sums;
      left -= kQuadWords;
      if ((in_segment += kQuadWords) < panel.segment_words && left > 0) continue;
      segment.finish(x, nth++, panel, [&](int, int) -> Vec& { return total; });
      if (left <= 0) return void(out = total);
      in_segment = 0;
    }
    if ((word += 2 * kLanes) == kChunkWords) x += Dot::kTileRows, word = nth = 0;
  }
}

}  // namespace hla::matmul
