#include "server/durability/durable_shard.h"

#include <flat_set>
#include <numeric>

#include "core/io/checksum.h"
#include "server/durability/log_reserve.h"
#include "server/engine/requests.h"
#include "server/engine/table_inspection.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

MemoryPool create_row_pool(std::optional<Device> device) {
  return device && device->is_cuda() ? make_pinned_pool(*device) : MemoryPool(Device::cpu());
}

TableOptions parse_requested_options(std::string_view payload) {
  return parse_table_options(parse_json<CreateTableRequest>(payload).spec);
}

/// Whether a load replaces what a transaction writes to a loaded table.
bool is_overwritten_by_load(const RequestHeader& header, bool weights_only) {
  const Operation operation = header.operation;
  if (!get_traits(operation).has_tables || operation == Operation::compute_norms) return false;
  return !weights_only ||
         (operation != Operation::set_step_count && !header.flags.selects_optimizer_state);
}

}  // namespace

DurableShard::DurableShard(Context& context, DurableShardOptions options)
    : context_(context),
      options_(std::move(options)),
      row_pool_(create_row_pool(options_.device)),
      engine_(context, options_.engine) {
  if (options_.device) context.get_backend(*options_.device);
  if (options_.data_directory) recover_state();
  engine_.get_capacity().set_policy({.reserves_scratch = true});
}

std::int64_t DurableShard::get_log_bytes() const {
  return directory_ ? directory_->get_log().get_byte_count() : -1;
}

ShardState DurableShard::get_state(const StatusRequest& request) {
  ShardState state{get_instance_id(), options_.engine.shard_index, options_.engine.shard_count,
                   log_sequence_number_};
  scheduler_.write_state(state, request.includes_workers);
  for (int i = std::max(0, request.first_table_index); i < engine_.get_table_count(); ++i) {
    ShardTable& table = engine_.get_table(i);
    const OptimizerState& optimizer = table.get_optimizer();
    state.tables.push_back({serialize_table_options(table.get_options()),
                            optimizer.get_learning_rate(), optimizer.read_step_count(context_),
                            table.get_byte_count(), partial_loads_[i], assigns_[i]});
  }
  return state;
}

RequestReader DurableShard::create_request_reader() {
  return {context_, row_pool_, [this](int table_index) -> const TableOptions& {
            return engine_.get_table(table_index).get_options();
          }};
}

// Requests

Expected<> DurableShard::execute_request(int worker_index, const Request& request) {
  if (auto result = capture_error([&] { stage_log_record(worker_index, request); }); !result) {
    // Another shard may have committed already. The log's reserve should have prevented this.
    if (request.header.operation == Operation::commit) throw_status_error(result.error());
    return result;
  }
  if (auto result = capture_error([&] { dispatch_request(worker_index, request); }); !result)
    return result;
  ++log_sequence_number_;
  if (directory_) {
    if (!is_recovering_) directory_->get_log().append_staged_record(worker_index);
    for (const TableRows& rows : request.tables)
      metrics_.tables[rows.table_index].logged_bytes += rows.ids.bytes() + rows.values.bytes();
  }
  apply_ready_transactions();
  return {};
}

void DurableShard::stage_log_record(int worker_index, const Request& request) try {
  if (!directory_ || is_recovering_) return;
  const RequestHeader& header = request.header;
  std::int64_t reserve_bytes = get_log_reserve_bytes(scheduler_, worker_index, header.operation);
  // The first round of an assign allocates the space for all, so that a full disk changes no rows.
  if (is_first_of_several_rounds(worker_index, request)) {
    validate_request(worker_index, request);
    reserve_bytes += estimate_assign_bytes(engine_, request);
    for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
      const Request* open = scheduler_.get_open_transaction(i);
      if (i != worker_index && open != nullptr && is_first_of_several_rounds(i, *open))
        reserve_bytes =
            std::min(reserve_bytes + estimate_assign_bytes(engine_, *open), INT64_MAX / 2);
    }
  }
  directory_->get_log().stage_record(encode_request(context_, request), reserve_bytes);
} catch (const FileError& error) {
  throw DataDirectoryError(error.what());
}

bool DurableShard::is_first_of_several_rounds(int worker_index, const Request& request) const {
  return request.header.operation == Operation::assign && request.header.flags.has_more_rows &&
         !request.tables.empty() &&
         !assigns_[request.tables.front().table_index].active_row_counts.contains(worker_index);
}

