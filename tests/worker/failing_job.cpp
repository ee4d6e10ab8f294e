// An mpirun job whose last rank fails in the middle of the third step.
// Usage: failing_job freeze|kill|throw SERVERS cpu|cuda TIMEOUT_SECONDS

#include <gradshard/mpi.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/nccl_shared_gpu.h"

namespace gs = gradshard;
using namespace std::chrono_literals;

namespace {

/// A server never returns from `serve`, so worker 0 sends the signal to the last rank.
pid_t get_last_rank_pid() {
  int rank_count = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  pid_t pid = getpid();
  MPI_Bcast(&pid, sizeof pid, MPI_BYTE, rank_count - 1, MPI_COMM_WORLD);
  return pid;
}

void run_training(gs::Cluster& cluster, gs::Device device, const std::string& fault,
                  pid_t target_pid) {
  // Too large for MPI's and NCCL's buffers, so that sending waits for the peer.
  std::vector<std::int64_t> ids(20'000);
  std::ranges::iota(ids, 0);
  const gs::Table table =
      cluster.table({.name = "items", .rows = std::ssize(ids), .dim = 512, .device = device});
  for (int step = 1;; ++step) {
    const gs::Found found = table.lookup(gs::Tensor(ids).to(device));
    table.push(found, found.values());
    if (step == 3) {
      std::this_thread::sleep_for(200ms);  // Until every rank has its rows.
      if (fault == "throw" && getpid() == target_pid) throw std::logic_error("user exception");
      if (fault != "throw" && cluster.rank() == 0)
        kill(target_pid, fault == "kill" ? SIGKILL : SIGSTOP);
      std::this_thread::sleep_for(500ms);
    }
    cluster.step();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  gs::configure_nccl_for_shared_gpu();
  const gs::MpiEnvironment mpi(argc, argv);
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const pid_t target_pid = get_last_rank_pid();
  const gs::Device device = arguments.at(2) == "cuda" ? gs::Device::cuda() : gs::Device::cpu();
  gs::Tensor::zeros({1}, gs::DType::byte, device);  // Starting CUDA takes longer than the timeout.
  MPI_Barrier(MPI_COMM_WORLD);
  auto cluster = gs::Cluster::mpi(MPI_COMM_WORLD,
                                  {.servers = std::stoi(arguments.at(1)),
                                   .timeout = std::chrono::seconds(std::stoi(arguments.at(3)))});
  try {
    if (!cluster.is_worker()) return cluster.serve();
    run_training(cluster, device, arguments.at(0), target_pid);
  } catch (const gs::PeerError& error) {
    std::cerr << "rank " + std::to_string(cluster.rank()) + ": " + error.what() + "\n";
    std::this_thread::sleep_for(1s);  // Otherwise mpirun kills ranks before they report.
    // Otherwise mpirun resumes a stopped rank while it aborts the job.
    if (cluster.rank() == 0) kill(target_pid, SIGKILL);
    return 1;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
