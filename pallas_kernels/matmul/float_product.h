// One thread's product of a block of activation rows with a run of weight rows, in float32 arithmetic.
//
// Vectors run along the inputs, so weights are read in their stored order. Every output is summed
// the same way for any number of rows: lane by lane within a slice of the inputs, then across
// lanes, then slice by slice. That is what keeps a token's result independent of its batch.
#pragma once

#include "pallas_kernels/matmul/blocks.h"
#include "pallas_kernels/matmul/four_rows.h"
#include "pallas_kernels/matmul/fp8.h"
#include "pallas_kernels/matmul/grouped_readers.h"
#include "pallas_kernels/matmul/mxfp4.h"

namespace hla::matmul {

// A tile of sums fills the registers, a panel (a tile's weights over one slice, as floats) stays
// in the L1 cache, and the arranged activations in L2.
constexpr int kTileRows = kRegisters == 32 ? 4 : 3;
constexpr int kTileColumns = kRegisters == 32 ? 6 : 4;
constexpr int kTileFloats = round_up(kTileRows * kTileColumns, kLanes);
constexpr Index kSlice = kLanes == 16 ? 1024 : 512;
constexpr int kLinesAhead = 16;

// Up to this many rows, a panel is not worth writing. BF16 is cheap enough to unpack again for each tile.
inline Index most_direct_rows(const Weights& weights) {
  return weights.is_dense() && kRegisters == 16 ? 6 * kTileRows : kTileRows - 1;
}

// With 16 registers, a tile may be turned on its side. A token and its drafts then need fewer passes.
template <class Reader>
constexpr bool kCanTurn = kRegisters == 16 && std::is_same_v<Reader, Bfloat16Reader>;

// Calls body(the reader of one matrix of a stack).
template <class Body>
void with_reader(const Weights& weights, Index matrix, Body&& body) {
  const Index row = matrix * weights.outputs, inputs = weights.inputs;
  const uint8_t* data = weights.data + row * weights.row_bytes;
  switch (weights.format) {
    case Format::kFloat32:
      return body(Float32Reader{reinterpret_cast<const float*>(data), inputs});
    case Format::kBfloat16:
      return body(Bfloat16Reader{reinterpret_cast<const uint16_t*>(data), inputs});
    case Format::kMxfp4:
      return body(Mxfp4Reader{data, weights.scale_bytes() + row * weights.groups, inputs});
    case Format::kMxfp8:
      return body(GroupedReader<Fp8Codes>{&weights, row});
    case Format::kNvfp4:
      return body(GroupedReader<E2m1Codes>{&weights, row});
    case Format::kInt4:
      return body(GroupedReader<Int4Codes>{&weights, row});
    case Format::kInt8:
      return body(GroupedReader<Int8Codes>{&weights, row});
    case Format::kFp8:
      break;
  }
  // A block that covers a whole side may as well be larger.
  const Index rows = weights.block_rows < weights.outputs ? weights.block_rows : Index{1} << 40;
  const Index columns = weights.groups > 1 ? weights.block_columns : Index{1} << 40;
  const Index first_scale = matrix * ceil_div(weights.outputs, rows) * weights.groups;
  const auto* scales = reinterpret_cast<const float*>(weights.scales.address(first_scale));
  const auto is_power_of_two = [](Index side) { return (side & (side - 1)) == 0; };
  if (is_power_of_two(rows) && is_power_of_two(columns) && columns >= kStep)
    return body(Fp8Reader<true>{data, scales, inputs, weights.groups, rows, columns});
  body(Fp8Reader<false>{data, scales, inputs, weights.groups, rows, columns});
}

template <int Count>
HLA_INLINE void add_sums(Vec (&sums)[Count], float* tile) {
  sum_each<Count>(sums);
  HLA_UNROLL
  for (int i = 0; i < Count; i += kLanes) store(tile + i, load(tile + i) + sums[i / kLanes]);
}

template <int Rows, int Columns>
void tile_from_panel(const float* x, const float* panel, Index width, float* tile) {
  Vec sums[Rows * Columns] = {};
  for (Index i = 0; i < width; i += kLanes, x += Rows * kLanes, panel += Columns * kLanes) {
    Vec inputs[Rows];
    HLA_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * kLanes);
    HLA_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Vec weight = load(panel + c * kLanes);
      HLA_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r * Columns + c] = fma(inputs[r], weight, sums[r * Columns + c]);
    }
  }
  add_sums(sums, tile);
}