void DurableShard::sync_log(bool is_forced) {
  if (!directory_ || !directory_->get_log().has_unsynced_records()) return;
  if (!options_.syncs_log && !is_forced) return;
  const Clock::time_point start = Clock::now();
  directory_->get_log().sync_records();
  metrics_.sync_latency.add_time_since(start);
}

void DurableShard::dispatch_request(int worker_index, const Request& request) {
  const Operation operation = request.header.operation;
  if (checkpoint_.has_value() != (operation == Operation::task_result))
    throw_error("a task_result request must follow each save or load, and nothing else");
  if (get_traits(operation).is_transaction) return prepare_transaction(worker_index, request);
  switch (operation) {
    case Operation::commit:
      return scheduler_.commit_transaction(worker_index, request.header.transaction_id);
    case Operation::create_table:
      return create_table(resolve_table_options(parse_requested_options(request.payload)));
    case Operation::join:
      scheduler_.add_incarnation(worker_index, parse_json<JoinRequest>(request.payload));
      for (AssignProgress& assign : assigns_) assign.interrupt_worker(worker_index);
      return engine_.get_capacity().release_all_keys();
    case Operation::repeat_barrier:
      return scheduler_.record_repeated_barrier(worker_index, request.payload == kBarrierPassed);
    case Operation::leave:
      return scheduler_.record_leave(worker_index);
    case Operation::close_job:
      return scheduler_.close_job();
    case Operation::open_job:
      return open_job(parse_json<JobConfig>(request.payload));
    case Operation::task_result:
      scheduler_.finish_transactions(checkpoint_->get_workers(),
                                     parse_json<Reply>(request.payload));
      return checkpoint_.reset();
    default:
      throw_error("a session does not accept {} requests", get_traits(operation).name);
  }
}

void DurableShard::prepare_transaction(int worker_index, const Request& request) {
  validate_request(worker_index, request);
  scheduler_.check_can_prepare(worker_index, request.header.transaction_id);
  UpdateBatch update = make_update_batch(context_, request, scheduler_.get_worker_count());
  update.is_separate_step = scheduler_.get_config().options.consistency != Consistency::sync;
  auto batch =
      engine_.prepare_batch(std::move(update), &scheduler_.get_prepared_batch(worker_index));
  if (!batch) {
    record_step_outcome(request, batch.error().status, batch.error().full_table_index);
    throw_status_error(batch.error());
  }
  scheduler_.add_prepared(worker_index, request, *std::move(batch));
  metrics_.record_prepare(worker_index);
}

Expected<> DurableShard::check_pull(int worker_index, const Request& pull) {
  return capture_error([&] { validate_request(worker_index, pull); });
}

Reply DurableShard::reply_to_inspection(std::string_view payload) {
  return capture_reply([&] {
    const InspectionRequest request = InspectionRequest::decode(payload);
    check_table_is_usable(-1, Operation::inspect_table, request.table_index);
    return Reply{.payload = inspect_table(engine_, request)};
  });
}

// A logged request was valid when it was accepted, which may have been before a load failed.
void DurableShard::check_table_is_usable(int worker_index, Operation operation, int table_index) {
  const TableOptions& options = engine_.get_table(table_index).get_options();
  if (is_recovering_) return;
  partial_loads_[table_index].check_fully_loaded(options);
  if (operation == Operation::save) assigns_[table_index].check_complete(options.name);
  if (operation == Operation::pull || operation == Operation::step)
    assigns_[table_index].check_usable(options.name, worker_index);
}

void DurableShard::validate_request(int worker_index, const Request& request) {
  const Operation operation = request.header.operation;
  if (get_traits(operation).has_tables) {
    for (const TableRows& rows : request.tables)
      check_table_is_usable(worker_index, operation, rows.table_index);
    return validate_rows(engine_, request, std::max(1, scheduler_.get_worker_count()));
  }
  if (operation == Operation::all_gather) return void(decode_string_list(request.payload, 2));
  if (operation == Operation::abort) return void(RequestError::decode(request.payload));

  const CheckpointRequest checkpoint = CheckpointRequest::decode(request.payload);
  options_.checkpoint_paths.resolve_directory(checkpoint.manifest.directory);
  if (operation == Operation::load) {
    validate_load_request(engine_, checkpoint);
    if (directory_ && !is_recovering_) directory_->check_space_for_load(engine_, checkpoint);
    return;
  }
  validate_save_request(engine_, checkpoint);
  for (int i = 0; i < std::ssize(checkpoint.manifest.tables); ++i)
    check_table_is_usable(worker_index, operation, i);
}

