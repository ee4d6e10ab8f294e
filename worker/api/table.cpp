#include <gradshard/table.h>

#include "core/base/throw_error.h"
#include "core/sparse/coordinates.h"
#include "worker/api/make_ticket.h"
#include "worker/training/assign.h"
#include "worker/training/input_checks.h"
#include "worker/training/pending_gradients.h"
#include "worker/training/pooling.h"

namespace gradshard {

using detail::LookupState;
using detail::StreamScope;
using detail::Worker;

namespace {

std::shared_ptr<LookupState> start_mask_lookup(Worker& worker, int table_index,
                                               detail::FunctionRef<Tensor()> get_checked_ids) {
  return worker.lookups.start_lookup({&table_index, 1}, [&](std::size_t) {
    return detail::LookupPart{table_index, get_checked_ids()};
  });
}

void check_has_sparse_rows(const Worker& worker, int table_index, const char* parameter,
                           const CooTensor& tensor) {
  check_sparse_shape(worker.catalog.get_entry(table_index), parameter, tensor.shape());
  if (tensor.sparse_dim() > 0) return;
  throw_table_error(worker.catalog.get_entry(table_index),
                    fmt::format("{} has no sparse dimension", parameter));
}

void assign_table(Worker& worker, int table_index, const std::optional<Tensor>& ids,
                  const Tensor& weights) {
  assign_rows(worker.training, {detail::Operation::assign}, worker.collective.get_rank_in_call(),
              table_index, ids, weights);
  worker.catalog.get_entry(table_index).was_found_unassigned = false;
}

}  // namespace

const Tensor& Found::values(int index) const {
  if (index < 0 || index >= size()) {
    detail::throw_error("a lookup in {} tables has no values at index {}", size(), index);
  }
  return state_->get_results()[index];
}

int Found::size() const { return static_cast<int>(state_->get_results().size()); }

const TableOptions& Table::options() const { return worker_->catalog.get_options(index_); }

std::uint64_t Table::uid() const {
  return worker_->catalog.get_id() << 32 | static_cast<std::uint32_t>(index_);
}

Found Table::lookup(const Tensor& ids, const LookupOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  const detail::LookupPart part{index_, ids, options.out, options.dtype};
  return worker_->lookups.finish_lookup(worker_->lookups.start_lookup({&part, 1}));
}

Ticket<Found> Table::lookup_async(const Tensor& ids, const LookupOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  const detail::LookupPart part{index_, ids, options.out, options.dtype};
  return make_ticket_for(worker_, worker_->lookups.start_lookup({&part, 1}));
}

Found Table::pool(const RaggedTensor& bags, const PoolOptions& options, Stream stream) const {
  const StreamScope scope = worker_->begin_call(stream);
  const auto make_part = [&](std::size_t) {
    return make_pooled_part(worker_->catalog, index_, bags, options);
  };
  return worker_->lookups.finish_lookup(worker_->lookups.start_lookup({&index_, 1}, make_part));
}

SelectedRows Table::sparse_mask(const SelectedRows& mask, const StreamOptions& options) const {
  return sparse_mask_async(mask, options).wait();
}

CooTensor Table::sparse_mask(const CooTensor& mask, const StreamOptions& options) const {
  return sparse_mask_async(mask, options).wait();
}

CompressedTensor Table::sparse_mask(const CompressedTensor& mask,
                                    const StreamOptions& options) const {
  return sparse_mask_async(mask, options).wait();
}

Ticket<SelectedRows> Table::sparse_mask_async(const SelectedRows& mask,
                                              const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  const auto lookup = start_mask_lookup(*worker_, index_, [&] {
    check_sparse_shape(worker_->catalog.get_entry(index_), "the mask", {mask.height(), mask.dim()});
    return mask.rows();
  });
  return make_ticket(worker_, [=, rows = mask.rows(), height = mask.height()](Worker& worker) {
    return SelectedRows(rows, worker.lookups.finish_lookup(lookup).values(), height);
  });
}

Ticket<CooTensor> Table::sparse_mask_async(const CooTensor& mask,
                                           const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  detail::Context& context = scope.get_context();
  // For single elements, each distinct row is pulled once and its elements are gathered afterwards.
  detail::RowPlan plan;
  Tensor columns;
  const auto lookup = start_mask_lookup(*worker_, index_, [&] {
    check_has_sparse_rows(*worker_, index_, "the mask", mask);
    if (mask.sparse_dim() == 1) return mask.indices()[0];
    worker_->planner.throw_deferred_gpu_error();
    run_with_table_context(worker_->catalog.get_entry(index_),
                           [&] { check_indices(context, mask); });
    plan = plan_rows(
        context,
        {.ids = mask.indices()[0], .row_count = mask.shape()[0], .needs_inverse_index = true});
    columns = context.allocate_tensor({mask.nnz()}, mask.indices().dtype(), mask.device());
    context.copy_tensor(mask.indices()[1], columns);
    return plan.rows;
  });
  return make_ticket(worker_, [=](Worker& worker) {
    const Tensor rows = worker.lookups.finish_lookup(lookup).values();
    if (mask.sparse_dim() == 1) return mask.with_values(rows);
    return mask.with_values(
        gather_matrix_elements(worker.training.context, rows, plan.inverse, columns));
  });
}

Ticket<CompressedTensor> Table::sparse_mask_async(const CompressedTensor& mask,
                                                  const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  auto cells = sparse_mask_async(mask.to_coo(scope.get_context().get_run_options()), options);
  return make_ticket(
      worker_, [=](Worker& /*worker*/) mutable { return mask.with_values(cells.wait().values()); });
}

void Table::push(const Found& found, const Tensor& gradients, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  const auto& tables = found.lookups().table_indices;
  if (tables.size() != 1 || tables.front() != index_) {
    detail::throw_error("table '{}': push requires a lookup in only this table",
                        this->options().name);
  }
  worker_->steps.push_lookup(found.lookups(), {&gradients, 1});
}

void Table::push(const SelectedRows& gradient, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  check_sparse_shape(worker_->catalog.get_entry(index_), "the gradient",
                     {gradient.height(), gradient.dim()});
  worker_->steps.push_rows(index_, gradient.rows(), gradient.values());
}

void Table::push(const CooTensor& gradient, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  check_has_sparse_rows(*worker_, index_, "the gradient", gradient);
  if (gradient.sparse_dim() == 2)
    worker_->planner.throw_deferred_gpu_error();  // Coalescing waits for the GPU.
  const SelectedRows rows = run_with_table_context(worker_->catalog.get_entry(index_), [&] {
    return gradient.to_selected_rows(scope.get_context().get_run_options());
  });
  worker_->steps.push_rows(index_, rows.rows(), rows.values());
}

void Table::push(const CompressedTensor& gradient, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  push(gradient.to_coo(scope.get_context().get_run_options()), options);
}

bool Table::has_pushes() const { return worker_->step_buffer.has_table(index_); }

void Table::discard_pushes(const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  worker_->steps.discard_pushes(index_);
}

void Table::scale_pushes(double factor, const StreamOptions& options) const {
  const auto rounded_factor = static_cast<float>(factor);
  scale_pushes(Tensor(&rounded_factor, {1}), options);
}

void Table::scale_pushes(const Tensor& factor, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  if (factor.numel() != 1 || !detail::is_weight_type(factor.dtype())) {
    throw_table_error(
        worker_->catalog.get_entry(index_),
        fmt::format("factor must be one float32, float16 or bfloat16, not {} with shape {}",
                    to_string(factor.dtype()), to_string(factor.shape())));
  }
  worker_->queue.complete_all_calls();  // A rejected step returns its gradients to the buffer.
  worker_->step_buffer.scale_table(index_,
                                   scope.get_context().convert_dtype(factor, DType::float32));
}

PushedRows Table::read_pushes(const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  return detail::read_pushes(worker_->training, worker_->step_buffer, index_);
}

void Table::assign(const Tensor& ids, const Tensor& weights, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  assign_table(*worker_, index_, ids, weights);
}

void Table::assign_all(const Tensor& weights, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  assign_table(*worker_, index_, std::nullopt, weights);
}

bool Table::was_found_trained() const {
  return worker_->catalog.get_entry(index_).was_found_trained;
}

bool Table::was_found_unassigned() const {
  return worker_->catalog.get_entry(index_).was_found_unassigned;
}

std::optional<std::int64_t> Table::loaded_step() const {
  return worker_->catalog.get_entry(index_).loaded_step;
}

double Table::learning_rate() const { return worker_->catalog.get_entry(index_).learning_rate; }

double Table::configured_learning_rate() const {
  const auto& learning_rates = worker_->configured_learning_rates;
  const auto found = learning_rates.find(index_);
  return found != learning_rates.end() ? found->second
                                       : detail::get_optimizer_learning_rate(options().optimizer);
}

void Table::set_learning_rate(double lr, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  worker_->training.set_learning_rate(index_, lr);
  worker_->configured_learning_rates[index_] = lr;
}

double Table::beta1() const {
  return worker_->catalog.get_entry(index_).beta1.value_or(detail::get_adam(options()).beta1);
}

void Table::set_beta1(double beta1, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  detail::check_beta1(this->options(), beta1);
  worker_->catalog.get_entry(index_).beta1 = beta1;
  // For the replays of a CUDA graph.
  if (detail::ShardEngine* engine = worker_->queue.get_client().get_local_engine())
    engine->get_table(index_).get_optimizer().set_beta1(scope.get_context(), beta1);
}

}  // namespace gradshard
