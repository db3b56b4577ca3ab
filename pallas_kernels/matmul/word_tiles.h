// The innermost loops of the BF16 and INT8 product: a tile of rows with a panel, and one row with stored weights.
#pragma once

#include "pallas_kernels/matmul/word_panels.h"

namespace hla::matmul {

// Vectors from one row of sums to the next. A constant keeps addresses out of registers, and a spare line spreads the
// rows over the cache's sets.
constexpr Index kSumStride = (kBlockColumns + 16) / kLanes;

// Prefetches part of each of a run of rows, a few lines at a time.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  RowPrefetcher(const uint8_t* first, Index rows, Index row_bytes, Index bytes, Index calls)
      : row_(first), rows_(rows), row_bytes_(row_bytes), bytes_(bytes) {
    lines_ = ceil_div(rows * ceil_div(bytes, kLineBytes), calls);
  }

  HLA_INLINE void some() {
    for (Index line = 0; line < lines_ && rows_ > 0; ++line) {
      __builtin_prefetch(row_ + at_);
      if ((at_ += kLineBytes) >= bytes_) at_ = 0, row_ += row_bytes_, --rows_;
    }
  }

 private:
  const uint8_t* row_ = nullptr;
  Index rows_ = 0, row_bytes_ = 0, bytes_ = 0, at_ = 0, lines_ = 0;
};

// Packed weights: [words, vectors], and for a quantised format [segments, vectors] of scales and negated zero points.
struct Panel {
  const Bits* words;
  const Vec *scales, *zeros;
  Index word_count, segment_words;
};

// The sums of one segment, for a tile of rows and vectors of outputs.
template <class Dot, int Rows, int Vectors>
struct SegmentSums {
  using Chunk = InputChunk<Dot::kValuesPerWord>;
  static constexpr bool kIsInt8 = Dot::kValuesPerWord == 4;
  typename Dot::Sum sums[Rows][Vectors];

  // Starts segment `nth` of the rows' chunks `x`.
  HLA_INLINE void start(const Chunk* x, Index nth) {
    for_each([&](int r, int v) { sums[r][v] = typename Dot::Sum{} + (kIsInt8 ? x[r].starts[nth] : 0); });
  }

  // Adds the scaled sums to total(r, v), and moves the panel on to the next segment's scales.
  template <class Total>
  HLA_INLINE void finish(const Chunk* x, Index nth, Panel& panel, Total total) const {
    const auto sum = [&](int r, int v) { return __builtin_convertvector(sums[r][v], Vec); };
    if (!kIsInt8 && !panel.scales) return for_each([&](int r, int v) { total(r, v) += sum(r, v); });
    Vec scales[Vectors];
    std::copy_n(panel.scales, Vectors, scales);
    const auto add = [&](int r, int v, Vec value) {
      total(r, v) = fma(value, kIsInt8 ? scales[v] * x[r].scale : scales[v], total(r, v));
    };
    if (panel.zeros) {
      for_each([&](int r, int v) { add(r, v, fma(panel.zeros[v], splat(x[r].sums[nth]), sum(r, v))); });
      panel.zeros += Vectors;
    } else {
      for_each([&](int r, int v) { add(r, v, sum(r, v)); });
    }
    panel.scales += Vectors;
  }

  template <class Body>
  static HLA_INLINE void for_each(Body body) {
    for_each_cell<Rows, Vectors>(body);
  }
};

// Adds the product of a tile of rows with a panel to `out`, whose rows are kSumStride apart.
template <class Dot, int Rows, int Vectors>
void add_tile(const InputChunk<Dot::kValuesPerWord>* __restrict x, Panel panel, Vec* __restrict out,
              RowPrefetcher& ahead) {
  constexpr Index kChunkWords = kChunk / Dot::kValuesPerWord;
  constexpr bool kFitsTwice = 2 * Rows * Vectors <= kRegisters * 3 / 4;
  Vec totals[Rows * Vectors];
  const auto total = [&](int r, int v) -> Vec& {
    return kFitsTwice ? totals[r * Vectors + v] : out[r * kSumStride + v];
  };
  if (kFitsTwice) for_each_cell<Rows, Vectors>([&](int r, int v) { total(r, v) = out[r * kSumStride + v]; });
  for (Index left = panel.word_count; left > 0; left -= kChunkWords, x += Dot::kTileRows) {
    if (Vectors > 1) ahead.some();
    const Index end = std::min(left, kChunkWords);
    for (Index at = 0, nth = 0; at < end; at += panel.segment_words, ++nth) {
      SegmentSums<Dot, Rows, Vectors> segment;
      segment.start(x, nth);
      const Index words = std::min(panel.segment_words, end - at);
      accumulate_words<Dot>(segment.sums, x->words + at, sizeof *x, panel.words, words);
      panel.words += words * Vectors;
      segment.finish(x, nth, panel, total);
    }
  }
  if (kFitsTwice) for_each_cell<Rows, Vectors>([&](int r, int v) { out[r * kSumStride + v] = total(r, v); });
}

