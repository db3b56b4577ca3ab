// One thread's product of a block of rows with a run of weight rows, by the kernel that suits the weights.
#pragma once

#include <optional>

#include "pallas_kernels/matmul/float_product.h"
#include "pallas_kernels/matmul/word_product.h"

namespace hla::matmul {

inline bool uses_words(const Weights& weights) { return weights.dot != DotKind::kFloat32; }

// Runs of columns are best a multiple of this.
inline Index column_unit(const Weights& weights, Index rows) {
  return !uses_words(weights) ? 48 : rows <= kMostStreamedRows ? 16 : kTileVectors * kLanes;
}

// Calls emit(first, count) for blocks of rows that suit each of the weights.
template <class Emit>
void cut_rows(Index rows, const std::vector<Weights>& all, Emit emit) {
  if (std::all_of(all.begin(), all.end(), uses_words)) return cut_rows(rows, kBlockRows, 12, emit);
  cut_rows(rows, kFloatBlockRows, kTileRows, emit);
}

class Product {
 public:
  // Computes outputs first..first + columns of the block. The result lives in `memory`.
  Product(const Block& block, const Weights& weights, Index first, Index columns, Scratch& memory) {
    if (uses_words(weights)) {
      const Index vectors = round_up(columns, column_unit(weights, block.rows)) / kLanes;
      sums_ = memory.room_for<Vec>(block.rows * kSumStride);
      for (Index r = 0; r < block.rows; ++r) std::fill_n(sums_ + r * kSumStride, vectors, Vec{});
      add_word_product(block, weights, first, columns, sums_);
    } else {
      floats_.emplace(weights.rounds_inputs ? rounded(block, weights.inputs) : block, weights, first, columns, memory);
    }
  }

  // Returns a row's outputs, in place or copied into `spare`.
  const float* row(Index r, float (&spare)[kBlockColumns]) const {
    if (!floats_) return reinterpret_cast<const float*>(sums_ + r * kSumStride);
    floats_->copy_row(r, spare);
    return spare;
  }

 private:
  static Block rounded(const Block& block, Index inputs) {
    static thread_local Scratch memory;
    static thread_local Index held = -1;
    float* rows = memory.floats(block.rows * inputs);
    if (std::exchange(held, block.serial) != block.serial)
      for (Index r = 0; r < block.rows; ++r) round_row(block.row(r), inputs, rows + r * inputs);
    return {Reals(rows), inputs, nullptr, block.rows, block.matrix, block.serial};
  }

  std::optional<FloatProduct> floats_;
  Vec* sums_ = nullptr;
};

}  // namespace hla::matmul
