#include "server/storage/memory_budget.h"

#include <filesystem>

#include "tests/support/device_fixture.h"
#include "tests/support/programs.h"

namespace gradshard::detail {
namespace {

class CgroupMemoryLimit : public testing::Test {
 protected:
  void write_system_file(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(Path(root / name).parent_path());
    write_file(root / name, text);
  }
  std::int64_t read_limit() const { return read_cgroup_memory_limit(root / ""); }

  TemporaryDirectory root;
};

TEST_F(CgroupMemoryLimit, IsUnlimitedWithoutCgroups) { EXPECT_EQ(read_limit(), INT64_MAX); }

TEST_F(CgroupMemoryLimit, IsTheSmallestOfTheAncestorsInVersion2) {
  write_system_file("proc/self/cgroup", "0::/slurm/job:1/step\n");
  write_system_file("sys/fs/cgroup/slurm/job:1/step/memory.max", "max\n");
  EXPECT_EQ(read_limit(), INT64_MAX);
  write_system_file("sys/fs/cgroup/slurm/memory.max", "9000\n");
  write_system_file("sys/fs/cgroup/slurm/job:1/memory.max", "5000\n");
  write_system_file("sys/fs/cgroup/slurm/other/memory.max", "1000\n");
  EXPECT_EQ(read_limit(), 5000);
}

TEST_F(CgroupMemoryLimit, IsThatOfTheMountsRootInAContainer) {
  write_system_file("proc/self/cgroup", "0::/\n");
  write_system_file("sys/fs/cgroup/memory.max", "7000\n");
  EXPECT_EQ(read_limit(), 7000);
  // In version 1, a container sees its path on the host, which is not under its mount.
  write_system_file("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
  write_system_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  EXPECT_EQ(read_limit(), 6000);
}

TEST(DefaultMemoryBudget, IsDividedAmongTheProcessesOfAHost) {
  EXPECT_NEAR(4 * get_default_budget_bytes(4), get_default_budget_bytes(), 100);
}

TEST(DefaultMemoryBudget, FollowsTheEnvironmentVariable) {
  {
    const ScopedEnvironmentVariable variable("GRADSHARD_MEMORY_BUDGET", "5000");
    EXPECT_EQ(get_default_budget_bytes(4), 5000);
  }
  for (const char* value : {"0", "-1", "5GB", "99999999999999999999"}) {
    const ScopedEnvironmentVariable variable("GRADSHARD_MEMORY_BUDGET", value);
    EXPECT_THAT(get_error_message([] { get_default_budget_bytes(); }),
                AllOf(HasSubstr("GRADSHARD_MEMORY_BUDGET"), HasSubstr(value)));
  }
}

}  // namespace
}  // namespace gradshard::detail
