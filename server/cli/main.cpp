#include <unistd.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <string>

#include "core/base/throw_error.h"
#include "core/embedding/placement.h"
#include "server/cli/commands.h"
#include "server/cli/terminal.h"

namespace gradshard::detail::cli {
namespace {

void add_limit_options(CLI::App& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  const auto add_option = [&](const char* name, auto& value, const char* description) {
    return command.add_option(name, value, description)->group("Limits")->capture_default_str();
  };
  const auto add_size_option = [&](const char* name, auto& bytes, const char* description) {
    return add_option(name, bytes, description)
        ->check(CLI::Range(std::int64_t{1} << 10, SessionLimits::kUnlimited).description(""))
        ->transform(CLI::AsSizeValue(true).description(""))
        ->type_name("SIZE");
  };
  const auto add_timeout_option = [&](const char* name, double& timeout_seconds, double min_seconds,
                                      const char* description) {
    add_option(name, timeout_seconds, description)
        ->check(CLI::Range(min_seconds, 1e7).description(""))
        ->type_name("SECONDS");
  };
  add_option("--threads", service.thread_count, "Thread count; 0 uses all cores");
  add_option("--max-connections", service.connections.max_count, "Maximum connections per token")
      ->check(CLI::Range(1, 1 << 20));
  add_size_option("--max-request", service.limits.max_request_bytes,
                  "Maximum size of a request, such as 256MiB");
  add_size_option("--request-memory", service.request_memory, "Memory limit for queued requests")
      ->default_str(std::to_string(service.get_request_memory()));
  add_size_option("--table-memory", service.table_memory, "Host memory limit for tables")
      ->default_str(std::to_string(service.get_table_memory()));
  add_size_option("--min-log", service.shard.min_log_bytes, "Minimum log size for a snapshot");
  add_timeout_option("--stall-timeout", options.stall_timeout_seconds, 0.1,
                     "Timeout for a client that stalls within a message");
  add_timeout_option("--job-timeout", options.job_timeout_seconds, 0,
                     "Time until a job without connected workers expires");
}

void add_serve_options(CLI::App& command, ServeOptions& options) {
  const auto add_option = [&](const char* name, auto& value, const char* type,
                              const char* description) {
    return command.add_option(name, value, description)->type_name(type);
  };
  add_option("--listen", options.listen, "HOST:PORT", "A non-loopback address requires TLS")
      ->capture_default_str();
  add_option("--shard", options.shard, "I/N", "Zero-based shard index and shard count")
      ->capture_default_str();
  auto* data = add_option("--data", options.data_directory, "DIR",
                          "Log and snapshot directory. Default: under ~/.local/share/gradshard");
  add_option("--checkpoints", options.checkpoint_directory, "DIR",
             "Checkpoint directory, shared by all shards. Default: under --data");
  add_option("--device", options.device, "DEVICE", "Device that stores the tables")
      ->check(CLI::IsMember({"cpu", "cuda"}))
      ->capture_default_str();
  auto* no_sync = command.add_flag("--no-sync", options.skips_sync,
                                   "Data survives a process crash, but not a power failure");
  auto* in_memory =
      command.add_flag("--in-memory", options.is_in_memory, "Writes no log or snapshots")
          ->excludes(no_sync);
  add_option("--read-only", options.read_only_checkpoint, "DIR",
             "Serves a checkpoint, or the newest of a series")
      ->excludes(data, no_sync, in_memory);
  auto* certificate = add_option("--tls-cert", options.service.tls.certificate, "FILE",
                                 "Certificate chain in PEM format");
  certificate->needs(
      add_option("--tls-key", options.service.tls.key, "FILE", "Private key of --tls-cert")
          ->needs(certificate));
  add_limit_options(command, options);
  command.footer("Example: gradshard serve --listen 127.0.0.1:7071 --shard 1/2 --data shard-1");
  command.callback([&options] { serve_shard(options); });
}

void run_doctor() {
  const Path program = read_symlink(Path("/proc/self/exe")).replace_filename("gradshard-doctor");
  execl(program.c_str(), program.c_str(), nullptr);
  throw_error<Error>("cannot execute {}, which is built only with MPI", program.string());
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Serves embedding tables, manages checkpoints, and diagnoses a machine.",
               "gradshard");
  app.set_version_flag("--version", GRADSHARD_VERSION);
  app.require_subcommand(1);
  app.failure_message(CLI::FailureMessage::help);

  int exit_status = 0;
  ServeOptions serve_options;
  add_serve_options(*app.add_subcommand("serve", "Runs one shard of a service"), serve_options);

