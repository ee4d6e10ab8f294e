#include "worker/api/worker.h"

namespace gradshard::detail {

Worker::Worker(std::shared_ptr<Node> shared_node)
    : node(std::move(shared_node)),
      queue(*node, catalog, [this](auto pushes) { step_buffer.restore_pushes(pushes); }),
      gpu_steps(node->get_context(), catalog, queue),
      planner(node->get_context(), catalog, gpu_steps, node->get_topology().shard_count),
      step_buffer(node->get_context(), planner),
      training{node->get_context(), catalog, planner, queue},
      lookups(training),
      steps(training, step_buffer, gpu_steps),
      collective(*node, queue),
      checkpointer(training, *node, collective, step_buffer) {}

StreamScope Worker::begin_call(Stream stream) {
  check_owner_process(owner_process_id);
  if (!node->is_open()) throw_error("the cluster has been closed");
  queue.throw_unobserved_failure();
  gpu_steps.throw_unobserved_cancellation();
  return {node->get_context(), stream};
}

std::optional<int> Worker::find_table(std::string_view name) {
  if (!catalog.find_table(name) && node->get_mode() == ClusterMode::session)
    queue.get_idle_client().refresh_catalog();
  return catalog.find_table(name);
}

void Worker::finish_all_calls() {
  if (queue.get_client().has_failed()) return;  // The caller may be handling that error already.
  const StreamScope scope(node->get_context(), nullptr);
  queue.finish_all_calls();
  finish_gpu_work();
}

void Worker::finish_gpu_work() {
  if (node->get_mode() != ClusterMode::local) return;
  gpu_steps.read_totals([&] { node->get_context().synchronize(); });
  gpu_steps.throw_unobserved_cancellation();
  planner.throw_deferred_gpu_error();
}

void Worker::close(bool is_unwinding) {
  const StreamScope scope(node->get_context(), nullptr);
  if (!is_unwinding) queue.complete_all_calls();
  try {
    finish_gpu_work();
  } catch (const Error&) {
    log_unobserved_failure(std::current_exception());
  }
  step_buffer.clear();
  queue.close(is_unwinding);
}

}  // namespace gradshard::detail
