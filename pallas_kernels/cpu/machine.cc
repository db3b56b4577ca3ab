// Instruction set detection, uninitialised allocation, and probes of memory bandwidth and peak FLOP/s.
#include <string_view>

#include "pallas_kernels/cpu/buffers.h"
#include "pallas_kernels/cpu/dot_products.h"
#include "pallas_kernels/cpu/parallel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Says whether this CPU has an instruction set that library.py names. Python asks the portable library.
extern "C" __attribute__((visibility("default"))) bool hla_cpu_has(const char* instruction_set) {
  const std::string_view name = instruction_set;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned first[4] = {}, second[4] = {};  // older compilers have no names for these features
  __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
  if (first[0] >= 1) __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
  const bool avx_vnni = second[0] >> 4 & 1, avx512_vnni = first[2] >> 11 & 1, avx512_bf16 = second[0] >> 5 & 1;
  if (name == "avx2") return avx2;
  if (name == "avx2-vnni") return avx2 && avx_vnni;
  if (name == "avx512") return avx512;
  if (name == "avx512-vnni") return avx512 && avx512_vnni;
  if (name == "avx512-bf16") return avx512 && avx512_vnni && avx512_bf16;
#elif defined(__ARM_FEATURE_DOTPROD)
  if (name == "dotprod") return true;
#elif defined(__aarch64__) && defined(__linux__)
  if (name == "dotprod") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return name == "scalar" || name == "portable";
}

namespace hla::machine {

// A result that nothing writes takes no resident memory. Its huge pages spare attention the misses of the TLB.
ffi::Error reserve(ffi::ThreadPool, AnyOut result) {
  prepare_result(result, 0, 0);
  return ffi::Error::Success();
}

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

template <class Dot>
float multiply_add_in_registers(Bits w, Index count) {
  constexpr int kChains = kRegisters * 3 / 4;
  typename Dot::Sum chains[kChains] = {}, total{};
  for (Index i = 0; i < count; i += kChains * kLanes * Dot::kValuesPerWord) {
    HLA_UNROLL
    for (auto& chain : chains) {
      Bits x = w;
#if defined(__x86_64__)
      asm volatile("" : "+v"(x), "+v"(chain));  // or the compiler would merge the chains, and multiply once
#elif defined(__aarch64__)
      asm volatile("" : "+w"(x), "+w"(chain));
#else
      x += (Bits)chain & 1;
#endif
      chain = Dot::add(chain, w, x);
    }
  }
  HLA_UNROLL
  for (const auto& chain : chains) total += chain;
  return total[0];
}

// Does `count` multiply-adds in registers for each result, to time the arithmetic units.
ffi::Error multiply_add(ffi::ThreadPool pool, Floats factor, int64_t count, int64_t dot, FloatsOut totals) {
  parallel_for(pool, pool.num_threads(), totals->element_count(), [&](Index item) {
    const auto run = [&](auto kind) {
      totals->typed_data()[item] = multiply_add_in_registers<decltype(kind)>((Bits)splat(*factor.typed_data()), count);
    };
    if (DotKind(dot) == DotKind::kFloat32) return run(Float32Dot{});
    is_bfloat16(DotKind(dot)) ? with_bfloat16_dot(run) : with_int8_dot<true>(DotKind(dot), run);
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_reserve, reserve, .Ret<Any>());
HLA_HANDLER(hla_read_memory, read_memory, .Arg<Floats>().Attr<int64_t>("streams").Ret<Floats>());
HLA_HANDLER(hla_multiply_add, multiply_add,
            .Arg<Floats>().Attr<int64_t>("count").Attr<int64_t>("dot").Ret<Floats>());

}  // namespace hla::machine
