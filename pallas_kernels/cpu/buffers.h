// Views of XLA's buffers, and scratch memory. Python checks shapes; the kernels check every value
// that becomes an address.
#pragma once

#include <sys/mman.h>

#include <vector>

#include "pallas_kernels/cpu/simd.h"
#include "xla/ffi/api/ffi.h"

#define HLA_HANDLER(name, function, binding)                                                 \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>() binding)

#define HLA_REQUIRE(condition, message) \
  if (!(condition)) return ffi::Error::InvalidArgument(message)

namespace hla {

namespace ffi = xla::ffi;

using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using AnyOut = ffi::Result<Any>;
using FloatsOut = ffi::ResultBuffer<ffi::F32>;
using IntsOut = ffi::ResultBuffer<ffi::S32>;

// The size of an axis; a negative one counts from the end.
template <class Buffer>
Index dim(const Buffer& buffer, int axis) {
  const auto sizes = buffer.dimensions();
  return sizes[axis < 0 ? sizes.size() + axis : axis];
}

// Values stored as float32, BF16 or FP8, read as float32.
class Reals {
 public:
  explicit Reals(const Any& buffer) : data_(buffer.untyped_data()), size_(ffi::ByteWidth(buffer.element_type())) {}
  explicit Reals(const float* data) : data_(data), size_(4) {}
  explicit Reals(const uint16_t* bfloat16) : data_(bfloat16), size_(2) {}

  Index value_bytes() const { return size_; }
  const char* address(Index at) const { return static_cast<const char*>(data_) + at * size_; }

  // The same values, numbered from `at`.
  Reals from(Index at) const { return from_byte(at * size_); }

  Reals from_byte(Index byte) const {
    Reals moved = *this;
    moved.data_ = address(0) + byte;
    return moved;
  }

  HLA_INLINE void prefetch(Index at, Index count) const {
    for (Index byte = 0; byte < count * size_; byte += kLineBytes) __builtin_prefetch(address(at) + byte);
  }

  HLA_INLINE Vec load(Index at, Index count) const {
    if (size_ == 4) return hla::load(static_cast<const float*>(data_) + at, count);
    if (size_ == 2) return hla::load(static_cast<const uint16_t*>(data_) + at, count);
    return load_fp8(static_cast<const uint8_t*>(data_) + at, count);
  }

  // Returns `count` floats from `at`: in place if they are float32, or else converted into `spare`.
  const float* floats(Index at, Index count, float* spare) const {
    return size_ == 4 ? static_cast<const float*>(data_) + at : copy(at, count, spare);
  }

  const float* copy(Index at, Index count, float* to) const {
    for (Index i = 0; i < count; i += kLanes) store(to + i, load(at + i, count - i), count - i);
    return to;
  }

 private:
  const void* data_;
  Index size_;
};

// Aligned working memory, meant to be thread_local so that it stays mapped between calls.
class Scratch {
 public:
  template <class Value>
  Value* room_for(Index count) {
    const size_t lines = ceil_div(count * sizeof(Value), kLineBytes);
    if (memory_.size() < lines) memory_.resize(lines);
    return reinterpret_cast<Value*>(memory_.data());
  }

  float* floats(Index count) { return room_for<float>(count); }

 private:
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };
  std::vector<Line> memory_;
};

// Asks for huge pages, since XLA maps large buffers anew each step and 4 KiB faults are slow. Also zeroes the padding
// of a result of `rows` rows, from row `used` on.
template <class Buffer>
void prepare_result(ffi::Result<Buffer>& result, Index used, Index rows) {
  char* data = static_cast<char*>(result->untyped_data());
  const Index size = result->size_bytes();
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage), last = (start + size) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  if (used < rows) std::fill(data + size / rows * used, data + size, 0);
}

inline float* writable(FloatsOut& result, Index used = 0, Index rows = 0) {
  prepare_result(result, used, rows);
  return result->typed_data();
}

// A result of float32, BF16 or FP8, written as float32.
class RealsOut {
 public:
  explicit RealsOut(float* data) : data_(data), size_(4) {}
  explicit RealsOut(const Any& buffer) : data_(buffer.untyped_data()), size_(ffi::ByteWidth(buffer.element_type())) {}

  // Rows of the first axis from `used` on are padding, and become zero.
  RealsOut(AnyOut& result, Index used) : RealsOut(*result) { prepare_result(result, used, dim(*result, 0)); }

  HLA_INLINE void store(Index at, Vec v, Index count) const {
    if (size_ == 4) return hla::store(static_cast<float*>(data_) + at, v, count);
    if (size_ == 2) return hla::store(static_cast<uint16_t*>(data_) + at, v, count);
    store_as(static_cast<uint8_t*>(data_) + at, encode_fp8(v), count);
  }

  void copy(Index at, Index count, const Reals from) const {
    const RealsOut own = *this;  // so that stores cannot seem to change it
    for (Index i = 0; i < count; i += kLanes) own.store(at + i, from.load(i, count - i), count - i);
  }

 private:
  void* data_;
  Index size_;
};

}  // namespace hla
