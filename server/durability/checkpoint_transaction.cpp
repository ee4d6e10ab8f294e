#include "server/durability/checkpoint_transaction.h"

#include <map>

namespace gradshard::detail {

CheckpointTransaction::CheckpointTransaction(WorkerRange workers, const Request& request,
                                             bool is_replayed, std::optional<Device> device,
                                             OpenFiles* verified_files)
    : workers_(workers),
      is_save_(request.header.operation == Operation::save),
      is_replayed_(is_replayed),
      device_(device),
      verified_files_(verified_files),
      request_(CheckpointRequest::decode(request.payload)) {}

std::optional<Reply> CheckpointTransaction::process_chunk(ShardEngine& engine,
                                                          const CheckpointPathResolver& paths) {
  bool has_more_chunks = false;
  Reply reply = capture_reply([&] {
    if (!task_) task_ = create_task(engine, paths);
    has_more_chunks = task_->process_chunk();
    return Reply{.payload = has_more_chunks ? "" : task_->get_result()};
  });
  return has_more_chunks ? std::nullopt : std::optional(std::move(reply));
}

std::unique_ptr<CheckpointTask> CheckpointTransaction::create_task(
    ShardEngine& engine, const CheckpointPathResolver& paths) const {
  CheckpointRequest request = request_;
  request.manifest.directory = paths.resolve_directory(request.manifest.directory);
  const Path shard_path = request.manifest.get_shard_path(engine.get_shard_index());
  std::error_code error;
  if (!request.is_verified && !std::filesystem::is_directory(shard_path.parent_path(), error)) {
    throw_file_error(shard_path.parent_path(),
                     "it does not exist; all shards must share one --checkpoints directory");
  }
  if (!is_save_) {
    if (request.has_new_tables()) resolve_new_tables(engine, request);
    return create_load_task(engine, std::move(request), {}, verified_files_);
  }
  if (verified_files_ != nullptr) verified_files_->clear();  // Their load may never follow.
  if (!is_replayed_ && std::filesystem::exists(shard_path, error))
    throw_file_error(shard_path, "cannot save to it: the file exists");
  return create_idempotent_save_task(engine, std::move(request.manifest));
}

void CheckpointTransaction::resolve_new_tables(ShardEngine& engine,
                                               CheckpointRequest& request) const {
  if (device_ && device_->is_cpu() && request.creates_on_gpu)
    throw_error<DeviceError>("device is cuda, but the service was started without --device cuda");
  if (device_) request.creates_on_gpu = device_->is_cuda();
  std::map<std::string_view, int> table_indices;
  for (int i = 0; i < engine.get_table_count(); ++i)
    table_indices.emplace(engine.get_table(i).get_options().name, i);
  for (std::size_t i = 0; i < request.target_indices.size(); ++i) {
    const auto existing = table_indices.find(request.manifest.tables[i].options.name);
    if (request.target_indices[i] == CheckpointRequest::kNewTable &&
        existing != table_indices.end())
      request.target_indices[i] = existing->second;
  }
  validate_load_request(engine, request);
}

}  // namespace gradshard::detail
