#include "core/kernels/cpu/thread_pool.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/base/throw_error.h"

namespace gradshard::detail::cpu {

struct ThreadPool::Arena : tbb::task_arena {
  using task_arena::task_arena;
};

ThreadPool::ThreadPool(int thread_count)
    : thread_count_(thread_count == 0 ? tbb::this_task_arena::max_concurrency() : thread_count) {
  constexpr int kMaxThreadCount = 1024;
  if (thread_count < 0 || thread_count > kMaxThreadCount) {
    throw_error("threads must be between 0 and {}, not {}", kMaxThreadCount, thread_count);
  }
  if (thread_count > 1)
    arena_ = std::make_unique<Arena>(std::min(thread_count, tbb::info::default_concurrency()));
}

ThreadPool::~ThreadPool() = default;

void ThreadPool::for_each_range(std::int64_t size, std::int64_t moved_bytes, RangeBody body) const {
  // A smaller task finishes before even a spinning thread can join.
  constexpr std::int64_t kBytesPerTask = 128 << 10;
  const std::int64_t task_count = std::min(size, moved_bytes / kBytesPerTask);
  if (thread_count_ == 1 || task_count < 2) {
    if (size > 0) body(0, size);
    return;
  }
  const auto run_loop = [&] {
    const tbb::blocked_range<std::int64_t> full_range(0, size, size / task_count);
    tbb::parallel_for(full_range, [&](const auto& range) { body(range.begin(), range.end()); });
  };
  if (arena_) {
    arena_->execute(run_loop);
  } else {
    run_loop();
  }
}

void* get_thread_scratch(ScratchPurpose purpose, std::int64_t bytes) {
  struct alignas(64) CacheLine {};
  thread_local std::array<std::vector<CacheLine>, 3> scratch;
  std::vector<CacheLine>& lines = scratch[std::to_underlying(purpose)];
  lines.resize(std::max<std::size_t>(lines.size(), bytes / sizeof(CacheLine) + 1));
  return lines.data();
}

}  // namespace gradshard::detail::cpu