  std::vector<std::string> addresses{serve_options.listen};
  std::string ca_file;
  CLI::App* command = app.add_subcommand("status", "Shows a service's shards, workers and tables");
  command->add_option("ADDRESS", addresses, "Address of each shard")->capture_default_str();
  command->add_option("--ca-file", ca_file, "CA certificates for verifying the shards")
      ->type_name("FILE");
  command->footer("The exit status is 1 if a shard does not reply.");
  command->callback([&] { exit_status = show_status(addresses, ca_file) ? 0 : 1; });

  std::string directory;
  const auto add_checkpoint_command = [&](const char* name, const char* summary,
                                          const char* directory_description) {
    CLI::App* command = app.add_subcommand(name, summary);
    command->add_option("DIR", directory, directory_description)->required();
    return command;
  };
  constexpr const char* kCheckpointDescription =
      "A checkpoint, or a series to use its newest checkpoint";

  add_checkpoint_command("inspect", "Shows a checkpoint's step and tables", kCheckpointDescription)
      ->callback([&] { inspect_checkpoint(directory); });
  add_checkpoint_command("verify", "Verifies all checksums, and lists each corrupt file",
                         "A checkpoint, or a series to verify all its checkpoints")
      ->footer("The exit status is 1 if any file is corrupt.")
      ->callback([&] { exit_status = verify_checkpoints(directory) ? 0 : 1; });

  const auto add_option = [&](const char* name, auto& value, const char* type,
                              const char* description) {
    return command->add_option(name, value, description)->type_name(type);
  };
  std::string table_name;
  std::string output_path;
  command = add_checkpoint_command("export", "Writes a table's weights to one file, in row order",
                                   kCheckpointDescription);
  add_option("--table", table_name, "NAME", "The table's name")->required();
  add_option("--output", output_path, "FILE",
             "A .npy file, or a .safetensors file with the array 'weight'")
      ->required();
  command->footer("Example: gradshard export day-1 --table items --output items.npy");
  command->callback([&] { export_table(directory, table_name, output_path); });

  ImportOptions import_options;
  command = add_checkpoint_command(
      "import", "Creates a checkpoint of weights, which loads with any optimizer",
      "Directory of the new checkpoint");
  add_option("--table", import_options.tables, "NAME",
             "A table's name. Repeat it and --input for more tables")
      ->required()
      ->allow_extra_args(false);
  add_option("--input", import_options.inputs, "FILE",
             "A .npy or safetensors matrix, or GloVe, fastText or word2vec vectors")
      ->required()
      ->allow_extra_args(false);
  add_option("--array", import_options.arrays, "NAME",
             "Array name, if a safetensors file has several")
      ->allow_extra_args(false);
  add_option("--dtype", import_options.dtypes, "DTYPE",
             "float32, float16 or bfloat16. Default: the exported table's, or float32")
      ->allow_extra_args(false);
  command->footer("Example: gradshard import start --table items --input items.npy");
  command->callback([&] { import_tables(directory, import_options); });

  EstimateOptions estimate;
  command =
      app.add_subcommand("estimate", "Shows the memory that each shard needs for some tables");
  add_option("--table", estimate.tables, "ROWSxDIM:OPTIMIZER",
             "A table; OPTIMIZER is sgd, adagrad, rowwise_adagrad, adam or ftrl");
  add_option("--checkpoint", estimate.checkpoint, "DIR", "Includes the tables of a checkpoint");
  command->add_option("--shards", estimate.shard_count)
      ->check(CLI::Range(1, Placement::kMaxShardCount))
      ->capture_default_str();
  command->add_option("--workers", estimate.worker_count, "Worker count. Default: --shards")
      ->check(CLI::Range(1, Placement::kMaxShardCount));
  command->add_option("--ids", estimate.id_count, "Number of ids that a worker looks up per step")
      ->check(CLI::Range(0, INT32_MAX));
  command->footer(
      "Example: gradshard estimate --table 40000000x64:adagrad --shards 8 --ids 250000");
  command->callback([&] { estimate_memory(estimate); });

  app.add_subcommand("doctor",
                     "Shows versions, GPUs, CPU binding and the transport that a job would use")
      ->footer("Start it with your job's mpirun options to see each rank.")
      ->callback(run_doctor);

  CLI11_PARSE(app, argc, argv);
  return exit_status;
}

}  // namespace
}  // namespace gradshard::detail::cli

int main(int argc, char** argv) try {
  return gradshard::detail::cli::run_command_line(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "gradshard: " << gradshard::detail::cli::escape_control_characters(error.what())
            << '\n';
  return 1;
}