// Does what pack_rows and add_tile do for one row of activations, but keeps the words in registers. It starts at byte
// `at` of the weights' rows, and takes only the scales and the counts from `panel`.
template <class Dot, class Unpacker>
void add_row(const InputChunk<Dot::kValuesPerWord>* x, const Weights& weights, const Unpacker& given, LaneRows rows,
             Index at, Panel panel, Vec& out) {
  constexpr Index kChunkWords = kChunk / Dot::kValuesPerWord, kLeastWords = kLeastSegment / Dot::kValuesPerWord;
  constexpr int kStepWords = kLanes * Unpacker::kWords;
  // Only quantised weights come with short segments in BF16.
  constexpr int kWordsPerCheck = std::is_same_v<Unpacker, Bfloat16Words> ? kStepWords : kLeastWords;
  const Unpacker unpacker = given;
  const uint8_t* data = weights.data;
  SegmentSums<Dot, 1, 1> segment;
  segment.start(x, 0);
  Vec total = out;
  Index left = panel.word_count, word = 0, nth = 0, until_end = std::min(left, panel.segment_words);
  for (const Index row_bytes = weights.row_bytes;; at += kVectorBytes) {
    Vec stored[kLanes];
    load_transposed<true>(data, row_bytes, rows, at, stored);
    _Pragma("GCC unroll 64") for (int i = 0; i < kStepWords; ++i) {
      const Bits w = unpacker.word((Bits)stored[i / Unpacker::kWords], i % Unpacker::kWords);
      segment.sums[0][0] = Dot::add(segment.sums[0][0], w, x->words[word + i] + Bits{});
      if ((i + 1) % kWordsPerCheck || (until_end -= kWordsPerCheck) > 0) continue;
      segment.finish(x, nth++, panel, [&](int, int) -> Vec& { return total; });
      if ((left -= panel.segment_words) <= 0) return void(out = total);
      until_end = std::min(left, panel.segment_words);
      if (i + 1 == kStepWords && word + kStepWords == kChunkWords) x += Dot::kTileRows, word = -kStepWords, nth = 0;
      segment.start(x, nth);
    }
    word += kStepWords;
  }
}

// Does what add_row does, for long rows of whole chunks with one segment each. Reading kLanes such rows side by side is
// slow, so here each lane takes a chunk, and the weights are read in the order of their addresses.
template <class Dot, class Unpacker>
class LongRows {
 public:
  LongRows(const InputChunk<Dot::kValuesPerWord>* x, Index chunks, Scratch& memory)
      : x_(x), chunks_(chunks), stride_(round_up(chunks + kLanes, kLanes)) {
    inputs_ = memory.floats(kChunkWords * stride_ + kLanes * stride_);
    sums_ = inputs_ + kChunkWords * stride_;
    for (Index first = 0; first < stride_; first += kLanes) {
      const uint32_t* words[kLanes];
      for (Index lane = 0; lane < kLanes; ++lane) words[lane] = chunk((first + lane) % chunks)->words;
      for (Index word = 0; word < kChunkWords; word += kLanes) {
        Vec block[kLanes];
        load_block(block, [&](int lane) { return words[lane] + word; });
        for (Index i = 0; i < kLanes; ++i) store(inputs_ + (word + i) * stride_ + first, block[i]);
      }
    }
  }

  // Adds the products with the kLanes rows at `data` to `out`. `panel` has the scales of a row's first chunk only.
  void add(const uint8_t* data, const Panel& panel, Vec& out) const {
    for (Index nth = 0, first = 0; nth < chunks_; ++nth, first = (first + kLanes) % chunks_)
      store_as(sums_ + nth * kLanes, sum_chunks(data + nth * kWindowBytes, inputs_ + first));
    Vec total = out;
    for (Index first = 0; first < chunks_; first += kLanes) {
      Vec by_chunk[kLanes];
      load_block(by_chunk, [&](int row) { return sums_ + row * chunks_ + first; });
      for (Index i = 0; i < std::min<Index>(kLanes, chunks_ - first); ++i) {
        SegmentSums<Dot, 1, 1> segment;
        Panel scales = panel;
        segment.start(chunk(first + i), 0);
        segment.sums[0][0] += (typename Dot::Sum)by_chunk[i];
        segment.finish(chunk(first + i), 0, scales, [&](int, int) -> Vec& { return total; });
      }
    }
    out = total;
  }

 private:
  static constexpr Index kChunkWords = kChunk / Dot::kValuesPerWord, kWindowBytes = kLanes * kChunkWords * 4;
  static constexpr Index kBytesAhead = 4096;

  const InputChunk<Dot::kValuesPerWord>* chunk(Index nth) const { return x_ + nth * Dot::kTileRows; }

  template <class Address>
  static HLA_INLINE void load_block(Vec (&block)[kLanes], Address address) {
    HLA_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) block[lane] = load_as<Vec>(address(lane));
    transpose(block);
  }

  // Returns the sums of kLanes consecutive chunks of weights, which may belong to several rows.
  HLA_INLINE typename Dot::Sum sum_chunks(const uint8_t* window, const float* inputs) const {
    typename Dot::Sum sums{};
    for (Index word = 0; word < kChunkWords; word += kLanes) {
      Vec stored[kLanes];
      load_block(stored, [&](int lane) {
        if (lane * kVectorBytes % kLineBytes == 0)
          __builtin_prefetch(window + kBytesAhead + 4 * word * kLanes + lane * kVectorBytes);
        return window + 4 * (lane * kChunkWords + word);
      });
      HLA_UNROLL
      for (int i = 0; i < kLanes; ++i, inputs += stride_)
        sums = Dot::add(sums, Unpacker{}.word((Bits)stored[i], 0), load_as<Bits>(inputs));
    }
    return sums;
  }

  const InputChunk<Dot::kValuesPerWord>* x_;
  const Index chunks_, stride_;
  float* inputs_;  // [words of a chunk, stride_]: all the chunks' words, and then the first chunks' again
  float* sums_;    // [kLanes rows, chunks]
};

}  // namespace hla::matmul
