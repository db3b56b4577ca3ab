// How a product is cut into work items: blocks of activation rows, and runs of output columns.
#pragma once

#include <atomic>

#include "pallas_kernels/cpu/buffers.h"

namespace hla::matmul {

// The most rows in a block of the float32 kernel, and of the kernel for BF16 and INT8, whose rows are smaller.
constexpr Index kFloatBlockRows = kRegisters == 32 ? 128 : 96, kBlockRows = 264;
constexpr Index kBlockColumns = 384;

// Rows of activations that multiply the same matrix of a stack.
struct Block {
  Reals x;
  Index stride;
  const int32_t* picks;  // the rows of x to take, or null for consecutive ones
  Index rows, matrix;
  Index serial = next_serial();  // lets a thread see that it has prepared these rows already

  Reals row(Index r) const { return x.from((picks ? picks[r] : r) * stride); }

  static Index next_serial() {
    static std::atomic<Index> count{0};
    return count.fetch_add(1, std::memory_order_relaxed);
  }
};

// Calls emit(first, count) for blocks of about equal size that cover `rows` rows. `most` is whole tiles.
template <class Emit>
void cut_rows(Index rows, Index most, Index tile, Emit emit) {
  if (rows == 0) return;
  const Index size = round_up(ceil_div(rows, ceil_div(rows, most)), tile);
  for (Index first = 0; first < rows; first += size) emit(first, std::min(size, rows - first));
}

// Splits the outputs into about `wanted` runs, each a multiple of `unit`.
struct ColumnRuns {
  Index outputs, size, count;

  ColumnRuns(Index outputs, Index wanted, Index unit) : outputs(outputs) {
    size = round_up(ceil_div(outputs, std::max(wanted, ceil_div(outputs, kBlockColumns))), unit);
    count = ceil_div(outputs, size);
  }
  Index first(Index run) const { return run * size; }
  Index columns(Index run) const { return std::min(size, outputs - run * size); }
};

}  // namespace hla::matmul
