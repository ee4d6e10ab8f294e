#include "worker/client/round_client.h"

#include "server/protocol/table_checks.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {

int RoundClient::create_table(const TableOptions& options) {
  const std::optional<int> existing = catalog_.find_table(options.name);
  PendingCall call(node_.get_context(), {Operation::create_table},
                   fmt::format("table '{}'", options.name));
  const Expected<> validation = capture_error([&] {
    check_table_options(options);
    const std::string spec = serialize_table_options(options);
    const std::string existing_spec =
        existing ? serialize_table_options(catalog_.get_options(*existing)) : spec;
    if (spec != existing_spec)
      throw_error("table '{}' exists with other options: {}", options.name, existing_spec);
    if (node_.get_topology().get_shard_index(node_.get_rank()) >= 0)
      node_.get_context().get_backend(options.device);  // Selects this rank's GPU.
    call.payload =
        serialize_json(CreateTableRequest{spec, existing.value_or(catalog_.get_table_count())});
  });
  if (!validation) {  // The other workers are waiting for this one's request.
    call.header = {Operation::abort};
    const std::string message =
        fmt::format("rank {} called table with options that were rejected: {}", node_.get_rank(),
                    validation.error().message);
    call.payload = RequestError{Status::mismatch, message}.encode();
  }
  table_device_ = options.device;
  try {
    run_call(call);
  } catch (const MismatchError&) {
    if (validation) throw;
  }
  if (!validation) throw_status_error(validation.error());
  return existing ? *existing : catalog_.add_table(options);
}

void RoundClient::remove_tables_from(int table_index) {
  PendingCall call(node_.get_context(), {Operation::cancel_task}, "cancelling a load",
                   std::to_string(table_index));
  run_call(call);
  catalog_.remove_tables_from(table_index);
}

void RoundClient::connect_gpus_for(const PendingCall& call) {
  if (call.header.operation == Operation::create_table && call.reply.status != Status::mismatch &&
      table_device_.is_cuda()) {
    node_.get_messenger().connect_gpus(table_device_);
  }
}

std::vector<std::string> RoundClient::run_checkpoint_task(Operation operation,
                                                          const std::string& description,
                                                          std::string payload) {
  std::vector<std::string> results(node_.get_topology().shard_count);
  try {
    for (;; operation = Operation::continue_task) {
      PendingCall call(node_.get_context(), {operation}, description, std::exchange(payload, {}));
      run_call(call);
      for (std::size_t i = 0; i < call.reply_payloads.size(); ++i)
        results[i] += call.reply_payloads[i];
      if (!call.reply.flags.task_has_more_work) return results;
    }
  } catch (const MismatchError&) {
    throw;
  } catch (const Error&) {
    PendingCall cancel(node_.get_context(), {Operation::cancel_task}, description);
    run_call(cancel);  // The shards that did not fail still have their task.
    throw;
  }
}

}  // namespace gradshard::detail