// Reads Columns rows of weights, `apart` rows apart, and prefetches what follows each.
template <int Rows, int Columns, class Reader>
void tile_from_weights(const float* x, const Reader weights, Index row, Index apart, Index column, Index width,
                       float* tile) {
#if defined(HLA_HAS_FOUR_ROWS)
  if constexpr (Rows == 4 && Columns == 3 && std::is_same_v<Reader, Bfloat16Reader>) {
    if (width % Reader::kValuesPerLine == 0) {
      Vec sums[Rows * Columns];
      const Index bytes_apart = apart * weights.inputs * sizeof(uint16_t);
      sum_four_rows<kLinesAhead * kLineBytes>(x, weights.from(row, column).data, bytes_apart, width, sums);
      return add_sums(sums, tile);
    }
  }
#endif
  Vec sums[Rows * Columns] = {};
  constexpr int kValues = Reader::kSteps * kStep;
  for (Index i = 0; i < width; i += kValues, x += Rows * kValues) {
    HLA_UNROLL
    for (int c = 0; c < Columns; ++c) {
      HLA_UNROLL
      for (int nth = 0; nth < Reader::kSteps; ++nth) {
        const Pair pair = weights.from(row + c * apart, column).step(i, nth);
        HLA_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* even = x + nth * Rows * kStep + r * kLanes;
          Vec& total = sums[r * Columns + c];
          total = fma(load(even + Rows * kLanes), pair.odd, fma(load(even), pair.even, total));
        }
      }
    }
    if (i % Reader::kValuesPerLine) continue;
    HLA_UNROLL
    for (int c = 0; c < Columns; ++c) {
      for (int j = 0; j < kValues; j += Reader::kValuesPerLine)
        weights.from(row + c * apart, column).prefetch(i + j + kLinesAhead * Reader::kValuesPerLine);
    }
  }
  add_sums(sums, tile);
}

// Writes `width` values of a row as steps of an even and an odd vector, `stride` floats apart.
template <class Reader>
HLA_INLINE void arrange(const Reader reader, Index width, float* to, Index stride) {
  Index at = 0;
  const auto write = [&](Pair pair) {
    store(to, pair.even);
    store(to + stride, pair.odd);
    to += 2 * stride;
  };
  for (; width >= kStep; at += Reader::kSteps * kStep, width -= Reader::kSteps * kStep) {
    Pair pairs[Reader::kSteps];  // all before any is stored, or the compiler would decode again
    HLA_UNROLL
    for (int nth = 0; nth < Reader::kSteps; ++nth) pairs[nth] = reader.step(at, nth);
    HLA_UNROLL
    for (const Pair& pair : pairs) write(pair);
  }
  if (width > 0) write(reader.partial(at, width));
}

class FloatProduct {
 public:
  // Computes outputs first..first + columns of the block. The result lives in `memory`.
  FloatProduct(const Block& block, const Weights& weights, Index first, Index columns, Scratch& memory)
      : block_(block),
        inputs_(weights.inputs),
        first_(first),
        columns_(columns),
        slice_(round_up(ceil_div(inputs_, ceil_div(inputs_, kSlice)), kGroup)),
        is_direct_(block.rows <= most_direct_rows(weights) && inputs_ % kStep == 0) {
    with_reader(weights, block.matrix, [&](auto reader) {
      if constexpr (kCanTurn<decltype(reader)>) {
        if (is_direct_ && ceil_div(block.rows, kTileColumns) < ceil_div(block.rows, kTileRows))
          return compute<kTileColumns, kTileRows>(reader, memory);
      }
      compute<kTileRows, kTileColumns>(reader, memory);
    });
  }

  void copy_row(Index row, float* to) const {
    is_turned_ ? copy_row<kTileColumns, kTileRows>(row, to) : copy_row<kTileRows, kTileColumns>(row, to);
  }

 private:
  template <int Rows, int Columns>
  void copy_row(Index row, float* to) const {
    const float* from = tiles_ + row / Rows * kTileFloats + row % Rows * Columns;
    for (Index t = 0; t < direct_tiles_; ++t, from += row_tiles_ * kTileFloats)
      for (int j = 0; j < Columns; ++j) to[t + j * direct_tiles_] = from[j];
    Index c = direct_tiles_ * Columns;
    for (; c + Columns <= columns_; c += Columns, from += row_tiles_ * kTileFloats)
      std::memcpy(to + c, from, Columns * sizeof(float));
    if (c < columns_) std::copy_n(from, columns_ - c, to + c);
  }

