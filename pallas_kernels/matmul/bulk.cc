// A float32 product of two dense matrices, either of which may be stored transposed.
//
// It is for training, whose many rows repay the packing of both sides. native.cc instead sums in an order that is also
// fast for one row.
#include "pallas_kernels/cpu/outer_products.h"
#include "pallas_kernels/cpu/parallel.h"

namespace hla::bulk {

using outer::Matrix;

// A block of the result and a slice of the left side stay in the L2 cache, and a strip of the right side in L1.
constexpr Index kBlockRows = 384, kBlockColumns = 384, kDepth = 128;

struct Side {
  Reals values;
  Index stride;
  bool transposed;

  // The values from a row and a column of the matrix as it is multiplied.
  Reals from(Index row, Index column) const {
    return values.from(transposed ? column * stride + row : row * stride + column);
  }
};

// Copies rows. They are far apart, so the processor would not prefetch them by itself.
inline void read_rows(const Reals from, Index stride, Index rows, Index width, Matrix to) {
  constexpr Index kRowsAhead = 8;
  for (Index r = 0; r < rows; ++r) {
    from.prefetch(std::min(r + kRowsAhead, rows - 1) * stride, width);
    outer::read_padded(from.from(r * stride), width, to[r]);
  }
}

struct Block {
  Index row, rows, column, columns;
};

inline void multiply_block(const Side& a, const Side& b, Index depth, Block block, const RealsOut& out, Index stride) {
  constexpr Index kSums = kBlockRows * Matrix::stride_for(kBlockColumns), kStrip = kDepth * outer::kColumns;
  constexpr Index kSlice = Matrix::stride_for(kBlockRows) * Matrix::stride_for(kDepth);
  static thread_local Scratch memory;
  const Matrix sums{memory.floats(kSums + kStrip + kSlice), Matrix::stride_for(block.columns)};
  const Matrix strip{sums.data + kSums, outer::kColumns};
  const Matrix slice{strip.data + kStrip, Matrix::stride_for(a.transposed ? block.rows : kDepth)};
  if (depth == 0) std::fill(sums[0], sums[block.rows], 0.f);
  const Index step = depth ? round_up(ceil_div(depth, ceil_div(depth, kDepth)), kLanes) : 1;
  for (Index i = 0; i < depth; i += step) {
    const Index count = std::min(step, depth - i);
    read_rows(a.from(block.row, i), a.stride, a.transposed ? count : block.rows, a.transposed ? block.rows : count,
              slice);
    for (Index c = 0; c < block.columns; c += outer::kColumns) {
      const Index columns = std::min(outer::kColumns, block.columns - c);
      const Reals right = b.from(i, block.column + c);
      b.transposed ? outer::read_transposed(right, b.stride, columns, count, strip)
                   : read_rows(right, b.stride, count, columns, strip);
      const auto multiply = a.transposed ? outer::multiply<true> : outer::multiply<false>;
      multiply(sums.from_column(c), slice, strip, block.rows, count, columns, i > 0);
    }
  }
  for (Index r = 0; r < block.rows; ++r)
    out.copy((block.row + r) * stride + block.column, block.columns, Reals(sums[r]));
}

// Only the first `used` rows of `left` are read, as it is stored. If they are rows of the result, the others are zero.
ffi::Error product(ffi::ThreadPool pool, Any left, Any right, Ints used, int64_t left_transposed,
                   int64_t right_transposed, AnyOut result) {
  const Index tokens = used.typed_data()[0];
  HLA_REQUIRE(0 <= tokens && tokens <= dim(left, 0), "more rows are in use than there are");
  const Side a{Reals(left), dim(left, 1), left_transposed != 0}, b{Reals(right), dim(right, 1), right_transposed != 0};
  const Index rows = a.transposed ? a.stride : tokens, depth = a.transposed ? tokens : a.stride;
  const Index columns = dim(*result, 1), threads = threads_for(pool, rows * depth * columns);
  const RealsOut out(result, rows);
  if (rows == 0) return ffi::Error::Success();

  // The blocks' sizes change no sum, so they can shrink until every thread has some.
  Index down = ceil_div(rows, kBlockRows), across = ceil_div(columns, kBlockColumns);
  while (threads > 1 && down * across < 3 * threads && std::max(rows / down, columns / across) >= 2 * outer::kColumns)
    ++(rows / down > columns / across ? down : across);
  const Index height = round_up(ceil_div(rows, down), outer::kRows);
  const Index width = round_up(ceil_div(columns, across), outer::kColumns);
  down = ceil_div(rows, height), across = ceil_div(columns, width);
  parallel_for(pool, threads, down * across, [&](Index item) {
    const Index row = item / across * height, column = item % across * width;
    const Block block{row, std::min(height, rows - row), column, std::min(width, columns - column)};
    multiply_block(a, b, depth, block, out, columns);
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_bulk_product, product,
            .Arg<Any>().Arg<Any>().Arg<Ints>().Attr<int64_t>("left_transposed").Attr<int64_t>("right_transposed")
                .Ret<Any>());

}  // namespace hla::bulk
