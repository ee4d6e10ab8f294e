// The calls of Table on its optimizer state and its keys.

#include "worker/training/table_state.h"

#include <gradshard/table.h>

#include "worker/api/worker.h"
#include "worker/training/assign.h"
#include "worker/training/input_checks.h"

namespace gradshard {

using detail::KeyRecord;
using detail::Operation;
using detail::StreamScope;
using detail::Worker;

namespace {

StreamScope begin_key_call(Worker& worker, int table_index, const char* call_name,
                           Stream stream = nullptr) {
  const detail::CatalogEntry& table = worker.catalog.get_entry(table_index);
  if (!table.options.hashed)
    throw_table_error(table, fmt::format("{} requires a hashed table", call_name));
  return worker.begin_call(stream);
}

}  // namespace

std::int64_t Table::optimizer_state_dim() const {
  return detail::get_optimizer_state_dim(options());
}

Tensor Table::read_optimizer_state(const Tensor& ids, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  return detail::read_optimizer_state(worker_->training, index_, ids);
}

void Table::assign_optimizer_state(const Tensor& ids, const Tensor& state,
                                   const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  if (optimizer_state_dim() > 0) {
    assign_rows(worker_->training,
                {.operation = Operation::assign, .flags = {.selects_optimizer_state = true}},
                worker_->collective.get_rank_in_call(), index_, ids, state);
  } else if (state.numel() > 0) {
    throw_table_error(worker_->catalog.get_entry(index_),
                      fmt::format("Sgd has no optimizer state, but state has shape {}",
                                  to_string(state.shape())));
  }
}

std::int64_t Table::read_step_count(const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  return read_table_step_count(worker_->training, index_);
}

void Table::set_step_count(std::int64_t step_count, const StreamOptions& options) const {
  const StreamScope scope = worker_->begin_call(options.stream);
  set_table_step_count(worker_->training, index_, step_count);
}

Tensor Table::list_keys() const {
  const StreamScope scope = begin_key_call(*worker_, index_, "list_keys");
  std::vector<std::int64_t> keys;
  for (const KeyRecord& record : read_key_records(worker_->training, index_)) {
    if (record.admission_count == 0) keys.push_back(record.key);
  }
  return {std::move(keys)};
}

void Table::erase_keys(const Tensor& keys, const StreamOptions& options) const {
  const StreamScope scope = begin_key_call(*worker_, index_, "erase_keys", options.stream);
  assign_rows(worker_->training, {Operation::erase_keys}, worker_->collective.get_rank_in_call(),
              index_, keys, {});
}

KeyCounters Table::read_key_counters() const {
  const StreamScope scope = begin_key_call(*worker_, index_, "read_key_counters");
  const std::vector<KeyRecord> records = read_key_records(worker_->training, index_);
  KeyCounters result{Tensor::empty({std::ssize(records)}, DType::int64),
                     Tensor::empty({std::ssize(records), detail::kKeyCounterCount}, DType::int32)};
  auto* key = result.keys.mutable_data<std::int64_t>();
  auto* counter = result.counters.mutable_data<std::int32_t>();
  for (const KeyRecord& record : records) {
    *key++ = record.key;
    *counter++ = record.idle_step_count;
    *counter++ = record.admission_count;
  }
  return result;
}

void Table::assign_key_counters(const Tensor& keys, const Tensor& counters,
                                const StreamOptions& options) const {
  const StreamScope scope = begin_key_call(*worker_, index_, "assign_key_counters", options.stream);
  assign_rows(worker_->training, {Operation::assign_key_counters},
              worker_->collective.get_rank_in_call(), index_, keys, counters);
}

}  // namespace gradshard
