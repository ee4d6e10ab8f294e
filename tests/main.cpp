#include <gradshard/mpi.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>

#include "tests/support/nccl_shared_gpu.h"
#include "tests/support/processes.h"

// Under mpirun, every rank runs the same tests. Select them with --gtest_filter=mpi/*.
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  setenv("GRADSHARD_LOG", "error", 0);
  const gradshard::TemporaryDirectory home_directory;
  set_xdg_directories(home_directory);
  gradshard::configure_nccl_for_shared_gpu();
  std::optional<gradshard::MpiEnvironment> mpi;
  if (gradshard::MpiEnvironment::has_launcher()) mpi.emplace(argc, argv);
  return RUN_ALL_TESTS();
}
