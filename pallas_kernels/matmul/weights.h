// Weights as they are stored, in any format.
#pragma once

#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/dot_products.h"

namespace hla::matmul {

// In the order of `_FORMATS` in native.py.
enum class Format : int64_t { kFloat32, kBfloat16, kMxfp4, kFp8, kMxfp8, kNvfp4, kInt4, kInt8 };

// What Python says of each weight of a call.
struct Description {
  Format format;
  Index block_rows, block_columns;  // of the values that share a scale
  Index rounds_inputs;              // to INT8
  DotKind dot;
};
using Descriptions = ffi::Span<const int64_t>;

// One matrix [outputs, inputs], or a stack of them, whose rows are numbered through. It has three buffers: values,
// scales, and either zero points or NVFP4's row scales. Those that it lacks are empty.
struct Weights : Description {
  const uint8_t* data;
  Reals scales;
  const int8_t* zeros = nullptr;
  const float* row_scales = nullptr;
  Index matrices, outputs, inputs, row_bytes, groups;

  Weights(const ffi::RemainingArgs& buffers, Descriptions all, Index nth)
      : Description(load_as<Description>(all.begin() + nth * sizeof(Description) / sizeof(int64_t))),
        scales(*buffers.get<Any>(3 * nth + 1)) {
    const Any values = *buffers.get<Any>(3 * nth), third = *buffers.get<Any>(3 * nth + 2);
    data = static_cast<const uint8_t*>(values.untyped_data());
    if (format == Format::kNvfp4) {
      row_scales = static_cast<const float*>(third.untyped_data());
    } else if (third.element_count() > 0) {
      zeros = static_cast<const int8_t*>(third.untyped_data());
    }
    outputs = dim(values, -2), inputs = dim(values, -1) * (has_nibbles() ? 2 : 1);
    matrices = values.dimensions().size() > 2 ? dim(values, 0) : 1;
    row_bytes = dim(values, -1) * ffi::ByteWidth(values.element_type());
    groups = ceil_div(inputs, block_columns);
  }

  bool is_dense() const { return format == Format::kFloat32 || format == Format::kBfloat16; }
  bool has_nibbles() const { return format == Format::kMxfp4 || format == Format::kNvfp4 || format == Format::kInt4; }
  Index codes_per_word() const { return has_nibbles() ? 8 : format == Format::kBfloat16 ? 2 : 4; }
  const uint8_t* scale_bytes() const { return reinterpret_cast<const uint8_t*>(scales.address(0)); }
};

constexpr float kE2m1[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

// Decodes the E8M0 byte in each lane. 255 stands for NaN.
HLA_INLINE Vec decode_e8m0(Bits code) { return (Vec)(code << 23 | (Bits)(code == 255)); }

}  // namespace hla::matmul
