// One thread's product of a block of activation rows with a run of weight rows, in float32 arithmetic.
//
// Vectors run along the inputs, so weights are read in their stored order. Every output is summed
// the same way for any number of rows: lane by lane within a slice of the inputs, then across
// lanes, then slice by slice. That is what keeps a token's result independent of its batch.
#pragma once

#include "pallas_kernels/matmul/blocks.h"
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

template <int Rows>
void tile_from_panel(const float* x, const float* panel, Index width, float* tile) {
  Vec sums[Rows * kTileColumns] = {};
  for (Index i = 0; i < width; i += kLanes, x += Rows * kLanes, panel += kTileColumns * kLanes) {
    Vec inputs[Rows];
    HLA_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * kLanes);
    HLA_UNROLL
    for (int c = 0; c < kTileColumns; ++c) {
      const Vec weight = load(panel + c * kLanes);
      HLA_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r * kTileColumns + c] = fma(inputs[r], weight, sums[r * kTileColumns + c]);
    }
  }
  add_sums(sums, tile);
}

// Reads kTileColumns rows of weights, `apart` rows apart, and prefetches what follows each.
template <int Rows, class Reader>
void tile_from_weights(const float* x, const Reader weights, Index row, Index apart, Index column, Index width,
                       float* tile) {
  Vec sums[Rows * kTileColumns] = {};
  constexpr int kValues = Reader::kSteps * kStep;
  for (Index i = 0; i < width; i += kValues, x += Rows * kValues) {
    HLA_UNROLL
    for (int c = 0; c < kTileColumns; ++c) {
      HLA_UNROLL
      for (int nth = 0; nth < Reader::kSteps; ++nth) {
        const Pair pair = weights.from(row + c * apart, column).step(i, nth);
        HLA_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* even = x + nth * Rows * kStep + r * kLanes;
          Vec& total = sums[r * kTileColumns + c];
          total = fma(load(even + Rows * kLanes), pair.odd, fma(load(even), pair.even, total));
        }
      }
    }
    if (i % Reader::kValuesPerLine) continue;
    HLA_UNROLL
    for (int c = 0; c < kTileColumns; ++c) {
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
        row_tiles_(ceil_div(block.rows, kTileRows)),
        direct_tiles_(block.rows <= most_direct_rows(weights) && inputs_ % kStep == 0 ? columns / kTileColumns : 0),
        slice_(round_up(ceil_div(inputs_, ceil_div(inputs_, kSlice)), kGroup)) {
    const Index size = row_tiles_ * ceil_div(columns, kTileColumns) * kTileFloats;
    tiles_ = memory.floats(size);
    std::fill_n(tiles_, size, 0.f);
    with_reader(weights, block.matrix, [&](auto reader) {
      compute(reader);
      if (reader.kFactor != 1) std::for_each(tiles_, tiles_ + size, [&](float& sum) { sum *= reader.kFactor; });
    });
  }

  void copy_row(Index row, float* to) const {
    const float* from = tiles_ + row / kTileRows * kTileFloats + row % kTileRows * kTileColumns;
    for (Index t = 0; t < direct_tiles_; ++t, from += row_tiles_ * kTileFloats)
      for (int j = 0; j < kTileColumns; ++j) to[t + j * direct_tiles_] = from[j];
    Index c = direct_tiles_ * kTileColumns;
    for (; c + kTileColumns <= columns_; c += kTileColumns, from += row_tiles_ * kTileFloats)
      std::memcpy(to + c, from, kTileColumns * sizeof(float));
    if (c < columns_) std::copy_n(from, columns_ - c, to + c);
  }

 private:
  template <class Reader>
  void compute(const Reader weights) {
    static thread_local Scratch memory;
    float* panel = memory.floats((kTileColumns + kFloatBlockRows) * kSlice);
    float* x = panel + kTileColumns * kSlice;
    // Few rows leave room for several slices, and the weights are then read in longer runs.
    const Index span = kFloatBlockRows * kSlice / (block_.rows * slice_) * slice_;
    for (Index begin = 0; begin < inputs_; begin += span) {
      const Index end = std::min(inputs_, begin + span);
      for (Index i = begin; i < end; i += slice_)
        arrange_rows<typename Reader::Order>(i, x + (i - begin) * block_.rows);
      for (Index c = 0; c < columns_; c += kTileColumns) {
        float* tiles = tiles_ + c / kTileColumns * row_tiles_ * kTileFloats;
        const Index columns = std::min<Index>(kTileColumns, columns_ - c);
        for (Index i = begin; i < end; i += slice_) {
          const float* slice = x + (i - begin) * block_.rows;
          const Index row = first_ + c, width = std::min(slice_, inputs_ - i);
          if (const Index tile = c / kTileColumns; tile < direct_tiles_) {
            for (Index t = 0; t < row_tiles_; ++t) {
              with_constant<kTileRows>(tile_rows(t), [&](auto rows) {
                tile_from_weights<rows>(slice + t * kTileRows * slice_, weights, first_ + tile, direct_tiles_, i, width,
                                        tiles + t * kTileFloats);
              });
            }
            continue;
          }
          for (Index j = 0; j < kTileColumns; ++j)
            arrange(weights.from(row + std::min(j, columns - 1), i), width, panel + j * kLanes, kTileColumns * kLanes);
          sweep(slice, panel, round_up(width, kStep), tiles, weights.from(row + kTileColumns, i));
        }
      }
    }
  }

  Index tile_rows(Index tile) const { return std::min<Index>(kTileRows, block_.rows - tile * kTileRows); }

  template <class Order>
  void arrange_rows(Index begin, float* to) const {
    const Index width = std::min(slice_, inputs_ - begin);
    for (Index r = 0; r < block_.rows; ++r) {
      float* place = to + (r - r % kTileRows) * slice_ + r % kTileRows * kLanes;
      arrange(InputReader<Order>{block_.row(r).from(begin)}, width, place, tile_rows(r / kTileRows) * kLanes);
    }
  }

  // Multiplies all rows by one panel, and meanwhile prefetches the weights of a later one.
  template <class Reader>
  void sweep(const float* x, const float* panel, Index width, float* tiles, const Reader later) const {
    const Index share = round_up(ceil_div(width, row_tiles_), Reader::kValuesPerLine);
    for (Index t = 0; t < row_tiles_; ++t) {
      for (Index i = t * share; i < std::min(width, (t + 1) * share); i += Reader::kValuesPerLine)
        for (Index j = 0; j < kTileColumns; ++j) later.prefetch(j * inputs_ + i);
      with_constant<kTileRows>(tile_rows(t), [&](auto rows) {
        tile_from_panel<rows>(x + t * kTileRows * slice_, panel, width, tiles + t * kTileFloats);
      });
    }
  }

  Block block_;
  Index inputs_, first_, columns_, row_tiles_;
  // Direct tile t has columns t, t + direct_tiles_ and so on. Memory is then read in a few long
  // streams, which is faster than many short ones.
  Index direct_tiles_, slice_;
  float* tiles_;
};

}  // namespace hla::matmul
