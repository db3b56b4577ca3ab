// Rows of the KV cache in 8 bits, each with two scales; see pallas_kernels/scaled_rows.py.
#pragma once

#include <optional>

#include "pallas_kernels/cpu/buffers.h"

namespace hla {

// A kernel's last argument, which it has only if its pool is scaled: the rows' width and their split.
using ScaledArgument = std::optional<Ints>;

constexpr char kBadScaledRows[] = "scaled rows must be bytes, with room for their codes and scales";

class ScaledRows {
 public:
  ScaledRows(const Any& pool, const ScaledArgument& given)
      : is_used_(given.has_value()),
        is_int8_(pool.element_type() == ffi::S8),
        has_bytes_(ffi::ByteWidth(pool.element_type()) == 1),
        row_bytes_(dim(pool, -1)) {
    if (given && given->element_count() == 2) width_ = given->typed_data()[0], split_ = given->typed_data()[1];
  }

  explicit operator bool() const { return is_used_; }
  Index width() const { return width_; }
  Index row_bytes() const { return row_bytes_; }

  // Whether the pool is unscaled, or has rows of at least `channels`.
  bool fit(Index channels) const {
    const bool is_inside = 0 <= split_ && split_ <= width_ && width_ + kScaleBytes <= row_bytes_;
    return !is_used_ || (has_bytes_ && is_inside && channels <= width_);
  }

  bool fit_exactly(Index channels) const { return !is_used_ || (fit(channels) && channels == width_); }

  // Writes a row's values as float32, or as BF16, which is exact only for FP8.
  template <class Value>
  HLA_INLINE const Value* decode(const char* row, Value* to) const {
    const auto* codes = reinterpret_cast<const uint8_t*>(row);
    const Index edges[] = {0, split_, width_};
    for (int part = 0; part < 2; ++part) {
      const Vec scale = (Vec)(Bits{} + (uint32_t{load_as<uint16_t>(codes + width_ + 2 * part)} << 16));
      for (Index i = edges[part], end = edges[part + 1]; i < end; i += kLanes) {
        const Bits code = widen(load_as<QuarterBits>(codes + i, end - i));
        store(to + i, (is_int8_ ? to_floats((SignedBits)(code << 24) >> 24) : decode_fp8(code)) * scale, end - i);
      }
    }
    return to;
  }

  void encode(const Reals values, char* row) const {
    const Index edges[] = {0, split_, width_};
    for (int part = 0; part < 2; ++part) {
      const Index start = edges[part], count = edges[part + 1] - start;
      const int32_t bits = scale_bits(largest_bits(values.from(start), count));
      const float inverse = 1 / load_as<float>(&bits);
      for (Index i = 0; i < count; i += kLanes) {
        Vec scaled = values.load(start + i, count - i) * inverse;
        scaled = scaled == scaled ? scaled : Vec{};
        // The sum's last place is 1, so its low byte is the nearest integer.
        store_as(row + start + i, is_int8_ ? low_bytes((Bits)(scaled + 0x1.8p23f)) : encode_fp8(scaled), count - i);
      }
      const uint16_t scale = bits >> 16;
      std::memcpy(row + width_ + 2 * part, &scale, sizeof scale);
    }
    std::fill(row + width_ + kScaleBytes, row + row_bytes_, 0);
  }

 private:
  static constexpr Index kScaleBytes = 4;
  static constexpr int32_t kSmallest = 1 << 23, kInfinity = 255 << 23, kNan = 0x7fc00000;

  // As integers, a NaN is the largest magnitude.
  static int32_t largest_bits(const Reals values, Index count) {
    SignedBits most{};
    for (Index i = 0; i < count; i += kLanes) {
      const SignedBits size = (SignedBits)values.load(i, count - i) & 0x7fffffff;
      most = size > most ? size : most;
    }
    int32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max<int32_t>(largest, most[lane]);
    return largest;
  }

  int32_t scale_bits(int32_t largest) const {
    if (largest >= kInfinity) return kNan;
    if (!is_int8_) return std::max(1, ((largest + 0x1fffff) >> 23) - 8) << 23;
    const float exact = load_as<float>(&largest) * (1.f / 127);
    return std::max(kSmallest, (load_as<int32_t>(&exact) + 0xffff) & -0x10000);
  }

  bool is_used_, is_int8_, has_bytes_;
  Index row_bytes_, width_ = -1, split_ = 0;
};

}  // namespace hla
