// One thread's product of a block of activation rows with a run of weight rows, in BF16 or INT8 arithmetic.
//
// Each output has a vector lane. Its products are added in the order of the inputs within a segment, and the
// segments' sums are then scaled and added in order. No number of rows or columns changes that order, so a token's
// result does not depend on its batch.
#pragma once

#include "pallas_kernels/matmul/word_panels.h"

namespace hla::matmul {

// Up to this many rows a product is bound by memory. It then streams kLanes rows of weights at a time.
constexpr Index kMostStreamedRows = 12;
constexpr Index kPanelWords = 256, kStreamedScales = 2048;  // inputs of a panel, and of the scales of a stream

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
      __builtin_prefetch(row_ + at_, 0, 2);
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
  const auto total = [&](int r, int v) -> Vec& { return kFitsTwice ? totals[r * Vectors + v] : out[r * kSumStride + v]; };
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
  // Only nibbles come with short segments in BF16.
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

// A thread's working memory, which all formats share.
struct WordMemory {
  Scratch inputs, panel;
  std::array<Index, 4> held_inputs{-1};

  static WordMemory& own() {
    static thread_local WordMemory memory;
    return memory;
  }
};

template <class Dot, class Unpacker>
class WordProduct {
 public:
  WordProduct(const Block& block, const Weights& weights, const Unpacker& unpacker)
      : weights_(weights),
        unpacker_(unpacker),
        rows_(block.rows),
        chunks_(ceil_div(weights.inputs, kChunk)),
        segment_(segment_size(weights)) {
    WordMemory& memory = WordMemory::own();
    x_ = prepared_inputs<Dot>(block, weights, memory.inputs, memory.held_inputs);
    constexpr Index kWords = kPanelWords * kVectors, kScales = kPanelInputs / kLeastSegment * kVectors;
    constexpr Index kMostScales = std::max(kScales, kStreamedScales / kLeastSegment);
    words_ = memory.panel.room_for<Bits>(kWords + 2 * kMostScales);
    scales_ = weights.is_dense() ? nullptr : reinterpret_cast<Vec*>(words_ + kWords);
    zeros_ = weights.zeros ? scales_ + kMostScales : nullptr;
  }

  // Adds the outputs of `columns` rows of weights, from `first` on, to `out`.
  void add_to(Vec* out, Index first, Index columns) const {
    if (rows_ <= kMostStreamedRows) {
      for (Index c = 0; c < columns; c += kLanes) stream({first + c, columns - c}, out + c / kLanes);
      return;
    }
    for (Index begin = 0; begin < weights_.inputs; begin += kPanelInputs) {
      const Index end = std::min(weights_.inputs, begin + kPanelInputs);
      for (Index c = 0; c < columns; c += kPanelColumns) {
        for (Index v = 0; v < kVectors; ++v) {
          const Index column = std::min(c + v * kLanes, columns - 1);
          const LaneRows rows{first + column, columns - column};
          pack_rows<false>(weights_, unpacker_, rows, bytes(begin), bytes(end), words_ + v, kVectors);
          if (scales_) pack_scales(weights_, rows, begin, end, segment_, scales_ + v, zeros_ + v, kVectors);
        }
        // The next panel has the next columns, or else the next inputs of the first columns.
        const bool wraps = c + kPanelColumns >= columns && end < weights_.inputs;
        const uint8_t* next = weights_.data + (first + (wraps ? 0 : c + kPanelColumns)) * weights_.row_bytes +
                              bytes(wraps ? end : end < weights_.inputs || c + kPanelColumns < columns ? begin : 0);
        const Index calls = ceil_div(rows_, Dot::kTileRows) * ceil_div(end - begin, kChunk);
        RowPrefetcher ahead(next, kPanelColumns, weights_.row_bytes, bytes(end - begin), calls);
        sweep<kVectors>(begin, end, 0, out + c / kLanes, ahead);
      }
    }
  }

