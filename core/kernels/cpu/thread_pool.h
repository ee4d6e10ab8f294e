#pragma once

#include <cstdint>
#include <memory>

#include "core/base/function_ref.h"

namespace gradshard::detail::cpu {

/// Runs parallel loops on oneTBB's threads. Loops may nest.
class ThreadPool {
 public:
  using RangeBody = FunctionRef<void(std::int64_t begin, std::int64_t end)>;

  /// A `thread_count` of 0 uses every core available to the process.
  explicit ThreadPool(int thread_count);
  ~ThreadPool();

  int get_thread_count() const { return thread_count_; }

  /// Covers [0, size) with calls of `body`. A loop with few `moved_bytes` runs on this thread.
  void for_each_range(std::int64_t size, std::int64_t moved_bytes, RangeBody body) const;

  template <class Body>
  void for_each(std::int64_t size, std::int64_t moved_bytes, const Body& body) const {
    for_each_range(size, moved_bytes, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t index = begin; index < end; ++index) body(index);
    });
  }

 private:
  struct Arena;

  int thread_count_;
  std::unique_ptr<Arena> arena_;  // Null to run in the caller's arena.
};

enum class ScratchPurpose : std::uint8_t { sum, backup, float32_row };

/// A thread-local buffer, valid until the thread's next call with the same `purpose`.
void* get_thread_scratch(ScratchPurpose purpose, std::int64_t bytes);

}  // namespace gradshard::detail::cpu
