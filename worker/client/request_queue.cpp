#include "worker/client/request_queue.h"

#include <algorithm>
#include <ranges>

#include "comm/log.h"
#include "worker/client/lockstep_client.h"
#include "worker/client/rejected_steps.h"

namespace gradshard::detail {

RequestQueue::RequestQueue(Node& node, Catalog& catalog, RestoreGradients restore_gradients)
    : node_(node),
      catalog_(catalog),
      restore_gradients_(std::move(restore_gradients)),
      client_(Client::create(node, catalog)),
      calls_(node.get_context().make_vector<std::shared_ptr<PendingCall>>()) {}

Client& RequestQueue::get_idle_client() {
  complete_all_calls();
  return *client_;
}

std::shared_ptr<PendingCall> RequestQueue::create_call(Operation operation) {
  Context& context = node_.get_context();
  return context.make_shared<PendingCall>(context, RequestHeader{operation});
}

ShardedRows RequestQueue::make_empty_rows(int table_index) {
  Context& context = node_.get_context();
  const Device host = Device::cpu();
  return {
      table_index, context.allocate_tensor({0}, DType::int64, host),
      context.allocate_tensor({0, catalog_.get_options(table_index).dim}, DType::float32, host),
      context.allocate_zeroed_tensor({node_.get_topology().shard_count + 1}, DType::int32, host)};
}

void RequestQueue::start_call(const std::shared_ptr<PendingCall>& call) {
  // NCCL groups run in order, so a request's group must follow those of the previous reply.
  if (node_.get_messenger().has_groups()) complete_all_calls();
  client_->send_call(*call);
  calls_.push_back(call);
  // The limit bounds memory when tickets are dropped.
  while (calls_.size() > client_->get_max_calls_in_flight()) complete_oldest_call();
}

void RequestQueue::overlap_last_step() {
  if (!node_.overlaps_steps()) return;
  while (calls_.size() > 1) complete_oldest_call();
  if (!client_->has_failed()) static_cast<LockstepClient&>(*client_).overlap_step(*calls_.front());
}

void RequestQueue::complete_overlapped_step() {
  if (!node_.has_overlapped_step()) return;
  const StreamScope scope(node_.get_context(), nullptr);
  complete_oldest_call();
}

std::int64_t RequestQueue::report_step_count() {
  return client_->report_step_count() + (node_.has_overlapped_step() ? 1 : 0);
}

void RequestQueue::finish_call(PendingCall& call) {
  while (!call.is_done) complete_oldest_call();
  if (!call.error) return;
  call.is_error_observed = true;
  std::rethrow_exception(call.error);
}

void RequestQueue::finish_all_calls() {
  complete_all_calls();
  for (const auto& call : failed_calls_) {
    if (!call->is_error_observed) finish_call(*call);
  }
}

void RequestQueue::complete_all_calls() {
  while (!calls_.empty()) complete_oldest_call();
}

void RequestQueue::complete_oldest_call() {
  const std::shared_ptr<PendingCall> call = std::move(calls_.front());
  calls_.erase(calls_.begin());
  Context& context = node_.get_context();
  try {
    // The stream of a call whose ticket was dropped may have been destroyed.
    const StreamScope scope(context, call.use_count() > 1 ? call->stream : context.get_stream());
    client_->complete_call(*call);
    call->error = call->input_error;
    skipped_row_reporter_.add_rows(call->reply.skipped_row_count, call->step_count);
  } catch (const std::exception&) {
    call->error = std::current_exception();
    if (call->header.operation == Operation::step) restore_gradients(*call);
  }
  if (call->error) failed_calls_.push_back(call);
  call->is_done = true;
  call->tables.clear();
  call->unrounded_gradients.clear();
}

void RequestQueue::restore_gradients(PendingCall& step) {
  for (const auto& [rows, gradients] : std::views::zip(step.tables, step.unrounded_gradients))
    rows.values = gradients;
  restore_rejected_step_counts(catalog_, step);
  restore_gradients_(step.tables);
}

// The failures are checked round-robin, so that a call's cost does not grow with the number of
// tickets that are waiting to throw theirs.
void RequestQueue::throw_unobserved_failure() {
  constexpr std::size_t kMaxCheckCount = 16;
  complete_overlapped_step();
  client_->rethrow_failure();
  for (std::size_t count = std::min(failed_calls_.size(), kMaxCheckCount); count > 0; --count) {
    std::shared_ptr<PendingCall> call = std::move(failed_calls_.front());
    failed_calls_.pop_front();
    if (call->is_error_observed) continue;
    if (call.use_count() == 1) std::rethrow_exception(call->error);
    failed_calls_.push_back(std::move(call));
  }
}

void RequestQueue::close(bool is_unwinding) {
  for (std::exception_ptr previous; const auto& call : failed_calls_) {
    // The failure of a cluster is the error of all its calls.
    if (std::exchange(previous, call->error) != call->error && !call->is_error_observed)
      log_unobserved_failure(call->error);
  }
  skipped_row_reporter_.flush_warning(client_->get_step_count());
  const auto step_count = std::ranges::count(
      calls_, Operation::step, [](const auto& call) { return call->header.operation; });
  if (step_count > 0)
    log_warning(fmt::format(
        "the cluster was abandoned with {} step(s) in flight, which may not have been applied",
        step_count));

  const bool is_graceful = calls_.empty() && !is_unwinding && !client_->has_failed();
  for (const auto& call : calls_) {
    call->is_done = true;
    call->error = std::make_exception_ptr(InvalidArgument("the cluster has been closed"));
  }
  calls_.clear();
  client_->leave_cluster(is_graceful);
}

void log_unobserved_failure(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    log_warning(fmt::format("an operation that was never waited for failed: {}", cause.what()));
  }
}

}  // namespace gradshard::detail