void DurableShard::apply_ready_transactions() {
  while (!checkpoint_) {
    const std::optional<WorkerRange> workers = scheduler_.find_ready_workers();
    if (!workers) return;
    const std::span<const Request> requests = scheduler_.get_requests(*workers);
    const Operation operation = requests.front().header.operation;
    Reply reply = check_collective_call(engine_, requests);
    if (reply.is_ok() && (operation == Operation::save || operation == Operation::load)) {
      checkpoint_.emplace(*workers, requests.front(), is_recovering_, options_.device,
                          &verified_files_);
      return;
    }
    if (reply.is_ok()) {
      reply = apply_requests(engine_, requests, scheduler_.get_batches(*workers), [] {});
      if (operation == Operation::step && !is_recovering_)
        metrics_.record_step(requests, workers->first, reply.header.skipped_row_count);
      if (operation == Operation::assign) record_assign_round(*workers, reply.header);
    }
    for (const Request& request : requests)
      record_step_outcome(request, reply.header.status, reply.header.full_table_index);
    scheduler_.finish_transactions(*workers, std::move(reply));
  }
}

void DurableShard::record_step_outcome(const Request& step, Status status, int full_table_index) {
  if (step.header.operation != Operation::step) return;
  for (std::size_t i = 0; i < step.tables.size(); ++i) {
    const int table_index = step.tables[i].table_index;
    if (status == Status::ok) {
      rejected_step_counts_.erase(table_index);
    } else if (table_index == full_table_index) {
      std::int64_t& count = rejected_step_counts_[table_index];
      count = std::max(count, std::min(get_table_parameter(step.payload, i), INT64_MAX - 1) + 1);
    }
  }
}

void DurableShard::record_assign_round(WorkerRange workers, const ReplyHeader& reply) {
  const std::span<const Request> requests = scheduler_.get_requests(workers);
  // If the first worker has no rows, the first round changes nothing, and the table stays complete.
  const auto is_empty = [](const Request& request) { return request.header.flags.is_empty_round; };
  if (reply.next_assign_worker >= 0 && std::ranges::all_of(requests, is_empty)) return;
  const std::int64_t row_count = get_assign_row_count(requests);
  AssignProgress& progress = assigns_[requests.front().tables.front().table_index];
  const bool had_initial_weights = progress.has_initial_weights;
  for (int i = workers.first; i < workers.end; ++i)
    progress.record_round(i, row_count, reply.next_assign_worker < 0);
  if (requests.front().header.flags.selects_optimizer_state)
    progress.has_initial_weights = had_initial_weights;
}

void DurableShard::open_job(JobConfig config) {
  const std::int64_t epoch = scheduler_.get_config().epoch;
  if (config.epoch < 1 || config.epoch - 1 != epoch)
    throw_error("cannot open a job with epoch {}: the current epoch is {}", config.epoch, epoch);
  TransactionScheduler next_scheduler(std::move(config));
  job_history_.switch_job(scheduler_, next_scheduler.get_config(), engine_);
  scheduler_ = std::move(next_scheduler);
  for (AssignProgress& assign : assigns_) assign.interrupt_all_workers();
}

// Tables

TableOptions DurableShard::resolve_table_options(TableOptions options) const {
  if (options_.device && !options.hashed)
    options.device = options_.device->is_cuda() ? Device::cuda() : Device::cpu();
  return options;
}

bool DurableShard::has_table(const TableOptions& options) {
  if (const auto found = table_indices_.find(options.name); found != table_indices_.end()) {
    check_same_options(engine_.get_table(found->second).get_options(), options);
    return true;
  }
  if (engine_.get_table_count() == kMaxTableCount)
    throw_error("cannot create table '{}': a service has at most {} tables", options.name,
                kMaxTableCount);
  return false;
}

Expected<bool> DurableShard::check_create_table(std::string_view payload) {
  bool is_new = false;
  return capture_error([&] {
           const TableOptions requested = parse_requested_options(payload);
           const TableOptions options = resolve_table_options(requested);
           if (options.device.is_cpu() && requested.device.is_cuda())
             throw_error<DeviceError>(
                 "the service keeps its tables on the CPU: start it with --device cuda");
           is_new = !has_table(options);
           if (!is_new) return;
           engine_.check_new_table(options);
           stage_log_record(-1, {{Operation::create_table}, std::string(payload)});
         })
      .transform([&] { return is_new; });
}

