// The cached rows that attention takes in one block: their shape, their places in the pool, and how they become words.
#pragma once

#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/dot_products.h"
#include "pallas_kernels/cpu/scaled_rows.h"

namespace hla::attention {

constexpr Index kBlock = 64;  // rows between two updates of the softmax
constexpr int kBlockVectors = kBlock / kLanes;
constexpr Index kPanelLanes = kTileVectors * kLanes;

struct RowShape {
  Index width, key_width, value_start, value_width;

  Index padded_values() const { return round_up(value_width, kPanelLanes); }
};

// The rows of a block, as offsets in bytes into the pool. Entries from `count` on repeat the last row.
struct RowList {
  Index at[kBlock], count = 0;
};

// A block's rows as the arithmetic reads them: in the pool, or if they are scaled, decoded to the dot product's type.
template <class Dot>
class ReadableRows {
 public:
  ReadableRows(const Reals& pool, const ScaledRows& scaled, Index head_bytes, const RowList& rows, Scratch& memory)
      : pool_(pool), scaled_(scaled), head_bytes_(head_bytes), rows_(rows) {
    if (!scaled) return;
    const Index stride = round_up(scaled.width() * sizeof(Value), kLineBytes);
    decoded_ = memory.room_for<char>(kBlock * stride);
    for (Index r = 0; r < kBlock; ++r) decoded_rows_.at[r] = std::min(r, rows.count - 1) * stride;
    decoded_rows_.count = rows.count;
  }

  const RowList& list() const { return scaled_ ? decoded_rows_ : rows_; }
  Reals values() const { return scaled_ ? Reals(reinterpret_cast<const Value*>(decoded_)) : pool_; }

  // Returns what `list` gives offsets into. It lasts until the next call.
  Reals of_key_head(Index key_head) const {
    const Reals own = pool_.from_byte(key_head * head_bytes_);
    if (!scaled_) return own;
    for (Index r = 0; r < rows_.count; ++r)
      scaled_.decode(own.address(0) + rows_.at[r], reinterpret_cast<Value*>(decoded_ + decoded_rows_.at[r]));
    return values();
  }

 private:
  using Value = std::conditional_t<Dot::kValuesPerWord == 1, float, uint16_t>;

  const Reals pool_;
  const ScaledRows& scaled_;
  const Index head_bytes_;
  const RowList& rows_;
  RowList decoded_rows_;
  char* decoded_ = nullptr;
};

// Whether the pool holds the type that the dot product multiplies, so that its words need no conversion.
template <class Dot>
bool holds_operands(const Reals& pool) {
  return pool.value_bytes() * Dot::kValuesPerWord == 4;
}

// Loads kLanes words from `count` values, with zeros after those. BF16 words hold neighbouring values, which must be
// exact in BF16.
template <class Dot>
HLA_INLINE Vec load_words(const Reals& values, Index at, Index count) {
  if constexpr (Dot::kValuesPerWord == 1) return values.load(at, count);
  if (values.value_bytes() == 2) return (Vec)load_as<Halves>(values.address(at), count);
  const Vec first = values.load(at, count), second = values.load(at + kLanes, count - kLanes);
  return (Vec)((Bits)evens(first, second) >> 16 | (Bits)odds(first, second));
}

// Loads a vector of words from the same place in each of kLanes rows, and gives each row a lane.
HLA_INLINE void load_keys(const char* place, const Index* rows, Vec (&words)[kLanes]) {
  HLA_UNROLL
  for (int r = 0; r < kLanes; ++r) words[r] = load_as<Vec>(place + rows[r]);
  transpose(words);
}

template <int First, int... Lane>
HLA_INLINE Bits interleave(Halves low, Halves high, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return (Bits)__builtin_shufflevector(low, high, (First + Lane / 2 + Lane % 2 * 2 * kLanes)...);
#else
  return (Bits)__builtin_shuffle(low, high, Halves{(First + Lane / 2 + Lane % 2 * 2 * kLanes)...});
#endif
}

// Values give each channel a lane. A BF16 word pairs row r with row r + kLanes, so that their weights are joined
// without a shuffle.
template <class Dot>
struct ValueWords {
  static constexpr Index kPerWord = Dot::kValuesPerWord;

  // Counts the words of each channel that hold the first `rows` rows.
  static Index count(Index rows) {
    return kPerWord == 1 ? rows : rows / (2 * kLanes) * kLanes + std::min<Index>(kLanes, rows % (2 * kLanes));
  }

  static Index first_row(size_t word) { return kPerWord == 1 ? word : word + word / kLanes * kLanes; }

  // Loads one word of Vectors * kLanes channels, from a pool of the dot product's own type.
  template <int Vectors>
  static HLA_INLINE void load(const char* place, const RowList& rows, Index word, Bits* to) {
    const Index* at = rows.at + first_row(word);
    const char* low = place + at[0];
    if constexpr (kPerWord == 1) {
      HLA_UNROLL
      for (int v = 0; v < Vectors; ++v) to[v] = load_as<Bits>(low + v * kVectorBytes);
    } else {
      const char* high = place + at[kLanes];
      constexpr std::make_integer_sequence<int, 2 * kLanes> kHalves;
      HLA_UNROLL
      for (int v = 0; v < Vectors; v += 2, low += kVectorBytes, high += kVectorBytes) {
        const Halves first = load_as<Halves>(low), second = load_as<Halves>(high);
        to[v] = interleave<0>(first, second, kHalves), to[v + 1] = interleave<kLanes>(first, second, kHalves);
      }
    }
  }
};

// Prefetches the first `bytes` of each row of a list, in the order of their addresses.
class RowListPrefetcher {
 public:
  RowListPrefetcher(const Reals& pool, const RowList& rows, Index bytes)
      : pool_(pool.address(0)),
        row_(rows.at),
        last_(rows.at + rows.count - 1),
        bytes_(bytes),
        at_(pool_ + *row_),
        end_(at_ + bytes) {}

  // Takes the next Count bytes. Memory is busy all the time only if these calls are spread evenly over the arithmetic.
  template <int Count>
  HLA_INLINE void advance() {
    HLA_UNROLL
    for (int byte = 0; byte < Count; byte += kLineBytes) __builtin_prefetch(at_ + byte);
    if ((at_ += Count) < end_) return;
    row_ += row_ < last_;
    at_ = pool_ + *row_, end_ = at_ + bytes_;
  }

  void advance(Index bytes) {
    for (; bytes > 0; bytes -= 2 * kLineBytes) advance<2 * kLineBytes>();
  }

 private:
  const char* pool_;
  const Index *row_, *last_;
  Index bytes_;
  const char *at_, *end_;
};

// Consecutive queries that share their keys.
struct QueryTile {
  const float* words;  // [queries, word_stride]
  float* softmaxes;    // [queries, Softmax::floats_needed]
  Index word_stride;
  const Index* seen;  // how many of the block's rows each sees; it never falls from one to the next
};

}  // namespace hla::attention
