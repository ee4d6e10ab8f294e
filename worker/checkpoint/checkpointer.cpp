#include "worker/checkpoint/checkpointer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <span>

#include "comm/log.h"
#include "core/io/checksum.h"
#include "server/checkpoint/dense_state.h"
#include "server/protocol/table_spec.h"
#include "worker/checkpoint/load_targets.h"

namespace gradshard::detail {
namespace {

/// It includes the operation, so that a worker that has rejoined cannot match another one.
std::string get_stage_name(const std::string& call_name, DirectoryOperation operation) {
  return fmt::format("{} (stage {})", call_name, static_cast<int>(operation));
}

void add_worker_states(Manifest& manifest, std::span<const std::string> worker_states) {
  for (SavedTable& table : manifest.tables) table.learning_rates.clear();
  for (const std::string& state : worker_states) {
    const std::vector<std::string> items = decode_string_list(state, 1 + manifest.tables.size());
    manifest.blobs.push_back(items.front());
    for (std::size_t item_index = 1; SavedTable& table : manifest.tables)
      items[item_index++].copy(reinterpret_cast<char*>(&table.learning_rates.emplace_back()),
                               sizeof(double));
  }
  for (SavedTable& table : manifest.tables) {
    std::vector<double>& rates = table.learning_rates;
    if (std::ranges::count(rates, rates.front()) == std::ssize(rates)) rates.resize(1);
  }
}

/// Calls `visit(table_index, saved_index)` for each table that `request` loads.
void for_each_target(const CheckpointRequest& request, FunctionRef<void(int, std::size_t)> visit) {
  for (std::size_t i = 0; i < request.target_indices.size(); ++i) {
    if (request.target_indices[i] >= 0) visit(request.target_indices[i], i);
  }
}

/// Returns `request` for only the tables from `first_table` up to `end_table`.
CheckpointRequest select_targets(CheckpointRequest request, int first_table, int end_table) {
  for (int& target : request.target_indices) {
    if (target < first_table || target >= end_table) target = CheckpointRequest::kSkippedTable;
  }
  return request;
}

CheckpointRequest make_verification(CheckpointRequest request) {
  request.verify_only = true;
  return request;
}

}  // namespace

std::string Checkpointer::send_directory_request(const std::string& call_name,
                                                 DirectoryOperation operation,
                                                 const Path& directory,
                                                 std::vector<std::string> arguments) {
  return queue.get_client().run_directory_operation(
      call_name, encode_directory_request(operation, directory, std::move(arguments)),
      local_directory_);
}

std::vector<std::string> Checkpointer::run_directory_operation(
    const std::string& call_name, DirectoryOperation operation, const Path& directory,
    const std::vector<std::string>& arguments) {
  return decode_string_list(collective_.broadcast_result(get_stage_name(call_name, operation), [&] {
    return send_directory_request(call_name, operation, directory, arguments);
  }));
}

// Saving

Path Checkpointer::save_checkpoint(const Path& directory, const SaveOptions& options,
                                   std::optional<int> keep_count) {
  constexpr int kMaxAttemptCount = 10;
  const std::string call_name =
      fmt::format("{} to {}", keep_count ? "save_next" : "save", directory.string());
  collective_.run_collectively(call_name, [&] {
    planner.throw_deferred_gpu_error();
    if (keep_count && *keep_count < 1) throw_error("keep must be at least 1, not {}", *keep_count);
    if (options.blob.size() > kMaxBlobBytes)
      throw_error("blob must have at most {} bytes, not {}", kMaxBlobBytes, options.blob.size());
    for (int i = 0; i < catalog.get_table_count(); ++i) catalog.get_entry(i).check_fully_loaded();
  });
  queue.get_idle_client().refresh_catalog();

  std::vector<std::string> retention{std::to_string(keep_count.value_or(0))};
  retention.append_range(corrupt_data_directories_);
  for (int attempt = 0; attempt < kMaxAttemptCount; ++attempt) {
    if (const std::optional<Path> saved = try_save(call_name, directory, retention, options))
      return *saved;
  }
  throw_error<FileError>("{}: the connection to shard 0 was lost in each of {} attempts", call_name,
                         kMaxAttemptCount);
}

std::string Checkpointer::encode_worker_state(const SaveOptions& options) const {
  std::vector<std::string> items{options.blob};
  for (int i = 0; i < catalog.get_table_count(); ++i)
    items.emplace_back(reinterpret_cast<const char*>(&catalog.get_entry(i).learning_rate),
                       sizeof(double));
  return encode_string_list(items);
}

std::optional<Path> Checkpointer::try_save(const std::string& call_name, const Path& directory,
                                           const std::vector<std::string>& retention,
                                           const SaveOptions& options) try {
  const auto location =
      run_directory_operation(call_name, DirectoryOperation::begin_save, directory, retention);
  try {
    return write_and_commit(call_name, {location.at(0), location.at(1)}, options);
  } catch (const FileError&) {
    if (!run_directory_operation(call_name, DirectoryOperation::abort, directory).empty()) throw;
    return std::nullopt;
  }
} catch (...) {
  // The other workers may be in another call. A service drops the save of a failed client itself.
  const bool can_abort = node_.get_service() == nullptr || !queue.get_client().has_failed();
  if (collective_.get_rank_in_call() == 0 && can_abort)
    send_directory_request(call_name, DirectoryOperation::abort, directory);
  throw;
}

std::optional<Path> Checkpointer::write_and_commit(const std::string& call_name, Manifest manifest,
                                                   const SaveOptions& options) {
  manifest.step = queue.get_client().get_step_count();
  manifest.files.resize(node_.get_topology().shard_count);
  for (int i = 0; i < catalog.get_table_count(); ++i) manifest.add_table(catalog.get_options(i));
  const std::vector<std::string> results = queue.get_idle_client().run_checkpoint_task(
      Operation::save, call_name, CheckpointRequest{manifest}.encode());
  const std::vector<std::string> worker_states =
      collective_.gather_payloads(call_name + " (blobs)", encode_worker_state(options));

  const auto commit_manifest = [&] {
    for (int i = 0; i < manifest.get_shard_count(); ++i)
      SaveResult::decode(results[i]).add_to_manifest(manifest, i);
    add_worker_states(manifest, worker_states);
    manifest.dense_state = write_dense_state(call_name, manifest.directory, options.dense_state);
    const std::string text = manifest.serialize_json();
    const std::size_t chunk_bytes = collective_.get_chunk_bytes();
    std::size_t offset = 0;
    for (; text.size() - offset > chunk_bytes; offset += chunk_bytes)
      send_directory_request(call_name, DirectoryOperation::append_manifest, manifest.directory,
                             {text.substr(offset, chunk_bytes)});
    return send_directory_request(call_name, DirectoryOperation::commit, manifest.directory,
                                  {manifest.data_directory, text.substr(offset)});
  };
  const std::vector<std::string> saved = decode_string_list(collective_.broadcast_result(
      get_stage_name(call_name, DirectoryOperation::commit), commit_manifest));
  return saved.empty() ? std::nullopt : std::optional<Path>(saved.front());
}

SavedFile Checkpointer::write_dense_state(const std::string& call_name, const Path& directory,
                                          const std::string& dense_state) {
  const std::size_t chunk_bytes = collective_.get_chunk_bytes();
  for (std::size_t offset = 0; offset < dense_state.size(); offset += chunk_bytes)
    send_directory_request(call_name, DirectoryOperation::append_dense_state, directory,
                           {dense_state.substr(offset, chunk_bytes)});
  return {std::ssize(dense_state), compute_checksum(dense_state.data(), dense_state.size())};
}

// Loading

Loaded Checkpointer::load_checkpoint(const Path& directory, const LoadOptions& options) {
  std::string call_name = "load from " + directory.string();
  if (options.tables) call_name += fmt::format(" of '{}'", fmt::join(*options.tables, "', '"));
  if (options.weights_only) call_name += ", weights only";
  if (!options.strict) call_name += ", not strict";
  Manifest manifest = open_for_load(call_name, directory);
  Loaded loaded{manifest.directory, manifest.step, std::exchange(manifest.blobs, {})};
  CheckpointRequest request = make_load_request(std::move(manifest), options, catalog, loaded);
  loaded.dense_state = read_dense_state(call_name, request.manifest);
  if (options.weights_only && options.tables && options.tables->empty()) return loaded;

  auto* round_client = dynamic_cast<RoundClient*>(&queue.get_idle_client());
  if (round_client != nullptr) {
    load_in_rounds(*round_client, call_name, request, options.device);
  } else {
    load_in_session(call_name, request, options.device);
  }
  restore_worker_state(request);
  return loaded;
}

// A service would log a broadcast, so there each worker reads from shard 0.
std::string Checkpointer::read_dense_state(const std::string& call_name,
                                           const Manifest& manifest) try {
  if (manifest.dense_state.byte_count == 0) return {};
  constexpr auto kOperation = DirectoryOperation::read_dense_state;
  const auto read_file = [&] {
    std::string bytes;
    bytes.reserve(manifest.dense_state.byte_count);
    verify_dense_state(manifest, [&](int chunk_index) {
      const std::string reply =
          send_directory_request(call_name, kOperation, manifest.directory,
                                 {manifest.data_directory, std::to_string(chunk_index)});
      std::string chunk = std::move(decode_string_list(reply, 1).front());
      bytes += chunk;
      return chunk;
    });
    return bytes;
  };
  const std::string stage_name = get_stage_name(call_name, kOperation);
  if (node_.get_service() == nullptr) return collective_.broadcast_result(stage_name, read_file);
  std::string dense_state;
  collective_.run_collectively(stage_name, [&] { dense_state = read_file(); });
  return dense_state;
} catch (const FileError&) {
  corrupt_data_directories_.insert(manifest.data_directory);
  throw;
}

Manifest Checkpointer::open_for_load(const std::string& call_name, const Path& directory) {
  collective_.run_collectively(call_name, [&] {
    planner.throw_deferred_gpu_error();
    if (!step_buffer_.get_pushes().empty()) {
      throw_error("{}: rank {} has pushed gradients; call step or discard_pushes first", call_name,
                  node_.get_rank());
    }
  });
  queue.get_idle_client().refresh_catalog();
  const auto found = run_directory_operation(call_name, DirectoryOperation::open, directory);
  return Manifest::parse(found.at(0), found.at(1));
}

// New tables can be removed again, so they are read only once, before the others are verified.
void Checkpointer::load_in_rounds(RoundClient& client, const std::string& call_name,
                                  CheckpointRequest& request, Device device) {
  const int existing_count = catalog.get_table_count();
  try {
    if (request.has_new_tables()) {
      create_new_tables(request, device);
      run_load_task(call_name, select_targets(request, existing_count, INT_MAX));
    }
    run_load_task(call_name, make_verification(select_targets(request, 0, existing_count)));
  } catch (const Error&) {
    if (!client.has_failed()) client.remove_tables_from(existing_count);
    throw;
  }
  CheckpointRequest overwrite = select_targets(request, 0, existing_count);
  overwrite.is_verified = true;
  for_each_target(overwrite, [&](int table_index, std::size_t i) {
    catalog.get_entry(table_index).partial_load.begin_load(request.get_extent(i));
  });
  run_load_task(call_name, overwrite);
  for_each_target(overwrite, [&](int table_index, std::size_t i) {
    catalog.get_entry(table_index).partial_load.finish_load(request.get_extent(i));
  });
}

// Other clients can see a new table at once, so nothing is created before all is verified. They can
// also repair a partial load, so only the shards record one.
void Checkpointer::load_in_session(const std::string& call_name, CheckpointRequest& request,
                                   Device device) {
  run_load_task(call_name, make_verification(request));
  if (request.has_new_tables()) {
    // This finds a worker that was replaced during the verification.
    collective_.run_collectively(call_name + " (new tables)", [] {});
    create_new_tables(request, device);
  }
  request.is_verified = true;
  run_load_task(call_name, request);
}

void Checkpointer::create_new_tables(CheckpointRequest& request, Device device) {
  for (std::size_t i = 0; i < request.target_indices.size(); ++i) {
    int& target = request.target_indices[i];
    if (target != CheckpointRequest::kNewTable) continue;
    TableOptions options = request.get_new_table_options(i);
    if (options.device.is_cuda()) options.device = device;  // It may name a GPU.
    // In a session, creating an earlier table may have found that another worker has created this.
    const std::optional<int> existing = catalog.find_table(options.name);
    target = existing ? *existing : queue.get_idle_client().create_table(options);
  }
}

void Checkpointer::restore_worker_state(const CheckpointRequest& request) {
  for_each_target(request, [&](int table_index, std::size_t i) {
    catalog.get_entry(table_index).was_found_unassigned = false;
    catalog.get_entry(table_index).rejected_step_count = 0;
    catalog.get_entry(table_index).loaded_step = request.manifest.step;
    if (!request.get_extent(i).has_optimizer_state) return;
    const SavedTable& saved = request.manifest.tables[i];
    const std::vector<double>& rates = saved.learning_rates;
    const bool has_rate_per_worker = std::ssize(rates) == node_.get_topology().worker_count;
    set_learning_rate(table_index, rates[has_rate_per_worker ? node_.get_rank() : 0]);
    if (collective_.get_rank_in_call() > 0) return;
    const auto differences =
        list_different_settings(saved.options, catalog.get_options(table_index));
    if (differences.empty()) return;
    log_warning(fmt::format(
        "load from {}: table '{}' keeps settings that differ from the checkpoint's: {}",
        request.manifest.directory.string(), saved.options.name, fmt::join(differences, ", ")));
  });
  if (!request.weights_only) queue.get_client().set_step_count(request.manifest.step);
  for_each_target(request, [&](int table_index, std::size_t) {
    catalog.get_entry(table_index).check_fully_loaded();
  });
}

void Checkpointer::run_load_task(const std::string& call_name,
                                 const CheckpointRequest& request) try {
  queue.get_idle_client().run_checkpoint_task(Operation::load, call_name, request.encode());
} catch (const DataDirectoryError&) {
  throw;
} catch (const FileError&) {
  corrupt_data_directories_.insert(request.manifest.data_directory);
  throw;
}

std::optional<Loaded> Checkpointer::load_newest_checkpoint(const Path& series,
                                                           const LoadOptions& options) {
  const auto directories = run_directory_operation("load_newest from " + series.string(),
                                                   DirectoryOperation::list, series);
  std::exception_ptr first_error;
  for (const std::string& directory : directories) {
    try {
      return load_checkpoint(directory, options);
    } catch (const DataDirectoryError&) {
      throw;  // An older checkpoint might fit, but would silently lose steps.
    } catch (const FileError& error) {
      if (!first_error) first_error = std::current_exception();
      if (collective_.get_rank_in_call() == 0)
        log_warning(fmt::format("skipping a checkpoint: {}", error.what()));
    }
  }
  if (first_error) std::rethrow_exception(first_error);
  return std::nullopt;
}

}  // namespace gradshard::detail
