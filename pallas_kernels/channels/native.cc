// Splits and joins arrays of any type along their last axis.
#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/parallel.h"

namespace hla::channels {

// Calls copy(a piece of `whole`, the same piece in one of the two parts, its bytes) for each row and part.
template <class Copy>
ffi::Error for_each_piece(ffi::ThreadPool& pool, const Any& whole, const Any& first, const Any& second, Copy copy) {
  const Index width = dim(whole, -1), size = ffi::ByteWidth(whole.element_type());
  const auto row_of = [&](const Any& x, Index row) {
    return static_cast<char*>(x.untyped_data()) + row * dim(x, -1) * size;
  };
  parallel_rows(pool, whole.element_count() / width, width, [&](Index row) {
    copy(row_of(whole, row), row_of(first, row), dim(first, -1) * size);
    copy(row_of(whole, row) + dim(first, -1) * size, row_of(second, row), dim(second, -1) * size);
  });
  return ffi::Error::Success();
}

ffi::Error split(ffi::ThreadPool pool, Any x, AnyOut first, AnyOut second) {
  prepare_result(first, 0, 0), prepare_result(second, 0, 0);
  return for_each_piece(pool, x, *first, *second,
                        [](char* whole, char* part, Index n) { std::copy_n(whole, n, part); });
}

ffi::Error join(ffi::ThreadPool pool, Any first, Any second, AnyOut x) {
  prepare_result(x, 0, 0);
  return for_each_piece(pool, *x, first, second, [](char* whole, char* part, Index n) { std::copy_n(part, n, whole); });
}

HLA_HANDLER(hla_split_channels, split, .Arg<Any>().Ret<Any>().Ret<Any>());
HLA_HANDLER(hla_join_channels, join, .Arg<Any>().Arg<Any>().Ret<Any>());

}  // namespace hla::channels
