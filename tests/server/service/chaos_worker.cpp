// One of two workers that a test kills and restarts. It starts step s when STEP_LIMIT_FILE has more
// than s bytes, shuts down its sockets on SIGUSR1, and finally writes all weights to OUTPUT.
// Usage: chaos_worker WORKER STEP_COUNT STEP_LIMIT_FILE OUTPUT ADDRESS...

#include "tests/server/service/chaos_worker.h"

#include <sys/socket.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

int main(int argc, char** argv) try {
  std::signal(SIGUSR1, [](int /*signal*/) {
    const int saved_errno = errno;
    for (int descriptor = 3; descriptor < 64; ++descriptor) shutdown(descriptor, SHUT_RDWR);
    errno = saved_errno;
  });
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  auto cluster = gradshard::Cluster::connect(
      {arguments.begin() + 4, arguments.end()},
      {.worker = std::stoi(arguments[0]), .workers = 2, .job = "chaos", .threads = 1});
  const std::vector<float> weights =
      run_chaos_training(cluster, std::stoll(arguments[1]), [&](std::uintmax_t step) {
        while (std::filesystem::file_size(arguments[2]) <= step)
          std::this_thread::sleep_for(std::chrono::microseconds(200));
      });
  std::ofstream(arguments[3], std::ios::binary) << gradshard::serialize_weights(weights);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
