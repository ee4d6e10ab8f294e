#pragma once

#include <gradshard/error.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "core/io/file.h"

namespace gradshard::detail {

/// A table has reached its own limit, or that of the memory budget.
class TableCapacityError : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

/// Counts host memory against a limit. It allocates nothing. Any thread may use it.
class MemoryBudget {
 public:
  /// `setting` names what sets the limit, for error messages.
  MemoryBudget(std::int64_t limit_bytes, std::string setting)
      : limit_bytes_(limit_bytes), setting_(std::move(setting)) {}

  void set_limit_bytes(std::int64_t bytes) { limit_bytes_ = bytes; }
  std::int64_t get_available_bytes() const { return std::max(limit_bytes_ - reserved_bytes_, 0L); }
  /// Such as "300 of --table-memory=1000 are available".
  std::string describe_available_bytes() const;

 private:
  friend class MemoryReservation;

  std::atomic<std::int64_t> limit_bytes_;
  std::atomic<std::int64_t> reserved_bytes_ = 0;
  std::string setting_;
};

/// A part of a budget, which it returns when it is destroyed.
class MemoryReservation {
 public:
  explicit MemoryReservation(std::shared_ptr<MemoryBudget> budget) : budget_(std::move(budget)) {}
  MemoryReservation(const MemoryReservation&) = delete;
  MemoryReservation& operator=(const MemoryReservation&) = delete;
  ~MemoryReservation() { add_bytes(-bytes_); }

  const MemoryBudget& get_budget() const { return *budget_; }
  std::shared_ptr<MemoryBudget> share_budget() const { return budget_; }
  /// Adds `bytes`, which may be negative, even beyond the limit.
  void add_bytes(std::int64_t bytes);
  /// Returns false, and changes nothing, if `bytes` is more than is available.
  [[nodiscard]] bool try_add_bytes(std::int64_t bytes);

 private:
  std::shared_ptr<MemoryBudget> budget_;
  std::int64_t bytes_ = 0;
};

/// The smallest memory limit of this process's cgroup and of its ancestors, in version 1 or 2, or
/// INT64_MAX. `root` is the root of the file system.
std::int64_t read_cgroup_memory_limit(const Path& root = "/");

/// GRADSHARD_MEMORY_BUDGET if it is set. Otherwise 90% of what this process may use, if the host's
/// memory and its cgroup's are divided among `process_count` processes.
std::int64_t get_default_budget_bytes(int process_count = 1);

/// The budget that all clusters of this process share.
const std::shared_ptr<MemoryBudget>& get_process_budget();

}  // namespace gradshard::detail
