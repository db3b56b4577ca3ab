// A block of cached rows, packed into panels for attention's two matmuls. Many queries share the cost of packing.
#pragma once

#include "pallas_kernels/attention/cached_rows.h"

namespace hla::attention {

template <class Dot>
class PackedBlock {
 public:
  template <int Rows>
  static constexpr int kValueVectors = kTileVectors;
  static constexpr Index kPrefetchCalls = kBlockVectors + 1;  // while packing; each tile of queries makes two more

  // Each call to `ahead` takes `bytes_ahead`.
  PackedBlock(RowShape shape, Scratch& memory, RowListPrefetcher& ahead, Index bytes_ahead)
      : shape_(shape), key_words_(round_up(key_words(), kLanes)), ahead_(ahead), bytes_ahead_(bytes_ahead) {
    const Index key_vectors = key_words_ * kBlockVectors;
    keys_ = memory.room_for<Bits>(key_vectors + kRowWords * shape.padded_values() / kLanes);
    values_ = keys_ + key_vectors;
  }

  void pack(const Reals pool, const RowList& rows) const {
    for (Index first = 0; first < rows.count; first += kLanes) {
      prefetch();
      pack_keys(pool, rows, first);
    }
    prefetch();
    pack_values(pool.from(shape_.value_start), rows);
  }

  // Computes the queries' products with the keys of the first `rows` rows. Later lanes are arbitrary.
  template <int Rows>
  HLA_INLINE void score(const QueryTile& tile, Index rows, Vec (&scores)[Rows][kBlockVectors]) const {
    prefetch();
    for (Index row = 0; row < rows; row += kPanelLanes) {
      Vec sums[Rows][kTileVectors];
      for_each_cell<Rows, kTileVectors>([&](int r, int v) { sums[r][v] = Vec{}; });
      accumulate_words<Dot>(sums, tile.words, 4 * tile.word_stride, keys(row), key_words());
      for_each_cell<Rows, kTileVectors>([&](int r, int v) { scores[r][row / kLanes + v] = sums[r][v]; });
    }
  }

  // Adds the weighted values of the first `rows` rows, from `channel` on.
  template <int Rows>
  HLA_INLINE void add_values(const Vec (&weights)[Rows][kBlockVectors], Index rows, Index channel,
                             Vec (&sums)[Rows][kTileVectors]) const {
    if (channel == 0) prefetch();
    accumulate_words<Dot>(sums, weights, sizeof weights[0], values(channel), Words::count(rows));
  }

 private:
  using Words = ValueWords<Dot>;
  static constexpr Index kPerWord = Dot::kValuesPerWord, kRowWords = kBlock / kPerWord;

  Index key_words() const { return ceil_div(shape_.key_width, kPerWord); }
  void prefetch() const { ahead_.advance(bytes_ahead_); }

  // [key words, kTileVectors], of rows `row` to `row + kPanelLanes`.
  Bits* keys(Index row) const { return keys_ + row / kPanelLanes * key_words_ * kTileVectors; }
  // [row words, kTileVectors], of channels `channel` to `channel + kPanelLanes`.
  Bits* values(Index channel) const { return values_ + channel / kPanelLanes * kRowWords * kTileVectors; }

  void pack_keys(const Reals pool, const RowList& rows, Index first) const {
    Bits* to = keys(first) + first % kPanelLanes / kLanes;
    const Index* at = rows.at + first;
    const Index width = shape_.key_width;
    for (Index i = 0; i < width; i += kLanes * kPerWord) {
      Vec words[kLanes];
      if (width - i >= kLanes * kPerWord && holds_operands<Dot>(pool)) {
        load_keys(pool.address(i), at, words);
      } else {
        for (Index r = 0; r < kLanes; ++r) words[r] = load_words<Dot>(pool.from_byte(at[r]), i, width - i);
        transpose(words);
      }
      HLA_UNROLL
      for (int n = 0; n < kLanes; ++n, to += kTileVectors) *to = (Bits)words[n];
    }
  }

  void pack_values(const Reals pool, const RowList& rows) const {
    const Index width = shape_.value_width, words = Words::count(rows.count);
    for (Index channel = 0; channel < width; channel += kPanelLanes) {
      Bits* to = values(channel);
      // Whole panels of the dot product's own type need no tests for each vector.
      if (width - channel >= kPanelLanes && holds_operands<Dot>(pool)) {
        for (Index word = 0; word < words; ++word, to += kTileVectors)
          Words::template load<kTileVectors>(pool.address(channel), rows, word, to);
        continue;
      }
      for (Index word = 0; word < words; ++word) {
        const Index* at = rows.at + Words::first_row(word);
        HLA_UNROLL
        for (int v = 0; v < kTileVectors; ++v, ++to) {
          const Index i = channel + v * kLanes;
          const auto bits = [&](Index row) { return (Bits)pool.from_byte(at[row]).load(i, width - i); };
          *to = kPerWord == 1 ? bits(0) : bits(0) >> 16 | (bits(kLanes) & 0xffff0000u);
        }
      }
    }
  }

  const RowShape shape_;
  const Index key_words_;
  RowListPrefetcher& ahead_;
  const Index bytes_ahead_;
  Bits *keys_, *values_;
};

}  // namespace hla::attention
