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

  HLA_INLINE void prefetch(Index at, Index count) const {
    for (Index byte = 0; byte < count * size_; byte += 64)
      __builtin_prefetch(static_cast<const char*>(data_) + at * size_ + byte);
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
  float* floats(Index count) {
    const size_t vectors = ceil_div(count, kLanes);
    if (memory_.size() < vectors) memory_.resize(vectors);
    return reinterpret_cast<float*>(memory_.data());
  }

 private:
  struct Block {
    Vec values;
  };
  std::vector<Block> memory_;
};

// Returns a result's data, and asks for huge pages: XLA maps large buffers anew each step, and 4 KiB faults are slow.
inline float* writable(FloatsOut& result) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result->typed_data());
  const uintptr_t first = round_up(start, kHugePage), last = (start + result->size_bytes()) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return result->typed_data();
}

// Also zeroes the padding of a result of `rows` rows, from row `used` on.
inline float* writable(FloatsOut& result, Index used, Index rows) {
  float* data = writable(result);
  const Index size = result->element_count();
  if (used < rows) std::fill(data + size / rows * used, data + size, 0.f);
  return data;
}

}  // namespace hla
