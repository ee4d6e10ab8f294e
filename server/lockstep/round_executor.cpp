#include "server/lockstep/round_executor.h"

#include <algorithm>

#include "server/engine/requests.h"
#include "server/engine/table_inspection.h"
#include "server/protocol/encoding.h"
#include "server/protocol/shard_state.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {

RoundExecutor::RoundExecutor(Context& context, const ShardEngineOptions& options,
                             std::optional<ShardPeers> peers)
    : engine_(context, options), peers_(std::move(peers)) {}

Reply RoundExecutor::execute_round(std::span<const Request> requests,
                                   FunctionRef<void()> wait_for_rows) {
  switch (requests.front().header.operation) {
    case Operation::create_table:
      return create_table(requests.front());
    case Operation::save:
    case Operation::load:
    case Operation::continue_task:
      return process_task_chunk(requests.front());
    case Operation::cancel_task:
      cancel_task(requests.front().payload);
      return {};
    case Operation::inspect_table:
      return {.payload =
                  inspect_table(engine_, InspectionRequest::decode(requests.front().payload))};
    default:
      return apply_round(requests, wait_for_rows);
  }
}

Reply RoundExecutor::create_table(const Request& request) {
  const auto [spec, table_index] = parse_json<CreateTableRequest>(request.payload);
  if (table_index < engine_.get_table_count()) return {};
  Reply reply = Reply::from_result(engine_.create_table(parse_table_options(spec)));
  if (peers_) reply = all_reduce_status(std::move(reply));
  if (!reply.is_ok()) engine_.remove_tables_from(table_index);
  return reply;
}

Reply RoundExecutor::apply_round(std::span<const Request> requests,
                                 FunctionRef<void()> wait_for_rows) {
  Context& context = engine_.get_context();
  auto batches = context.make_vector<UpdateBatch>();
  for (const Request& request : requests)
    batches.push_back(make_update_batch(context, request, static_cast<int>(requests.size())));
  const auto prepared = engine_.prepare_batches(batches);
  Reply reply = prepared ? Reply{} : Reply::from_error(prepared.error());
  const auto can_fail = [&](const auto& request) { return can_exceed_capacity(engine_, request); };
  if (peers_ && std::ranges::any_of(requests, can_fail))
    reply = all_reduce_status(std::move(reply));
  if (!reply.is_ok()) return reply;
  reply = apply_requests(engine_, requests, *prepared, wait_for_rows);
  if (requests.front().header.operation == Operation::step) ++step_count_;
  return reply;
}

Reply RoundExecutor::all_reduce_status(Reply local) {
  constexpr Channel kChannel = Channel::between_shards;
  auto& [messenger, topology, timeout] = *peers_;
  const int local_index = engine_.get_shard_index();
  const Tensor statuses = allocate_records<Status>(engine_.get_context(), topology.shard_count);
  static_cast<Status*>(statuses.mutable_raw())[local_index] = local.header.status;
  for (int i = 0; i < topology.shard_count; ++i) {
    if (i == local_index) continue;
    const int rank = topology.get_shard_rank(i);
    messenger.send(rank, kChannel, statuses.slice(local_index, local_index + 1));
    messenger.receive(rank, kChannel, statuses.slice(i, i + 1));
  }
  if (!messenger.wait_until([&] { return messenger.is_idle(kChannel); }, timeout))
    peers_->throw_timeout_error(fmt::format("step {}", step_count_ + 1));
  local.header.status = std::ranges::max(get_records<Status>(statuses));
  return local;
}

void RoundExecutor::cancel_task(std::string_view kept_table_count) {
  task_.reset();
  finished_task_.reset();
  verified_files_.clear();
  if (!kept_table_count.empty()) engine_.remove_tables_from(parse_integer(kept_table_count));
  engine_.get_capacity().recount_charges();
}

// A shard that has finished still gets `continue_task` while others have not.
Reply RoundExecutor::process_task_chunk(const Request& request) {
  const Operation operation = request.header.operation;
  Reply reply;
  try {
    if (operation != Operation::continue_task) {
      CheckpointRequest decoded = CheckpointRequest::decode(request.payload);
      const bool restores_step = decoded.is_verified && !decoded.weights_only;
      step_count_after_task_ = restores_step ? decoded.manifest.step : step_count_;
      keeps_finished_task_ = decoded.verify_only;
      finished_task_.reset();
      task_ = operation == Operation::save
                  ? create_save_task(engine_, decoded.manifest)
                  : create_load_task(engine_, std::move(decoded), peers_, &verified_files_);
    }
    if (!task_) return {};
    if (task_->process_chunk()) return {{.flags = {.task_has_more_work = true}}};
    step_count_ = step_count_after_task_;
    reply.payload = task_->get_result();
    if (keeps_finished_task_) finished_task_ = std::move(task_);
  } catch (const InvalidArgument& error) {
    reply = Reply::from_error({Status::invalid_argument, error.what()});
  } catch (const FileError& error) {
    reply = Reply::from_error({Status::file_error, error.what()});
  } catch (const TableCapacityError& error) {
    reply = Reply::from_error({Status::out_of_memory, error.what()});
  }
  task_.reset();
  return reply;
}

}  // namespace gradshard::detail
