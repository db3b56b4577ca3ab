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

// The work items of one parallel_for, in a share for each thread. A thread that takes consecutive items finds its data
// prefetched, so it turns to other shares only when its own is done. A helper thread that starts late finds no items,
// so it never touches the body after that call has returned.
class Items {
 public:
  Items(Index count, Index threads, std::function<void(Index)> body)
      : count_(count), body_(std::move(body)), shares_(threads) {
    for (Index i = 0; i < threads; ++i)
      shares_[i].next = count * i / threads, shares_[i].end = count * (i + 1) / threads;
  }

  // Returns the share with which a helper starts. The caller starts with the first.
  Index join() { return ++joined_ % shares_.size(); }

  // Runs an item of this share, or else moves on to a share that has one.
  bool run_one(Index& share) {
    for (size_t tried = 0; tried < shares_.size(); ++tried, share = (share + 1) % shares_.size()) {
      Share& own = shares_[share];
      if (own.untaken() == 0) continue;
      if (const Index item = own.next.fetch_add(1, std::memory_order_relaxed); item < own.end) {
        body_(item);
        finished_.fetch_add(1, std::memory_order_release);
        return true;
      }
    }
    return false;
  }

  Index untaken() const {
    Index total = 0;
    for (const Share& share : shares_) total += share.untaken();
    return total;
  }

  bool finished() const { return finished_.load(std::memory_order_acquire) == count_; }

 private:
  struct alignas(kLineBytes) Share {
    std::atomic<Index> next;
    Index end;

    Index untaken() const { return std::max<Index>(0, end - next.load(std::memory_order_relaxed)); }
  };

  const Index count_;
  const std::function<void(Index)> body_;
  std::vector<Share> shares_;
  std::atomic<Index> joined_{0};
  alignas(kLineBytes) std::atomic<Index> finished_{0};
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
    Index share = 0;
    do {
      while (callers_ + helpers_ < threads && callers_ + helpers_ < items->untaken()) {
        ++helpers_;
        pool.Schedule([this, cores] { help(cores); });
      }
    } while (items->run_one(share));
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
        for (Index share = items->join(); has_core() && items->run_one(share);) continue;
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
  if ((threads = std::min(threads, items)) > 1)
    return WorkerPool::get().run(pool, threads, std::make_shared<Items>(items, threads, std::cref(body)));
  for (Index item = 0; item < items; ++item) body(item);
}

// Runs body(row) for each of `rows` rows, each of which costs about `operations`.
template <class Body>
void parallel_rows(ffi::ThreadPool& pool, Index rows, Index operations, const Body& body) {
  constexpr Index kRowsPerItem = 8;
  parallel_for(pool, threads_for(pool, rows * operations), ceil_div(rows, kRowsPerItem), [&](Index item) {
    for (Index row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row) body(row);
  });
}

}  // namespace hla
