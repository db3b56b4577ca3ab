// Stored weights, and the choice of their reader.
#pragma once

#include "pallas_kernels/matmul/fp8.h"
#include "pallas_kernels/matmul/mxfp4.h"

namespace hla::matmul {

enum class Format : int64_t { kFloat32, kBfloat16, kMxfp4, kFp8 };

// Three numbers for each weight of a call: its Format, and the rows and columns that share a scale.
using Formats = ffi::Span<const int64_t>;

// One matrix [outputs, inputs], or a stack of them. Only packed formats have scales.
struct Weights {
  Format format;
  const void *data, *scales;
  Index block_rows, block_columns, outputs, inputs;

  Weights(const Any& values, const Any& scale_buffer, Formats formats, int nth)
      : format(static_cast<Format>(formats[3 * nth])),
        data(values.untyped_data()),
        scales(scale_buffer.untyped_data()),
        block_rows(formats[3 * nth + 1]),
        block_columns(formats[3 * nth + 2]),
        outputs(dim(values, -2)),
        inputs(dim(values, -1) * (format == Format::kMxfp4 ? 2 : 1)) {}

  template <class Body>
  void read(Index matrix, Body&& body) const {
    const Index row = matrix * outputs;
    const auto* bytes = static_cast<const uint8_t*>(data);
    switch (format) {
      case Format::kFloat32: return body(Float32Reader<>{static_cast<const float*>(data), inputs}.from(row, 0));
      case Format::kBfloat16: return body(Bfloat16Reader{static_cast<const uint16_t*>(data), inputs}.from(row, 0));
      case Format::kMxfp4: return body(Mxfp4Reader{bytes, static_cast<const uint8_t*>(scales), inputs}.from(row, 0));
      case Format::kFp8: break;
    }
    const Index across = ceil_div(inputs, block_columns);
    const float* own = static_cast<const float*>(scales) + matrix * ceil_div(outputs, block_rows) * across;
    const auto is_power_of_two = [](Index side) { return (side & (side - 1)) == 0; };
    if (is_power_of_two(block_rows) && is_power_of_two(block_columns) && block_columns >= kStep)
      return body(Fp8Reader<true>{bytes + row * inputs, own, inputs, across, block_rows, block_columns});
    body(Fp8Reader<false>{bytes + row * inputs, own, inputs, across, block_rows, block_columns});
  }
};

}  // namespace hla::matmul
