#pragma once

#include <gradshard/mpi.h>

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "job_records.h"

namespace examples {

namespace gs = gradshard;

/// Runs an example in one process, under mpirun or on a service, as its command line selects.
struct Launcher {
  int server_count = 0;
  std::vector<std::string> addresses = {};
  gs::ConnectOptions client;

  void add_server_option(CLI::App& app) {
    app.add_option(
           "--servers", server_count,
           "Dedicated server ranks (threads without mpirun); with 0, workers hold the shards")
        ->check(CLI::Range(0, 1024));
  }

  /// Returns the --connect option. Call it after `add_server_option`.
  CLI::Option* add_service_options(CLI::App& app) {
    auto* connect = app.add_option("--connect", addresses,
                                   "Shard addresses of a service, as HOST:PORT,HOST:PORT");
    app.add_option("--worker", client.worker, "Index of this worker in the job")->needs(connect);
    app.add_option("--workers", client.workers, "Number of workers in the job")->needs(connect);
    app.add_option("--job", client.job, "Job name; an existing job is resumed")->needs(connect);
    return connect->delimiter(',')->take_all()->default_str("")->excludes("--servers");
  }

  /// Throws if the service has this job or its tables with other data or settings. Call it from
  /// `prepare_worker`, because joining would replace the service's job or one of its workers.
  void check_job(const JobDescription& description) const {
    if (addresses.empty()) return;
    check_job_records(gs::Cluster::connect(addresses, {.read_only = true, .threads = 1}), client,
                      description);
  }

  /// On a service, records the job's data and settings. Call it after creating the tables.
  void start_job(gs::Cluster& cluster, const JobDescription& description) const {
    if (!addresses.empty()) create_job_records(cluster, client, description);
  }

  /// On each worker, `prepare_worker(worker_index)` returns the function to call with the cluster.
  void run_job(const CLI::App& app, int argc, char** argv, const auto& prepare_worker) {
    const auto run_rank = [&](gs::Cluster& cluster) {
      if (cluster.is_worker()) return prepare_worker(cluster.rank())(cluster);
      cluster.serve();
    };
    if (!addresses.empty()) {
      std::optional<gs::MpiEnvironment> mpi;  // Only provides the worker index and count.
      if (gs::MpiEnvironment::has_launcher() && app.count("--workers") == 0) {
        mpi.emplace(argc, argv);
        MPI_Comm_rank(MPI_COMM_WORLD, &client.worker);
        MPI_Comm_size(MPI_COMM_WORLD, &client.workers);
      }
      // Validate the input first, because connecting ends the service's previous job.
      const auto run_worker = prepare_worker(client.worker);
      auto cluster = gs::Cluster::connect(addresses, client);
      run_worker(cluster);
    } else if (gs::MpiEnvironment::has_launcher()) {
      const gs::MpiEnvironment mpi(argc, argv);
      auto cluster = gs::Cluster::mpi(MPI_COMM_WORLD, {.servers = server_count});
      run_rank(cluster);
    } else {
      gs::Cluster::run_threads(1 + server_count, {.servers = server_count}, run_rank);
    }
  }
};

}  // namespace examples