void DurableShard::create_table(const TableOptions& options) {
  if (has_table(options)) return;
  if (const Expected<> result = engine_.create_table(options); !result)
    throw_status_error(result.error());
  table_indices_.emplace(options.name, engine_.get_table_count() - 1);
  partial_loads_.emplace_back();
  assigns_.push_back({.has_initial_weights = true});
  metrics_.tables.emplace_back();
}

// Saves, loads and snapshots

const char* DurableShard::get_active_task_name() const {
  if (checkpoint_) return checkpoint_->is_save() ? "a save" : "a load";
  if (is_task_stalled()) return "disk space for the snapshot of a load";
  return directory_ && directory_->has_active_snapshot() ? "a snapshot" : nullptr;
}

bool DurableShard::run_background_task() {
  if (checkpoint_) {
    process_checkpoint_chunk();
    return true;
  }
  if (!directory_) return false;
  const std::int64_t log_bytes = directory_->get_log().get_bytes_after_head();
  const bool is_due = log_bytes >= options_.min_log_bytes && log_bytes >= engine_.get_byte_count();
  return directory_->run_snapshot_task(engine_, is_due,
                                       [&](const std::string& name) { rotate_log(name); });
}

void DurableShard::process_checkpoint_chunk() {
  std::optional<Reply> reply = checkpoint_->process_chunk(engine_, options_.checkpoint_paths);
  if (!reply) return;
  if (checkpoint_->changes_tables()) return finish_load(*std::move(reply));
  if (checkpoint_->is_save() && reply->is_ok()) {
    for (std::size_t i = 0; i < checkpoint_->get_request().manifest.tables.size(); ++i)
      metrics_.tables[i].save_time = Clock::now();
  }
  const auto log_result = [&](const Reply& result) {
    return execute_request(-1, {{Operation::task_result}, serialize_json(result)});
  };
  // On a full disk, the log's reserve may hold only an error.
  if (const Expected<> result = log_result(*reply); !result)
    log_result(Reply::from_result(result)).value();
}

// The checkpoint may be deleted, so a load is made durable by a snapshot, not by a log record.
void DurableShard::finish_load(Reply reply) {
  const CheckpointRequest& request = checkpoint_->get_request();
  for (std::size_t i = 0; i < request.target_indices.size(); ++i) {
    if (request.target_indices[i] < 0) continue;
    rejected_step_counts_.erase(request.target_indices[i]);
    PartialLoadState& table = partial_loads_[request.target_indices[i]];
    table.begin_load(request.get_extent(i));
    if (reply.is_ok()) table.finish_load(request.get_extent(i));
    if (reply.is_ok()) assigns_[request.target_indices[i]] = {};
  }
  scheduler_.finish_transactions(checkpoint_->get_workers(), std::move(reply));
  if (!request.weights_only) scheduler_.set_step_counts(request.manifest.step);
  supersede_open_transactions(request);
  checkpoint_.reset();
  apply_ready_transactions();
  if (directory_) directory_->require_snapshot();
}

// Another shard may have applied these before the load, so all shards order them before it.
void DurableShard::supersede_open_transactions(const CheckpointRequest& load) {
  const std::flat_set<int> loaded(std::from_range, load.target_indices);
  const auto is_loaded = [&](const TableRows& rows) { return loaded.contains(rows.table_index); };
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    const Request* open = scheduler_.get_open_transaction(i);
    if (open == nullptr || !is_overwritten_by_load(open->header, load.weights_only)) continue;
    Request request = *open;
    RequestHeader& header = request.header;
    const bool is_step = header.operation == Operation::step;
    if ((is_step && !load.weights_only) || header.operation == Operation::set_step_count) {
      header.flags.is_superseded = is_step;
      erase_tables(request, is_loaded);
    }
    // After a load of only weights, a step still counts for its worker and its tables.
    for (TableRows& rows : request.tables) {
      if (!is_loaded(rows)) continue;
      rows.ids = rows.ids.slice(0, 0);
      rows.values = rows.values.slice(0, 0);
    }
    auto batch =
        engine_.prepare_batch(make_update_batch(context_, request, scheduler_.get_worker_count()),
                              &scheduler_.get_prepared_batch(i));
    if (batch) scheduler_.replace_request(i, std::move(request), *std::move(batch));
  }
}

