// Instruction set detection, uninitialised allocation, and probes of memory bandwidth and peak FLOP/s.
#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/parallel.h"

// 0: portable, 1: AVX2, 2: AVX-512. Python asks the portable library before it opens another.
extern "C" __attribute__((visibility("default"))) int hla_vector_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

namespace hla::machine {

// A result that nothing writes takes no resident memory.
ffi::Error reserve(ffi::ThreadPool, ffi::Result<Any>) { return ffi::Error::Success(); }

// Sums `data`, each thread reading `streams` places at once, to time the memory system.
ffi::Error read_memory(ffi::ThreadPool pool, Floats data, int64_t streams, FloatsOut totals) {
  const Index items = totals->element_count(), span = data.element_count() / items / streams;
  parallel_for(pool, pool.num_threads(), items, [&](Index item) {
    const float* from = data.typed_data() + item * streams * span;
    Vec sums[16 / kLanes] = {};
    for (Index i = 0; i + 16 <= span; i += 16) {
      for (Index stream = 0; stream < streams; ++stream) {
        __builtin_prefetch(from + stream * span + i + 512);
        HLA_UNROLL
        for (int v = 0; v < 16 / kLanes; ++v) sums[v] += load(from + stream * span + i + v * kLanes);
      }
    }
    totals->typed_data()[item] = 0;
    for (Vec part : sums) totals->typed_data()[item] += sum(part);
  });
  return ffi::Error::Success();
}

// Does `count` float32 multiply-adds in registers for each result, to time the arithmetic units.
ffi::Error multiply_add(ffi::ThreadPool pool, Floats factor, int64_t count, FloatsOut totals) {
  constexpr int kChains = 12;
  parallel_for(pool, pool.num_threads(), totals->element_count(), [&](Index item) {
    const Vec scale = splat(*factor.typed_data());
    Vec chains[kChains];
    HLA_UNROLL
    for (int c = 0; c < kChains; ++c) chains[c] = splat(c);
    for (Index i = 0; i < count / (kChains * kLanes); ++i) {
      HLA_UNROLL
      for (int c = 0; c < kChains; ++c) chains[c] = fma(chains[c], scale, scale);
    }
    Vec total{};
    HLA_UNROLL
    for (int c = 0; c < kChains; ++c) total += chains[c];
    totals->typed_data()[item] = sum(total);
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_reserve, reserve, .Ret<Any>());
HLA_HANDLER(hla_read_memory, read_memory, .Arg<Floats>().Attr<int64_t>("streams").Ret<Floats>());
HLA_HANDLER(hla_multiply_add, multiply_add, .Arg<Floats>().Attr<int64_t>("count").Ret<Floats>());

}  // namespace hla::machine