  template <int Rows, int Columns, class Reader>
  void compute(const Reader weights, Scratch& result) {
    is_turned_ = Rows != kTileRows, row_tiles_ = ceil_div(block_.rows, Rows);
    direct_tiles_ = is_direct_ ? columns_ / Columns : 0;
    const Index size = row_tiles_ * ceil_div(columns_, Columns) * kTileFloats;
    tiles_ = result.floats(size);
    std::fill_n(tiles_, size, 0.f);

    static thread_local Scratch memory;
    static thread_local std::pair<Index, const char*> arranged;  // the block whose rows `x` has
    float* panel = memory.floats((Columns + kFloatBlockRows) * kSlice);
    float* x = panel + Columns * kSlice;
    // Few rows leave room for several slices, and the weights are then read in longer runs.
    const Index span = kFloatBlockRows * kSlice / (block_.rows * slice_) * slice_;
    const std::pair own(block_.serial, block_.x.address(0));
    const bool is_arranged = std::exchange(arranged, own) == own && span >= inputs_;
    for (Index begin = 0; begin < inputs_; begin += span) {
      const Index end = std::min(inputs_, begin + span);
      for (Index i = begin; i < end && !is_arranged; i += slice_)
        arrange_rows<Rows, typename Reader::Order>(i, x + (i - begin) * block_.rows);
      for (Index c = 0; c < columns_; c += Columns) {
        float* tiles = tiles_ + c / Columns * row_tiles_ * kTileFloats;
        const Index columns = std::min<Index>(Columns, columns_ - c);
        for (Index i = begin; i < end; i += slice_) {
          const float* slice = x + (i - begin) * block_.rows;
          const Index row = first_ + c, width = std::min(slice_, inputs_ - i);
          if (const Index tile = c / Columns; tile < direct_tiles_) {
            for (Index t = 0; t < row_tiles_; ++t) {
              with_constant<Rows>(block_.rows - t * Rows, [&](auto rows) {
                tile_from_weights<rows, Columns>(slice + t * Rows * slice_, weights, first_ + tile, direct_tiles_, i,
                                                 width, tiles + t * kTileFloats);
              });
            }
            continue;
          }
          for (Index j = 0; j < Columns; ++j)
            arrange(weights.from(row + std::min(j, columns - 1), i), width, panel + j * kLanes, Columns * kLanes);
          sweep<Rows, Columns>(slice, panel, round_up(width, kStep), tiles, weights.from(row + Columns, i));
        }
      }
    }
    if (Reader::kFactor != 1) std::for_each(tiles_, tiles_ + size, [](float& sum) { sum *= Reader::kFactor; });
  }

  template <int Rows, class Order>
  void arrange_rows(Index begin, float* to) const {
    const Index width = std::min(slice_, inputs_ - begin);
    for (Index r = 0; r < block_.rows; ++r) {
      const Index first = r - r % Rows, together = std::min<Index>(Rows, block_.rows - first);
      float* place = to + first * slice_ + r % Rows * kLanes;
      arrange(InputReader<Order>{block_.row(r).from(begin)}, width, place, together * kLanes);
    }
  }

  // Multiplies all rows by one panel, and meanwhile prefetches the weights of a later one.
  template <int Rows, int Columns, class Reader>
  void sweep(const float* x, const float* panel, Index width, float* tiles, const Reader later) const {
    const Index share = round_up(ceil_div(width, row_tiles_), Reader::kValuesPerLine);
    for (Index t = 0; t < row_tiles_; ++t) {
      for (Index i = t * share; i < std::min(width, (t + 1) * share); i += Reader::kValuesPerLine)
        for (Index j = 0; j < Columns; ++j) later.prefetch(j * inputs_ + i);
      with_constant<Rows>(block_.rows - t * Rows, [&](auto rows) {
        tile_from_panel<rows, Columns>(x + t * Rows * slice_, panel, width, tiles + t * kTileFloats);
      });
    }
  }

  Block block_;
  Index inputs_, first_, columns_, slice_;
  bool is_direct_, is_turned_;
  // Direct tile t has columns t, t + direct_tiles_ and so on. Memory is then read in a few long
  // streams, which is faster than many short ones.
  Index row_tiles_, direct_tiles_;
  float* tiles_;
};

}  // namespace hla::matmul
