// A block of cached rows that a few queries read straight from the pool, as in decode with grouped-query attention.
//
// It forms the same sums in the same order as PackedBlock, and prefetches a byte for each one that it reads. The pool
// has the dot product's own type, or with `Widens` it has BF16, which is widened in registers for float32 arithmetic.
#pragma once

#include "pallas_kernels/attention/cached_rows.h"

namespace hla::attention {

template <class Dot, bool Widens>
class StreamedBlock {
 public:
  static constexpr int kMostQueries = kRegisters == 32 ? 8 : Dot::kTileRows;
  template <int Rows>
  static constexpr int kValueVectors = Rows <= Dot::kTileRows ? kTileVectors : 2;

  // Whether the pool has this block's type, in rows of whole vectors.
  static bool can_read(const Reals& pool, RowShape shape) {
    return pool.value_bytes() * kPerWord == 4 && shape.key_width % (kLanes * kPerWord) == 0 &&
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
          for (int part = 0; part < kParts; ++part) {
            const Bits key = operand((Bits)keys[n], part);
            const float* query = tile.words + (word + n) * kParts + part;
            HLA_UNROLL
            for (int r = 0; r < Rows; ++r) sums[r] = add_broadcast<Dot>(sums[r], key, query + r * tile.word_stride);
          }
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
    // Widening gives the even channels and then the odd ones, so the sums take that order meanwhile.
    if constexpr (Widens) for_each_pair(sums, separate_lanes);
    for (Index word = 0, words = ValueWords<Dot>::count(rows); word < words; ++word) {
      Bits values[Vectors];
      ValueWords<Dot>::template load<Vectors / kParts>(place, rows_, word, values);
      ahead.advance<Vectors / kParts * kVectorBytes>();
      HLA_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Bits weight = broadcast_word(reinterpret_cast<const float*>(weights[r]) + word);
        HLA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = Dot::add(sums[r][v], operand(values[v / kParts], v % kParts), weight);
      }
    }
    if constexpr (Widens) for_each_pair(sums, interleave_lanes);
    ahead_ = ahead;
  }

 private:
  static constexpr int kParts = Widens ? 2 : 1;  // operands of the dot product in one stored word
  static constexpr Index kPerWord = Dot::kValuesPerWord * kParts;

  static HLA_INLINE Bits operand(Bits stored, int part) {
    if constexpr (!Widens) return stored;
    const Pair values = split_bfloat16(stored);
    return (Bits)(part == 0 ? values.even : values.odd);
  }

  static void separate_lanes(Vec& a, Vec& b) {
    const Vec even = evens(a, b);
    b = odds(a, b), a = even;
  }

  static void interleave_lanes(Vec& a, Vec& b) {
    const Vec first = pick_by(a, b, [](int i) { return i / 2 + i % 2 * kLanes; });
    b = pick_by(a, b, [](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; }), a = first;
  }

  template <int Rows, int Vectors, class Body>
  static HLA_INLINE void for_each_pair(Vec (&sums)[Rows][Vectors], Body body) {
    for_each_cell<Rows, Vectors / 2>([&](int r, int pair) { body(sums[r][2 * pair], sums[r][2 * pair + 1]); });
  }

  const Reals pool_;
  const RowShape shape_;
  const RowList& rows_;
  RowListPrefetcher& ahead_;
};

}  // namespace hla::attention
