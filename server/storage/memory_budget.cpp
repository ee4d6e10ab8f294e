#include "server/storage/memory_budget.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

namespace gradshard::detail {
namespace {

constexpr const char* kBudgetVariable = "GRADSHARD_MEMORY_BUDGET";

/// A cgroup that has no limit has no such file, or "max" in it.
std::int64_t read_smallest_limit(const Path& mount, Path cgroup, const char* file_name) {
  std::int64_t smallest = INT64_MAX;
  for (;; cgroup = cgroup.parent_path()) {
    if (std::int64_t limit = 0; std::ifstream(mount / cgroup / file_name) >> limit)
      smallest = std::min(smallest, limit);
    if (cgroup.empty()) return smallest;
  }
}

}  // namespace

std::string MemoryBudget::describe_available_bytes() const {
  return fmt::format("{} of {}={} are available", get_available_bytes(), setting_,
                     limit_bytes_.load());
}

void MemoryReservation::add_bytes(std::int64_t bytes) {
  budget_->reserved_bytes_ += bytes;
  bytes_ += bytes;
}

bool MemoryReservation::try_add_bytes(std::int64_t bytes) {
  std::int64_t reserved = budget_->reserved_bytes_;
  do {
    if (bytes > 0 && bytes > budget_->limit_bytes_ - reserved) return false;
  } while (!budget_->reserved_bytes_.compare_exchange_weak(reserved, reserved + bytes));
  bytes_ += bytes;
  return true;
}

// Each line is "id:controllers:path". Version 2 names no controllers.
std::int64_t read_cgroup_memory_limit(const Path& root) {
  std::int64_t limit = INT64_MAX;
  std::ifstream lines(root / "proc/self/cgroup");
  const Path mount = root / "sys/fs/cgroup";
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    const Path cgroup = Path(path).relative_path();
    if (controllers.empty()) {
      limit = std::min(limit, read_smallest_limit(mount, cgroup, "memory.max"));
    } else if (controllers.contains("memory")) {
      limit = std::min(limit,
                       read_smallest_limit(mount / controllers, cgroup, "memory.limit_in_bytes"));
    }
  }
  return limit;
}

std::int64_t get_default_budget_bytes(int process_count) {
  if (const char* value = std::getenv(kBudgetVariable); value != nullptr && *value != '\0') {
    const std::string_view text(value);
    std::int64_t bytes = 0;
    if (std::from_chars(text.begin(), text.end(), bytes).ptr != text.end() || bytes <= 0)
      throw_error("{} must be a positive number of bytes, got {:?}", kBudgetVariable, text);
    return bytes;
  }
  const std::int64_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::int64_t shared_bytes = std::min(host_bytes, read_cgroup_memory_limit());
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  return std::min<rlim_t>(shared_bytes / process_count, address_space.rlim_cur) / 10 * 9;
}

const std::shared_ptr<MemoryBudget>& get_process_budget() {
  static const auto budget =
      std::make_shared<MemoryBudget>(get_default_budget_bytes(), kBudgetVariable);
  return budget;
}

}  // namespace gradshard::detail
