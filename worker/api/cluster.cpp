#include <gradshard/cluster.h>

#include <exception>
#include <future>
#include <mutex>
#include <utility>
#include <vector>

#include "comm/in_process_transport.h"
#include "core/base/throw_error.h"
#include "worker/api/make_ticket.h"
#include "worker/client/job_membership.h"
#include "worker/training/pending_gradients.h"
#include "worker/training/pooling.h"

namespace gradshard {

using detail::Node;
using detail::StreamScope;
using detail::throw_error;
using detail::Worker;

namespace {

void check_transport_needs_no_mpi(const ClusterOptions& options) {
  const GpuTransport requested = options.gpu_transport;
  if (requested == GpuTransport::automatic || requested == GpuTransport::pinned) return;
  throw_error("the GPU transport {} requires Cluster::mpi or Cluster::from_rendezvous",
              to_string(requested));
}

}  // namespace

Cluster Cluster::local(const ClusterOptions& options) {
  check_transport_needs_no_mpi(options);
  return Cluster(
      std::make_shared<Node>(std::move(detail::make_in_process_transports(1)[0]), options));
}

Cluster Cluster::connect(const std::vector<std::string>& addresses, const ConnectOptions& options) {
  Cluster cluster(Node::create_service_client(addresses, options));
  const StreamScope scope = cluster.get_worker()->begin_call(nullptr);
  Worker& worker = *cluster.worker_;
  connect_to_service(static_cast<detail::SessionClient&>(worker.queue.get_client()), worker.catalog,
                     worker.node->get_job(), worker.node->get_rank());
  return cluster;
}

void Cluster::run_threads(int ranks, const ClusterOptions& options,
                          const std::function<void(Cluster&)>& program) {
  check_transport_needs_no_mpi(options);
  detail::validate_cluster_options(options, ranks);
  std::vector<Cluster> clusters;
  for (auto& transport : detail::make_in_process_transports(ranks))
    clusters.push_back(Cluster(std::make_shared<Node>(std::move(transport), options)));
  // A rank's own failure is more informative than the PeerErrors that it causes on the others.
  std::mutex mutex;
  std::exception_ptr local_failure;
  std::exception_ptr peer_failure;
  const auto run_rank = [&](int rank) {
    const auto record_failure = [&](std::exception_ptr& failure) {
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
    };
    try {
      Cluster cluster = std::move(clusters[rank]);
      program(cluster);
    } catch (const PeerError&) {
      record_failure(peer_failure);
    } catch (...) {
      record_failure(local_failure);
    }
  };
  {
    // Their destructors join. std::jthread would make the wheel require GCC 16's libstdc++.
    std::vector<std::future<void>> threads;
    for (int rank = 1; rank < ranks; ++rank)
      threads.push_back(std::async(std::launch::async, run_rank, rank));
    run_rank(0);
  }
  if (local_failure || peer_failure)
    std::rethrow_exception(local_failure ? local_failure : peer_failure);
}

Cluster::Cluster(std::shared_ptr<Node> node)
    : node_(std::move(node)), owner_process_id_(detail::get_process_id()) {
  if (is_worker()) worker_ = std::make_shared<Worker>(node_);
}

Cluster::Cluster(Cluster&& other) noexcept = default;

Cluster& Cluster::operator=(Cluster&& other) noexcept {
  Cluster previous(std::move(other));
  std::swap(node_, previous.node_);
  std::swap(worker_, previous.worker_);
  std::swap(owner_process_id_, previous.owner_process_id_);
  return *this;
}

Cluster::~Cluster() { leave_cluster(node_ && node_->is_unwinding()); }

void Cluster::close() && {
  try {
    if (node_ && worker_ && owner_process_id_ == detail::get_process_id())
      worker_->finish_all_calls();
  } catch (const Error&) {
    leave_cluster(false);
    throw;
  }
  leave_cluster(false);
}

void Cluster::abandon() && { leave_cluster(true); }

void Cluster::leave_cluster(bool has_failed) noexcept {
  if (!node_) return;
  if (owner_process_id_ != detail::get_process_id()) {
    detail::leak_object(std::move(worker_));
    return detail::leak_object(std::move(node_));
  }
  if (has_failed) node_->cancel_overlapped_step();
  try {
    if (worker_) worker_->close(has_failed);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This rank's work is done. The ranks that are still working have been notified of the failure.
  }
  std::exchange(node_, nullptr)->close();
}

Node& Cluster::get_node() const {
  if (!node_) throw_error("the cluster has been closed or moved from");
  return *node_;
}

const std::shared_ptr<Worker>& Cluster::get_worker() const {
  if (!is_worker()) throw_error("rank {} is a dedicated server: it can only call serve()", rank());
  return worker_;
}

int Cluster::get_table_index(const Table& table) const {
  if (table.worker_ != worker_)
    throw_error("table '{}' belongs to another cluster", table.options().name);
  return table.index_;
}

std::vector<int> Cluster::get_table_indices(Several<Table> tables) const {
  std::vector<int> table_indices;
  table_indices.reserve(tables.size());
  for (const Table& table : tables) table_indices.push_back(get_table_index(table));
  return table_indices;
}

int Cluster::rank() const { return get_node().get_rank(); }
int Cluster::workers() const { return get_node().get_topology().worker_count; }
int Cluster::shards() const { return get_node().get_topology().shard_count; }
Consistency Cluster::consistency() const { return get_node().get_job().consistency; }
bool Cluster::is_service() const { return get_node().get_service() != nullptr; }

std::int64_t Cluster::steps() const { return get_worker()->queue.report_step_count(); }

Traffic Cluster::traffic(int peer_rank) const {
  const detail::Messenger& messenger = get_node().get_messenger();
  if (peer_rank < 0 || peer_rank >= messenger.get_rank_count())
    throw_error("a cluster of {} ranks has no rank {}", messenger.get_rank_count(), peer_rank);
  return {messenger.get_peer(peer_rank).bytes_sent, messenger.get_peer(peer_rank).bytes_received};
}

GpuTransport Cluster::gpu_transport() const {
  return get_node().get_messenger().get_gpu_transport();
}

int Cluster::serve() {
  detail::check_owner_process(owner_process_id_);
  if (is_worker())
    throw_error("rank {} is a worker: only a dedicated server calls serve()", rank());
  node_->serve_shard(detail::kNoTimeout);
  node_->get_messenger().wait_for_sends(node_->get_timeout());
  return 0;
}

Table Cluster::table(const TableOptions& options) {
  const StreamScope scope = get_worker()->begin_call(nullptr);
  return {worker_, worker_->queue.get_idle_client().create_table(options)};
}

Table Cluster::find_table(std::string_view name) const {
  const StreamScope scope = get_worker()->begin_call(nullptr);
  const std::optional<int> table_index = worker_->find_table(name);
  if (!table_index) throw_error("there is no table '{}'", name);
  return {worker_, *table_index};
}

std::vector<Table> Cluster::tables() const {
  std::vector<Table> all;
  all.reserve(get_worker()->catalog.get_table_count());
  for (int table_index = 0; table_index < worker_->catalog.get_table_count(); ++table_index)
    all.push_back({worker_, table_index});
  return all;
}

bool Cluster::has_table(std::string_view name) const {
  return get_worker()->catalog.find_table(name).has_value();
}

Found Cluster::lookup(Several<TableIds> tables, const StreamOptions& options) {
  return lookup_async(tables, options).wait();
}

Ticket<Found> Cluster::lookup_async(Several<TableIds> tables, const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  auto parts = scope.get_context().make_vector<detail::LookupPart>();
  for (const auto& [table, ids, out, dtype] : tables)
    parts.push_back({get_table_index(table), ids, out, dtype});
  return make_ticket_for(worker_, worker_->lookups.start_lookup(parts));
}

Found Cluster::pool(Several<TableBags> tables, const StreamOptions& options) {
  return pool_async(tables, options).wait();
}

Ticket<Found> Cluster::pool_async(Several<TableBags> tables, const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  auto table_indices = scope.get_context().make_vector<int>();
  for (const TableBags& part : tables) table_indices.push_back(get_table_index(part.table));
  const auto make_part = [&](std::size_t i) {
    return make_pooled_part(worker_->catalog, table_indices[i], tables[i].bags, tables[i].options);
  };
  return make_ticket_for(worker_, worker_->lookups.start_lookup(table_indices, make_part));
}

Plan Cluster::plan(Several<TableBags> tables, const RunOptions& options) const {
  const StreamScope scope = options.workspace != nullptr ? StreamScope(options)
                                                         : get_worker()->begin_call(options.stream);
  auto parts = scope.get_context().make_vector<detail::LookupPart>();
  for (const auto& [table, bags, pool_options] : tables)
    parts.push_back(
        make_pooled_part(get_worker()->catalog, get_table_index(table), bags, pool_options));
  return Plan(plan_bags(get_worker()->training, scope.get_context(), parts));
}

Found Cluster::pool(const Plan& plan, const StreamOptions& options) {
  return pool_async(plan, options).wait();
}

Ticket<Found> Cluster::pool_async(const Plan& plan, const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  worker_->catalog.check_id(plan.bags().catalog_id, "plan");
  return make_ticket_for(worker_,
                         worker_->lookups.start_lookup(plan.bags().parts, plan.bags().plans));
}

Tensor Cluster::gradient_of_weights(const Found& found, int index, const Tensor& gradient,
                                    const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return compute_weight_gradient(worker_->training, found.lookups(), index, gradient);
}

std::vector<Table> Cluster::get_pushed_tables() const {
  std::vector<Table> pushed;
  for (int table_index = 0; table_index < get_worker()->catalog.get_table_count(); ++table_index) {
    if (worker_->step_buffer.has_table(table_index)) pushed.push_back({worker_, table_index});
  }
  return pushed;
}

void Cluster::discard_pushes(const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  worker_->steps.discard_pushes();
}

std::vector<double> Cluster::compute_push_norms(Several<Table> tables, const NormOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  std::vector<double> norms = detail::compute_push_norms(
      worker_->training, worker_->step_buffer, get_table_indices(tables), options.order,
      consistency() == Consistency::sync && workers() > 1);
  if (options.reduction == Reduction::mean) {
    for (double& norm : norms) norm /= workers();
  }
  return norms;
}

void Cluster::push(const Found& found, Several<Tensor> gradients, const StreamOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  worker_->steps.push_lookup(found.lookups(), gradients);
}

StepReport Cluster::step(const StepOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return worker_->steps.finish_step(worker_->steps.start_step(options));
}

StepReport Cluster::step(const Found& found, const Tensor& gradients, const StepOptions& options) {
  return step(found, Several<Tensor>(&gradients, 1), options);
}

StepReport Cluster::step(const Found& found, Several<Tensor> gradients,
                         const StepOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return worker_->steps.finish_step(worker_->steps.start_step(found.lookups(), gradients, options));
}

Ticket<StepReport> Cluster::step_async(const StepOptions& options) {
  return start_async_step(get_worker(), options.stream,
                          [&](Worker& worker) { return worker.steps.start_step(options); });
}

Ticket<StepReport> Cluster::step_async(const Found& found, const Tensor& gradients,
                                       const StepOptions& options) {
  return step_async(found, Several<Tensor>(&gradients, 1), options);
}

Ticket<StepReport> Cluster::step_async(const Found& found, Several<Tensor> gradients,
                                       const StepOptions& options) {
  return start_async_step(get_worker(), options.stream, [&](Worker& worker) {
    return worker.steps.start_step(found.lookups(), gradients, options);
  });
}

StepReport Cluster::step_tables(Several<Table> tables, const StepOptions& options) {
  return step_tables_async(tables, options).wait();
}

Ticket<StepReport> Cluster::step_tables_async(Several<Table> tables, const StepOptions& options) {
  return start_async_step(get_worker(), options.stream, [&](Worker& worker) {
    return worker.steps.start_partial_step(get_table_indices(tables), options);
  });
}

void Cluster::barrier() {
  const StreamScope scope = get_worker()->begin_call(nullptr);
  worker_->collective.wait_at_barrier();
}

void Cluster::save(const std::filesystem::path& folder, const SaveOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  worker_->checkpointer.save_checkpoint(folder, options, std::nullopt);
}

std::filesystem::path Cluster::save_next(const std::filesystem::path& series, int keep,
                                         const SaveOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return worker_->checkpointer.save_checkpoint(series, options, keep);
}

Loaded Cluster::load(const std::filesystem::path& folder, const LoadOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return worker_->checkpointer.load_checkpoint(folder, options);
}

std::optional<Loaded> Cluster::load_newest(const std::filesystem::path& series,
                                           const LoadOptions& options) {
  const StreamScope scope = get_worker()->begin_call(options.stream);
  return worker_->checkpointer.load_newest_checkpoint(series, options);
}

}  // namespace gradshard
