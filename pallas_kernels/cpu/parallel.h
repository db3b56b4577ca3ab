// Shares a kernel's work items among the threads of XLA's pool.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "pallas_kernels/cpu/simd.h"
#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace hla {

namespace ffi = xla::ffi;

// Flushes subnormals to zero. Decayed states reach that range, which is slow, and every thread must round alike.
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

// The work items of one parallel_for. A helper thread that starts late finds none, so it never touches
// the body after that call has returned.
class Items {
 public:
  Items(Index count, std::function<void(Index)> body) : count_(count), body_(std::move(body)) {}

  bool run_one() {
    const Index item = taken_.fetch_add(1, std::memory_order_relaxed);
    if (item >= count_) return false;
    body_(item);
    finished_.fetch_add(1, std::memory_order_release);
    return true;
  }

  Index untaken() const { return count_ - taken_.load(std::memory_order_relaxed); }
  bool finished() const { return finished_.load(std::memory_order_acquire) == count_; }

 private:
  const Index count_;
  const std::function<void(Index)> body_;
  alignas(64) std::atomic<Index> taken_{0};
  alignas(64) std::atomic<Index> finished_{0};
};

// The worker pool. XLA runs independent kernels concurrently, so helper threads serve all of them,
// and leave when callers need their cores. A step has dozens of short kernels, and waking an idle
// core can take longer than one, so helpers spin briefly for the next.
class WorkerPool {
 public:
  static WorkerPool& get() {
    static WorkerPool* pool = new WorkerPool;  // never destroyed: a helper may outlive main()
    return *pool;
  }

  // The caller takes items too, and waits for items to finish, never for helpers to start: every
  // thread of the pool may be inside such a call.
  void run(ffi::ThreadPool& pool, Index threads, const std::shared_ptr<Items>& items) {
    const Index cores = pool.num_threads();
    ++callers_;
    edit([&] { open_.push_back(items); });
    do {
      while (callers_ + helpers_ < std::min(threads, items->untaken())) {
        ++helpers_;
        pool.Schedule([this, cores] { help(cores); });
      }
    } while (items->run_one());
    edit([&] { open_.erase(std::find(open_.begin(), open_.end(), items)); });
    while (!items->finished()) std::this_thread::yield();
    --callers_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kPatience{1000};

  template <class Change>
  void edit(Change change) {
    const std::lock_guard<std::mutex> lock(mutex_);
    change();
    ++edits_;
  }

  std::shared_ptr<Items> unfinished() {
    // Spins, since a thread that blocks here would go to sleep.
    while (!mutex_.try_lock()) std::this_thread::yield();
    const std::lock_guard<std::mutex> lock(mutex_, std::adopt_lock);
    for (const auto& items : open_)
      if (items->untaken() > 0) return items;
    return nullptr;
  }

  void help(Index cores) {
    const FlushSubnormals flush;
    const auto has_core = [&] { return std::max<Index>(1, callers_) + helpers_ <= cores; };
    for (auto deadline = Clock::now() + kPatience; has_core();) {
      const Index seen = edits_;
      if (const auto items = unfinished()) {
        while (has_core() && items->run_one()) continue;
        deadline = Clock::now() + kPatience;
        continue;
      }
      while (edits_ == seen && Clock::now() < deadline) std::this_thread::yield();
      if (edits_ == seen) break;
    }
    --helpers_;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Items>> open_;
  std::atomic<Index> edits_{0}, callers_{0}, helpers_{0};
};

// Runs body(item) for each item, on up to `threads` threads.
template <class Body>
void parallel_for(ffi::ThreadPool& pool, Index threads, Index items, const Body& body) {
  const FlushSubnormals flush;
  if (std::min(threads, items) > 1)
    return WorkerPool::get().run(pool, threads, std::make_shared<Items>(items, std::cref(body)));
  for (Index item = 0; item < items; ++item) body(item);
}

}  // namespace hla
