// A block of cached rows that a few queries read straight from the pool, as in decode with grouped-query attention.
//
// It forms the same sums in the same order as PackedBlock, and prefetches a byte for each one that it reads.
#pragma once

#include "pallas_kernels/attention/cached_rows.h"

namespace hla::attention {

template <class Dot>
class StreamedBlock {
 public:
  static constexpr int kMostQueries = kRegisters == 32 ? 8 : Dot::kTileRows;
  template <int Rows>
  static constexpr int kValueVectors = Rows <= Dot::kTileRows ? kTileVectors : 2;

  // Whether the pool has the dot product's own type, in rows of whole vectors.
  static bool can_read(const Reals& pool, RowShape shape) {
    return holds_operands<Dot>(pool) && shape.key_width % (kLanes * kPerWord) == 0 &&
           shape.value_width % kPanelLanes == 0;
  }

  StreamedBlock(const Reals& pool, RowShape shape, const RowList& rows, RowListPrefetcher& ahead)
      : pool_(pool), shape_(shape), rows_(rows), ahead_(ahead) {}

  template <int Rows>
  HLA_INLINE void score(const QueryTile& tile, Index rows, Vec (&scores)[Rows][kBlockVectors]) const {
    RowListPrefetcher ahead = ahead_;  // a copy stays in registers
    for (Index row = 0; row < rows; row += kLanes) {
      Vec sums[Rows] = {};
      for (Index word = 0; word < shape_.key_width / kPerWord; word += kLanes) {
        Vec keys[kLanes];
        load_keys(pool_.address(0) + 4 * word, rows_.at + row, keys);
        HLA_UNROLL
        for (int n = 0; n < kLanes; ++n) {
          if (n % 4 == 0) ahead.advance<4 * kVectorBytes>();
          HLA_UNROLL
          for (int r = 0; r < Rows; ++r)
            sums[r] = add_broadcast<Dot>(sums[r], (Bits)keys[n], tile.words + r * tile.word_stride + word + n);
        }
      }
      HLA_UNROLL
      for (int r = 0; r < Rows; ++r) scores[r][row / kLanes] = sums[r];
    }
    ahead_ = ahead;
  }

  template <int Rows, int Vectors>
  HLA_INLINE void add_values(const Vec (&weights)[Rows][kBlockVectors], Index rows, Index channel,
                             Vec (&sums)[Rows][Vectors]) const {
    RowListPrefetcher ahead = ahead_;
    const char* place = pool_.address(shape_.value_start + channel);
    for (Index word = 0, words = ValueWords<Dot>::count(rows); word < words; ++word) {
      Bits values[Vectors];
      ValueWords<Dot>::template load<Vectors>(place, rows_, word, values);
      ahead.advance<Vectors * kVectorBytes>();
      HLA_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Bits weight = broadcast_word(reinterpret_cast<const float*>(weights[r]) + word);
        HLA_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Dot::add(sums[r][v], values[v], weight);
      }
    }
    ahead_ = ahead;
  }

 private:
  static constexpr Index kPerWord = Dot::kValuesPerWord;

  const Reals pool_;
  const RowShape shape_;
  const RowList& rows_;
  RowListPrefetcher& ahead_;
};

}  // namespace hla::attention
