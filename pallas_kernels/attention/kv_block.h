// A block of cached rows, packed into panels for attention's two matmuls.
#pragma once

#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/dot_products.h"

namespace hla::attention {

constexpr Index kBlock = 64;  // rows between two updates of the softmax
constexpr Index kPanelLanes = kTileVectors * kLanes;

struct RowShape {
  Index width, key_width, value_start, value_width;

  Index padded_values() const { return round_up(value_width, kPanelLanes); }
};

// Loads kLanes words from `count` values, with zeros after those. BF16 words hold neighbouring values, which must be
// exact in BF16.
template <class Dot>
HLA_INLINE Vec load_words(const Reals& values, Index at, Index count) {
  using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
  if constexpr (Dot::kValuesPerWord == 1) return values.load(at, count);
  if (values.value_bytes() == 2) return (Vec)load_as<Halves>(values.address(at), count);
  const Vec first = values.load(at, count), second = values.load(at + kLanes, count - kLanes);
  return (Vec)((Bits)evens(first, second) >> 16 | (Bits)odds(first, second));
}

// The rows of the pool that a block holds, as indices of their first values.
struct RowList {
  Index at[kBlock], count = 0;
};

// Prefetches `width` values of each row of a list, a part at each call.
class RowPrefetcher {
 public:
  RowPrefetcher(const Reals& pool, const RowList& rows, Index width, Index calls)
      : pool_(pool), rows_(rows), bytes_(width * pool.value_bytes()), each_(ceil_div(rows.count, calls)) {}

  HLA_INLINE void some() {
    for (const Index end = std::min(rows_.count, next_ + each_); next_ < end; ++next_)
      for (Index byte = 0; byte < bytes_; byte += kLineBytes) __builtin_prefetch(pool_.address(rows_.at[next_]) + byte);
  }

 private:
  const Reals pool_;
  const RowList& rows_;
  Index bytes_, each_, next_ = 0;
};

// Keys give each row a vector lane, and values each channel. A BF16 word of values pairs row r with row r + kLanes, so
// that their weights are joined without a shuffle.
template <class Dot>
class KvBlock {
 public:
  static constexpr Index kPerWord = Dot::kValuesPerWord, kRowWords = kBlock / kPerWord;
  static constexpr Index kPrefetchCalls = kBlock / kLanes + 1;

  KvBlock(RowShape shape, Scratch& memory) : shape_(shape), key_words_(round_up(key_words(), kLanes)) {
    const Index key_vectors = key_words_ * kBlock / kLanes;
    keys_ = memory.room_for<Bits>(key_vectors + kRowWords * shape.padded_values() / kLanes);
    values_ = keys_ + key_vectors;
  }

  Index key_words() const { return ceil_div(shape_.key_width, kPerWord); }

  // Counts the words of each channel that hold the first `rows` rows.
  static Index words_of(Index rows) {
    return kPerWord == 1 ? rows : rows / (2 * kLanes) * kLanes + std::min<Index>(kLanes, rows % (2 * kLanes));
  }

  // [key words, kTileVectors], of rows `row` to `row + kPanelLanes`. Lanes beyond the last row are arbitrary.
  Bits* keys(Index row) const { return keys_ + row / kPanelLanes * key_words_ * kTileVectors; }
  // [row words, kTileVectors], of channels `channel` to `channel + kPanelLanes`.
  Bits* values(Index channel) const { return values_ + channel / kPanelLanes * kRowWords * kTileVectors; }

  void pack(const Reals pool, const RowList& rows, RowPrefetcher& ahead) const {
    for (Index first = 0; first < rows.count; first += kLanes) {
      ahead.some();
      pack_keys(pool, rows, first);
    }
    ahead.some();
    pack_values(pool.from(shape_.value_start), rows);
  }

 private:
  void pack_keys(const Reals pool, const RowList& rows, Index first) const {
    Bits* to = keys(first) + first % kPanelLanes / kLanes;
    const Index* at = rows.at + first;
    const Index last = rows.count - 1 - first, width = shape_.key_width;
    for (Index i = 0; i < width; i += kLanes * kPerWord) {
      Vec words[kLanes];
      if (last >= kLanes - 1 && width - i >= kLanes * kPerWord && pool.value_bytes() * kPerWord == 4) {
        HLA_UNROLL
        for (int r = 0; r < kLanes; ++r) words[r] = load_as<Vec>(pool.address(at[r] + i));
      } else {
        for (Index r = 0; r < kLanes; ++r) words[r] = load_words<Dot>(pool, at[std::min(r, last)] + i, width - i);
      }
      transpose(words);
      HLA_UNROLL
      for (int n = 0; n < kLanes; ++n, to += kTileVectors) *to = (Bits)words[n];
    }
  }

  void pack_values(const Reals pool, const RowList& rows) const {
    const Index width = shape_.value_width;
    // Whole panels of the dot product's own type need no tests for each vector.
    if (width % kPanelLanes == 0 && pool.value_bytes() * kPerWord == 4) {
      using Stored = std::conditional_t<kPerWord == 1, float, uint16_t>;
      const auto* values = reinterpret_cast<const Stored*>(pool.address(0));
      return pack_values(rows, [=](Index row, Index channel) { return load(values + row + channel, kLanes); });
    }
    pack_values(rows, [=](Index row, Index channel) { return pool.load(row + channel, width - channel); });
  }

  template <class Load>
  HLA_INLINE void pack_values(const RowList& rows, Load load_values) const {
    const Index count = rows.count, width = shape_.value_width;
    Bits* const first = values_;
    for (Index word = 0; word < words_of(count); ++word) {
      const Index r = kPerWord == 1 ? word : word / kLanes * 2 * kLanes + word % kLanes;
      const bool has_pair = r + kLanes < count;
      const Index low = rows.at[r], high = rows.at[has_pair ? r + kLanes : r];
      const uint32_t high_mask = has_pair ? 0xffff0000u : 0;
      Bits* to = first + word * kTileVectors;
      for (Index channel = 0; channel < width; channel += kPanelLanes, to += kRowWords * kTileVectors) {
        HLA_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const Bits own = (Bits)load_values(low, channel + v * kLanes);
          to[v] = kPerWord == 1 ? own : own >> 16 | ((Bits)load_values(high, channel + v * kLanes) & high_mask);
        }
      }
    }
  }

  const RowShape shape_;
  const Index key_words_;
  Bits *keys_, *values_;
};

}  // namespace hla::attention
