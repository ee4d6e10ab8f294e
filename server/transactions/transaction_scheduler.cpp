#include "server/transactions/transaction_scheduler.h"

#include <algorithm>
#include <ranges>

namespace gradshard::detail {
namespace {

/// Leaves a stored count far from overflow.
constexpr std::int64_t kMaxCount = INT64_MAX / 2 + 1;

}  // namespace

TransactionScheduler::TransactionScheduler(JobConfig config) : config_(std::move(config)) {
  if (config_.epoch > 0 || get_worker_count() != 0) config_.options.validate();
  workers_.resize(get_worker_count());
  requests_.resize(get_worker_count());
  batches_.resize(get_worker_count());
  worker_replies_.resize(get_worker_count());
  for (auto [worker, step_count] : std::views::zip(workers_, config_.step_counts)) {
    if (!is_index_in_range(step_count, kMaxCount))
      throw_error("step count {} is out of range", step_count);
    worker.step_count = step_count;
  }
}

TransactionScheduler::TransactionScheduler(const LogMetadata& metadata)
    : TransactionScheduler(metadata.state.job) {
  if (metadata.state.workers.size() != workers_.size() ||
      metadata.worker_replies.size() != workers_.size()) {
    throw_error("it has {} worker states and {} replies, expected {} of each",
                metadata.state.workers.size(), metadata.worker_replies.size(), workers_.size());
  }
  is_closed_ = metadata.state.is_job_closed;
  workers_ = metadata.state.workers;
  for (WorkerState& worker : workers_) {
    if (!is_index_in_range(worker.last_applied_transaction_id, kMaxCount) ||
        !is_index_in_range(worker.step_count, kMaxCount) ||
        !is_index_in_range(worker.barrier_count, kMaxCount)) {
      throw_error("a worker's transaction id {}, step count {} or barrier count {} is out of range",
                  worker.last_applied_transaction_id, worker.step_count, worker.barrier_count);
    }
    worker.last_committed_transaction_id = worker.last_applied_transaction_id;
  }
  collective_reply_ = metadata.collective_reply;
  worker_replies_ = metadata.worker_replies;
}

void TransactionScheduler::write_state(ShardState& state, bool includes_workers) const {
  state.job = config_;
  state.is_job_closed = is_closed_;
  if (includes_workers) state.workers = workers_;
}

void TransactionScheduler::write_replies(LogMetadata& metadata) const {
  metadata.collective_reply = collective_reply_;
  metadata.worker_replies = worker_replies_;
}

const WorkerState& TransactionScheduler::get_worker(int worker_index) const {
  if (!is_index_in_range(worker_index, get_worker_count()))
    throw_error("a job of {} workers has no worker {}", get_worker_count(), worker_index);
  return workers_[worker_index];
}

const Request* TransactionScheduler::get_open_transaction(int worker_index) const {
  const Request& request = requests_[worker_index];
  return get_traits(request.header.operation).is_transaction ? &request : nullptr;
}

const Reply& TransactionScheduler::get_last_reply(int worker_index) const {
  return worker_replies_[worker_index] ? *worker_replies_[worker_index] : collective_reply_;
}

void TransactionScheduler::add_incarnation(int worker_index, const JoinRequest& join) {
  const std::int64_t previous = get_worker(worker_index).incarnation;
  if (join.incarnation <= previous)
    throw_error("cannot join as worker {}: incarnation must be above {}, got {}", worker_index,
                previous, join.incarnation);
  WorkerState& worker = workers_[worker_index];
  worker.incarnation = join.incarnation;
  worker.has_left = worker.is_past_last_barrier = false;
  requests_[worker_index].header.flags.is_inherited = true;
  if (join.is_first_join && worker.has_committed_transaction()) {
    --worker.last_committed_transaction_id;
    --committed_count_;
  }
  if (previous == 0) return;
  for (WorkerState& other : workers_) other.is_rejoin_expected = other.has_left;
}

void TransactionScheduler::record_repeated_barrier(int worker_index, bool is_passed) {
  get_worker(worker_index);
  workers_[worker_index].is_past_last_barrier = is_passed;
  if (!is_passed) workers_[worker_index].barrier_count = 0;
}

void TransactionScheduler::record_leave(int worker_index) {
  get_worker(worker_index);
  workers_[worker_index].has_left = true;
  workers_[worker_index].barrier_count = 0;
}

void TransactionScheduler::set_step_counts(std::int64_t step_count) {
  for (WorkerState& worker : workers_) worker.step_count = step_count;
}

void TransactionScheduler::check_can_prepare(int worker_index, std::int64_t transaction_id) const {
  const WorkerState& worker = get_worker(worker_index);
  const std::int64_t next_id = worker.last_applied_transaction_id + 1;
  if (worker.has_committed_transaction())
    throw_error("cannot prepare transaction {} of worker {}: transaction {} is not applied yet",
                transaction_id, worker_index, next_id);
  if (transaction_id != next_id)
    throw_error("cannot prepare transaction {} of worker {}: expected transaction {}",
                transaction_id, worker_index, next_id);
}

void TransactionScheduler::add_prepared(int worker_index, Request request, PreparedBatch batch) {
  WorkerState& worker = workers_[worker_index];
  if (request.header.flags.is_auto_commit) {
    ++worker.last_committed_transaction_id;
    ++committed_count_;
  }
  worker.is_past_last_barrier |=
      request.header.operation == Operation::step && !request.header.flags.is_inherited;
  replace_request(worker_index, std::move(request), std::move(batch));
}

void TransactionScheduler::replace_request(int worker_index, Request request, PreparedBatch batch) {
  requests_[worker_index] = std::move(request);
  batches_[worker_index] = std::move(batch);
}

void TransactionScheduler::commit_transaction(int worker_index, std::int64_t transaction_id) {
  const WorkerState& worker = get_worker(worker_index);
  if (transaction_id != worker.last_committed_transaction_id + 1 ||
      worker.has_committed_transaction() || get_open_transaction(worker_index) == nullptr) {
    throw_error(
        "cannot commit transaction {} of worker {}: the last committed transaction on this shard "
        "is {}; --data may have been restored from an older backup",
        transaction_id, worker_index, worker.last_committed_transaction_id);
  }
  ++workers_[worker_index].last_committed_transaction_id;
  ++committed_count_;
}

bool TransactionScheduler::is_in_collective(int worker_index) const {
  return workers_[worker_index].has_committed_transaction() &&
         (config_.options.consistency == Consistency::sync ||
          requests_[worker_index].header.operation == Operation::all_gather);
}

bool TransactionScheduler::counts_toward_staleness(int worker_index) const {
  return !is_closed_ && !workers_[worker_index].has_left && !is_in_collective(worker_index);
}

bool TransactionScheduler::has_waiting_collective() const {
  return std::ranges::any_of(std::views::iota(0, get_worker_count()),
                             [&](int worker_index) { return is_in_collective(worker_index); });
}

std::int64_t TransactionScheduler::get_min_step_count() const {
  std::int64_t min_step_count = INT64_MAX;
  for (int i = 0; i < get_worker_count(); ++i) {
    if (counts_toward_staleness(i))
      min_step_count = std::min(min_step_count, workers_[i].step_count);
  }
  return min_step_count;
}

bool TransactionScheduler::is_at_staleness_bound(int worker_index) const {
  return config_.options.consistency == Consistency::bounded &&
         workers_[worker_index].step_count - config_.options.staleness >= get_min_step_count();
}

std::int64_t TransactionScheduler::get_required_step_count(int worker_index) const {
  const RequestHeader& header = requests_[worker_index].header;
  const bool is_bounded = config_.options.consistency == Consistency::bounded &&
                          header.operation == Operation::step && !header.flags.is_superseded;
  return is_bounded ? workers_[worker_index].step_count + 1 - config_.options.staleness : 0;
}

std::optional<WorkerRange> TransactionScheduler::find_ready_workers() const {
  const int worker_count = get_worker_count();
  if (committed_count_ == 0) return std::nullopt;
  const auto is_collective = [&](int worker_index) { return is_in_collective(worker_index); };
  if (committed_count_ == worker_count &&
      std::ranges::all_of(std::views::iota(0, worker_count), is_collective)) {
    return WorkerRange{0, worker_count};
  }
  if (config_.options.consistency == Consistency::sync) return std::nullopt;
  const std::int64_t min_step_count = get_min_step_count();
  for (int i = 0; i < worker_count; ++i) {
    if (workers_[i].has_committed_transaction() && !is_in_collective(i) &&
        get_required_step_count(i) <= min_step_count) {
      return WorkerRange{i, i + 1};
    }
  }
  return std::nullopt;
}

std::span<const Request> TransactionScheduler::get_requests(WorkerRange workers) const {
  return {requests_.begin() + workers.first, requests_.begin() + workers.end};
}

std::span<const PreparedBatch> TransactionScheduler::get_batches(WorkerRange workers) const {
  return {batches_.begin() + workers.first, batches_.begin() + workers.end};
}

void TransactionScheduler::record_success(int worker_index) {
  WorkerState& worker = workers_[worker_index];
  const Request& request = requests_[worker_index];
  if (request.header.operation == Operation::step && !request.header.flags.is_superseded) {
    ++worker.step_count;
    worker.barrier_count = 0;
  } else if (request.header.operation == Operation::all_gather &&
             decode_string_list(request.payload).front() == kBarrierName) {
    ++worker.barrier_count;
    worker.is_past_last_barrier |= !request.header.flags.is_inherited;
  }
}

void TransactionScheduler::finish_transactions(WorkerRange workers, Reply reply) {
  committed_count_ -= workers.end - workers.first;
  for (int i = workers.first; i < workers.end; ++i) {
    if (reply.is_ok()) record_success(i);
    ++workers_[i].last_applied_transaction_id;
    worker_replies_[i].reset();
    if (reply.is_ok() && requests_[i].header.flags.skips_result)
      worker_replies_[i] = Reply{reply.header};
    requests_[i] = {};
    batches_[i] = {};
  }
  if (workers.end - workers.first == get_worker_count()) {
    collective_reply_ = std::move(reply);
  } else {
    worker_replies_[workers.first] = std::move(reply);
  }
}

std::vector<int> TransactionScheduler::get_awaited_workers(
    std::span<const int> worker_indices) const {
  bool has_collective = false;
  std::int64_t required_step_count = 0;
  for (const int i : worker_indices) {
    has_collective |= is_in_collective(i);
    if (workers_[i].has_committed_transaction())
      required_step_count = std::max(required_step_count, get_required_step_count(i));
  }
  std::vector<int> awaited;
  for (int i = 0; i < get_worker_count(); ++i) {
    if ((has_collective && !is_in_collective(i)) ||
        (counts_toward_staleness(i) && workers_[i].step_count < required_step_count)) {
      awaited.push_back(i);
    }
  }
  return awaited;
}

}  // namespace gradshard::detail
