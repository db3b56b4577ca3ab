// One thread's product of a block of activation rows with a run of weight rows, in BF16 or INT8 arithmetic.
//
// Each output has a vector lane. Its products are added in the order of the inputs within a segment, and the
// segments' sums are then scaled and added in order. No number of rows or columns changes that order, so a token's
// result does not depend on its batch.
#pragma once

#include "pallas_kernels/matmul/nibble_row.h"

namespace hla::matmul {

// Up to this many rows a product is bound by memory. It then streams kLanes rows of weights at a time.
constexpr Index kMostStreamedRows = 12, kLongRowBytes = 2048;
constexpr Index kPanelWords = 128;       // of each output; a panel then fits the L1 cache
constexpr Index kStreamedScales = 2048;  // inputs whose scales are packed at once

// A thread's working memory, which all formats share.
struct WordMemory {
  Scratch inputs, panel, long_rows;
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
      for (Index c = stream_long_rows(out, first, columns); c < columns; c += kLanes)
        stream({first + c, columns - c}, out + c / kLanes);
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
                              bytes(wraps                                                  ? end
                                    : end < weights_.inputs || c + kPanelColumns < columns ? begin
                                                                                           : 0);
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

  // Returns how many of the columns it has done.
  Index stream_long_rows(Vec* out, Index first, Index columns) const {
    Index done = 0;
    if constexpr (Unpacker::kWords == 1) {
      const bool suits = weights_.inputs % kChunk == 0 && weights_.row_bytes >= kLongRowBytes;
      if (rows_ > 1 || columns < kLanes || !suits || (scales_ && weights_.groups > 1)) return 0;
      const LongRows<Dot, Unpacker> rows(x_, chunks_, WordMemory::own().long_rows);
      for (; done + kLanes <= columns; done += kLanes) {
        if (scales_) pack_scales(weights_, {first + done, kLanes}, 0, kChunk, kChunk, scales_, zeros_, 1);
        rows.add(weights_.data + (first + done) * weights_.row_bytes, panel(0, kChunk, 0), out[done / kLanes]);
      }
    }
    return done;
  }

  // Takes a chunk at a time, so that arithmetic and the wait for memory overlap.
  void stream(LaneRows rows, Vec* out) const {
    RowPrefetcher none;
    for (Index first = 0; first < weights_.inputs; first += kStreamedScales) {
      const Index last = std::min(weights_.inputs, first + kStreamedScales);
      if (scales_) pack_scales(weights_, rows, first, last, segment_, scales_, zeros_, 1);
      if (scales_ && first == 0 && weights_.block_rows == 1)
        weights_.scales.prefetch((rows.first + kLanes) * weights_.groups, kLanes * weights_.groups);
      if (rows_ == 1) {
        add_one_row(rows, first, last, *out);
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

  void add_one_row(LaneRows rows, Index first, Index last, Vec& out) const {
    const Panel scales = panel(first, last, 0);
    if constexpr (std::is_same_v<Unpacker, NibblesAsInt8<Dot>>) {
      const uint8_t* data = weights_.data + rows.first * weights_.row_bytes;
      if (rows.count >= kLanes && segment_ >= kQuadInputs)
        return add_nibble_row(inputs_from(first), data, weights_.row_bytes, bytes(first), unpacker_, scales, out);
    }
    add_row<Dot>(inputs_from(first), weights_, unpacker_, rows, bytes(first), scales, out);
  }

  const InputChunk<Dot::kValuesPerWord>* inputs_from(Index input) const { return x_ + input / kChunk * Dot::kTileRows; }

  // Describes the packed inputs `begin` to `end`, whose scales start at number `segment`.
  Panel panel(Index begin, Index end, Index segment) const {
    // Codes are unpacked up to 8 at a time, so the last inputs may be anywhere among as many.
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
      if (weights.is_dense()) return run(dot, Bfloat16Words{});
      if (weights.has_nibbles()) return run(dot, nibble_unpacker<NibblesAsBfloat16>(weights.format));
      static const Fp8AsBfloat16 fp8;
      weights.format == Format::kInt8 ? run(dot, Int8AsBfloat16{}) : run(dot, fp8);
    });
  } else if (weights.has_nibbles()) {
    with_int8_dot<true>(weights.dot,
                        [&](auto dot) { run(dot, nibble_unpacker<NibblesAsInt8<decltype(dot)>>(weights.format)); });
  } else {
    with_int8_dot<false>(weights.dot, [&](auto dot) { run(dot, Int8Words<decltype(dot)>{}); });
  }
}

}  // namespace hla::matmul