 private:
  // INT8 segments are short, so a narrower tile leaves registers for the totals.
  static constexpr int kVectors = Dot::kValuesPerWord == 4 ? 2 : kTileVectors;
  static constexpr Index kPanelInputs = kPanelWords * Dot::kValuesPerWord, kPanelColumns = kVectors * kLanes;

  static Index bytes(Index inputs) { return inputs * 4 / (Dot::kValuesPerWord * Unpacker::kWords); }

  // Takes a chunk at a time, so that arithmetic and the wait for memory overlap.
  void stream(LaneRows rows, Vec* out) const {
    RowPrefetcher none;
    for (Index first = 0; first < weights_.inputs; first += kStreamedScales) {
      const Index last = std::min(weights_.inputs, first + kStreamedScales);
      if (scales_) pack_scales(weights_, rows, first, last, segment_, scales_, zeros_, 1);
      if (scales_ && first == 0)
        weights_.scales.prefetch((rows.first + kLanes) * weights_.groups, kLanes * weights_.groups);
      if (rows_ == 1) {
        add_row<Dot>(inputs_from(first), weights_, unpacker_, rows, bytes(first), panel(first, last, 0), *out);
        continue;
      }
      const Index per_chunk = kChunk / segment_;
      for (Index begin = first, segment = 0; begin < last; begin += kChunk, segment += per_chunk) {
        const Index end = std::min(last, begin + kChunk);
        pack_rows<true>(weights_, unpacker_, rows, bytes(begin), bytes(end), words_, 1);
        sweep<1>(begin, end, segment, out, none);
      }
    }
  }

  const InputChunk<Dot::kValuesPerWord>* inputs_from(Index input) const { return x_ + input / kChunk * Dot::kTileRows; }

  // Describes the packed inputs `begin` to `end`, whose scales start at number `segment`.
  Panel panel(Index begin, Index end, Index segment) const {
    // Nibbles are unpacked 8 at a time, so the last inputs may be anywhere among as many.
    const Index words = round_up(end - begin, 8) / Dot::kValuesPerWord;
    return {words_, scales_ ? scales_ + segment : nullptr, zeros_ ? zeros_ + segment : nullptr, words,
            segment_ / Dot::kValuesPerWord};
  }

  // Multiplies all rows by a panel.
  template <int Vectors>
  HLA_INLINE void sweep(Index begin, Index end, Index segment, Vec* out, RowPrefetcher& ahead) const {
    const Panel packed = panel(begin, end, segment);
    for (Index r = 0; r < rows_; r += Dot::kTileRows) {
      with_constant<Dot::kTileRows>(rows_ - r, [&](auto rows) {
        add_tile<Dot, rows, Vectors>(inputs_from(begin) + r * chunks_, packed, out + r * kSumStride, ahead);
      });
    }
  }

  const Weights& weights_;
  const Unpacker& unpacker_;
  const Index rows_, chunks_, segment_;
  const InputChunk<Dot::kValuesPerWord>* x_;
  Bits* words_;
  Vec *scales_, *zeros_;
};

// Adds outputs first..first + columns of the block to `out`, with the weights' own dot product.
inline void add_word_product(const Block& block, const Weights& weights, Index first, Index columns, Vec* out) {
  const auto run = [&](auto dot, const auto& unpacker) {
    const WordProduct<decltype(dot), std::decay_t<decltype(unpacker)>> product(block, weights, unpacker);
    product.add_to(out, block.matrix * weights.outputs + first, columns);
  };
  if (is_bfloat16(weights.dot)) {
    with_bfloat16_dot([&](auto dot) {
      weights.is_dense() ? run(dot, Bfloat16Words{}) : run(dot, nibble_unpacker<NibblesAsBfloat16>(weights.format));
    });
  } else if (weights.has_nibbles()) {
    with_int8_dot<true>(weights.dot,
                        [&](auto dot) { run(dot, nibble_unpacker<NibblesAsInt8<decltype(dot)>>(weights.format)); });
  } else {
    with_int8_dot<false>(weights.dot, [&](auto dot) { run(dot, Int8Words<decltype(dot)>{}); });
  }
}

}  // namespace hla::matmul
