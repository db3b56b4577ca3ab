// Shares a kernel's work items among the threads of XLA's pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "pallas_kernels/cpu/simd.h"
#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace hla {

namespace ffi = xla::ffi;

// Decayed states reach the subnormal range, which is slow, and every thread must round alike.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
  FlushSubnormals() {}
#endif

 private:
  uint64_t saved_ = 0;
};

// The threads worth using for about `operations` multiply-adds: waking one takes microseconds.
inline Index threads_for(const ffi::ThreadPool& pool, Index operations) {
  constexpr Index kOperationsPerThread = 1 << 16;
  return std::max<Index>(1, std::min<Index>(pool.num_threads(), operations / kOperationsPerThread));
}

// Runs body(item) for each item. The caller takes items too, and waits for items to finish, never
// for helpers to start: every thread of the pool may be inside such a call.
template <class Body>
void parallel_for(ffi::ThreadPool& pool, Index threads, Index items, const Body& body) {
  struct Progress {
    alignas(64) std::atomic<Index> taken{0};
    alignas(64) std::atomic<Index> finished{0};
  };
  auto progress = std::make_shared<Progress>();
  // A helper that starts late finds no item, so it never touches `body` after we return.
  const auto work = [progress, items, &body] {
    const FlushSubnormals flush;
    for (Index item; (item = progress->taken.fetch_add(1, std::memory_order_relaxed)) < items;) {
      body(item);
      progress->finished.fetch_add(1, std::memory_order_release);
    }
  };
  for (Index i = 1; i < std::min(threads, items); ++i) pool.Schedule([work] { work(); });
  work();
  while (progress->finished.load(std::memory_order_acquire) < items) std::this_thread::yield();
}

}  // namespace hla