void DurableShard::rotate_log(const std::string& snapshot) {
  LogMetadata metadata{get_state(), snapshot};
  scheduler_.write_replies(metadata);
  metadata.suspended_jobs = job_history_.get_jobs();
  std::vector<std::pair<int, Request>> transactions;
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    if (scheduler_.get_open_transaction(i) == nullptr) continue;
    Request& request = transactions.emplace_back(i, *scheduler_.get_open_transaction(i)).second;
    request.header.flags.is_auto_commit = scheduler_.get_worker(i).has_committed_transaction();
  }
  // Recovery counts the open transactions as it executes them again.
  metadata.state.log_sequence_number -= std::ssize(transactions);
  directory_->rotate_log(metadata, [&](WriteAheadLog::AppendRecord append) {
    for (const auto& [worker_index, request] : transactions)
      append(worker_index, encode_request(context_, request));
  });
  if (!snapshot.empty()) ++metrics_.snapshot_count;
  for (TableMetrics& table : metrics_.tables) {
    table.logged_bytes = 0;
    table.save_time = Clock::now();
  }
}

// Recovery

// What was accepted must be recovered, even if a hashed table is slightly over its limit.
void DurableShard::recover_state() {
  directory_.emplace(*options_.data_directory);
  if (!directory_->has_log()) return rotate_log({});

  is_recovering_ = true;
  engine_.get_capacity().set_policy(
      {.limits_new_tables = options_.limits_recovery, .limits_growth = false});
  const auto replay_request = [&](int worker_index, std::string_view record) {
    MemoryByteStream stream(record);
    const auto fits_record = [&](const RequestHeader& header, std::int64_t bytes) {
      return bytes <= std::ssize(record) + header.table_count * std::int64_t{sizeof(TableRows)};
    };
    const auto request = create_request_reader().poll_request(stream, fits_record);
    if (!request) throw_error("a request is truncated at {} bytes", record.size());
    if (const Expected<> result = execute_request(worker_index, *request); !result)
      throw_error("{}", result.error().message);
  };
  directory_->recover_log([&](const LogMetadata& metadata) { restore_metadata(metadata); },
                          replay_request);
  is_recovering_ = false;
}

void DurableShard::restore_metadata(const LogMetadata& metadata) {
  const ShardState& state = metadata.state;
  const ShardEngineOptions& engine = options_.engine;
  if (state.shard_index != engine.shard_index || state.shard_count != engine.shard_count) {
    throw_error(
        "it belongs to shard {}/{}, but --shard is {}/{}. To resize a service, save and load a "
        "checkpoint",
        state.shard_index, state.shard_count, engine.shard_index, engine.shard_count);
  }
  if (!is_index_in_range(state.log_sequence_number, INT64_MAX / 2))
    throw_error("its log_sequence_number {} is out of range", state.log_sequence_number);
  options_.shard_instance_id = state.shard_instance_id;
  log_sequence_number_ = state.log_sequence_number;
  scheduler_ = TransactionScheduler(metadata);
  job_history_ = JobHistory(metadata.suspended_jobs);
  if (!metadata.snapshot.empty()) load_tables(directory_->read_snapshot(metadata.snapshot));
  if (state.tables.size() != partial_loads_.size())
    throw_error("it lists {} tables, but its snapshot has {}", state.tables.size(),
                partial_loads_.size());
  std::ranges::transform(state.tables, partial_loads_.begin(), &TableState::partial_load);
  std::ranges::transform(state.tables, assigns_.begin(), &TableState::assign_progress);
}

void DurableShard::initialize_from_checkpoint(const Manifest& manifest) {
  load_tables(manifest);
  checkpoint_step_ = manifest.step;
  // A restart on the same checkpoint is then the same shard to its clients.
  const std::string& name = manifest.data_directory;
  JobConfig config;
  for (int i = 0; i < options_.engine.shard_count; ++i)
    config.shard_ids.push_back(compute_checksum(name.data(), name.size(), i));
  options_.shard_instance_id = config.shard_ids[options_.engine.shard_index];
  scheduler_ = TransactionScheduler(std::move(config));
}

void DurableShard::load_tables(const Manifest& manifest) {
  CheckpointRequest request{manifest, std::vector<int>(manifest.tables.size())};
  std::ranges::iota(request.target_indices, 0);
  const auto task = create_load_task(engine_, std::move(request));
  const auto age =
      std::filesystem::file_time_type::clock::now() - last_write_time(manifest.get_path());
  for (const SavedTable& table : manifest.tables) {
    create_table(resolve_table_options(table.options));
    assigns_.back() = {};
    metrics_.tables.back().save_time = Clock::now() - age;
  }
  while (task->process_chunk()) continue;
}

}  // namespace gradshard::detail
