#include "tests/simulation/workload/clients.h"

#include <gradshard/error.h>

#include <deque>
#include <ranges>

#include "tests/simulation/environment/failure.h"
#include "tests/simulation/workload/shard.h"

namespace gradshard::simulation {
namespace {

using namespace std::chrono_literals;

/// Simulates computation between two calls.
void sleep_randomly(Environment& environment, Duration max_duration) {
  Process& process = *Environment::get_current_process();
  process.sleep(environment.random.draw_duration(max_duration));
  process.throw_if_killed();
}

Cluster connect_to_service(const Scenario& scenario, ConnectOptions options) {
  std::vector<std::string> addresses;
  addresses.reserve(scenario.shard_count);
  for (int shard = 0; shard < scenario.shard_count; ++shard)
    addresses.push_back(get_shard_address(shard));
  options.threads = 1;
  options.timeout = 20s;  // Far longer than any outage, so a PeerError is a failure of the run.
  return Cluster::connect(addresses, options);
}

/// Whether another job may run while this one has no worker.
bool may_have_visitor(const JobModel& model) {
  return model.get_job().worker_count == 1 && model.has_restarted_worker();
}

/// Retries while another job is live, if `model` allows for one.
Cluster open_job(Environment& environment, const Scenario& scenario, const JobModel& model,
                 const ConnectOptions& options) {
  const Duration deadline = environment.scheduler.get_time() + 15s;
  for (;;) {
    const bool may_other_job_be_live = !model.has_initial_state() || may_have_visitor(model);
    try {
      return connect_to_service(scenario, options);
    } catch (const InvalidArgument& error) {
      if (!may_other_job_be_live || environment.scheduler.get_time() > deadline) throw;
      environment.trace.record(Event::retry, "connect: {}", error.what());
    }
    sleep_randomly(environment, 300ms);
  }
}

Cluster join_job(Environment& environment, const Scenario& scenario, const JobModel& model,
                 int worker) {
  if (may_have_visitor(model) && environment.random.draw_bool(0.5)) {
    open_job(environment, scenario, model, {.job = "visitor"});
    environment.trace.record(Event::job_suspension);
  }
  const Job& job = model.get_job();
  return open_job(environment, scenario, model,
                  {.worker = worker,
                   .workers = job.worker_count,
                   .job = job.name,
                   .consistency = job.consistency,
                   .staleness = job.staleness});
}

/// The placement that docs/checkpoints.md specifies.
int get_shard_of_key(std::uint64_t key, int shard_count) {
  for (int i = 0; i < 2; ++i) key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
  return static_cast<int>(static_cast<__uint128_t>(key ^ key >> 32) * shard_count >> 64);
}

/// Gradients for new keys that all belong to one shard, so that the other shards accept the step.
RowsByTable generate_excess_gradients(Random& random, std::int64_t key_count, int shard_count) {
  RowsByTable gradients;
  Rows& rows = gradients[kHashedTable];
  const int shard = random.draw_index(shard_count);
  for (std::int64_t key = 0; std::ssize(rows.ids) < key_count; ++key) {
    if (get_shard_of_key(key, shard_count) == shard) rows.ids.push_back(key);
  }
  rows.values.assign(key_count * kColumnCount, 1);
  return gradients;
}

template <class ErrorType>
bool has_type(const Error& error) {
  return dynamic_cast<const ErrorType*>(&error) != nullptr;
}

template <class ExpectedError>
void expect_rejection(std::string_view subject, const auto& call) {
  try {
    call();
  } catch (const ExpectedError&) {
    return;
  }
  throw_violation("{} was accepted", subject);
}

class Trainer {
 public:
  Trainer(Environment& environment, const Scenario& scenario, JobModel& model, int worker)
      : environment_(environment),
        trace_(environment.trace),
        scenario_(scenario),
        model_(model),
        job_(model.get_job()),
        worker_(worker),
        cluster_(join_job(environment, scenario, model, worker)),
        tables_(cluster_, scenario) {}

  void run_program() {
    if (!model_.has_initial_state()) {
      const Weights weights = tables_.read_weights();
      const StepCounts step_counts = request_table_step_counts();
      // Another worker may have resolved the state meanwhile, and then have changed it.
      if (!model_.has_initial_state()) model_.resolve_initial_state(weights, step_counts);
    }
    for (int position = resume_program(); position < job_.end_positions[worker_];) {
      sleep_randomly(environment_, max_compute_time_);
      position = run_operation(position);
    }
    finish_steps();
  }

 private:
  struct PendingStep {
    int operation_index;
    Positions min_visible_positions;
    Ticket<Found> lookup;
    Ticket<StepReport> step;
  };

  int get_acknowledged_position() const { return model_.get_bounds().min[worker_]; }

  int resume_program() {
    const int position = model_.find_resume_position(worker_, cluster_.steps());
    if (model_.get_bounds().max[worker_] > 0) trace_.record(Event::rejoin, "at {}", position);
    if (position > get_acknowledged_position())
      acknowledge(Event::unacknowledged_step_applied, position - 1);
    repeat_barriers(position);
    return position;
  }

  /// A program that knows only `steps()` repeats all barriers since its last step.
  void repeat_barriers(int position) {
    for (const Operation& operation :
         job_.operations | std::views::take(position) | std::views::reverse) {
      if (operation.type == OperationType::step) return;
      if (operation.type != OperationType::barrier) continue;
      cluster_.barrier();
      trace_.record(Event::repeated_barrier);
    }
  }

  void acknowledge(Event event, int index) {
    trace_.record(event, "(operation {})", index);
    model_.record_acknowledgement(worker_, index);
  }

  /// Returns the next position.
  int run_operation(int index) {
    const Operation& operation = job_.operations[index];
    if (operation.type == OperationType::step) {
      start_step(index);
      if (!operation.is_pipelined) finish_steps();
      return index + 1;
    }
    if (!job_.is_sync() && operation.type != OperationType::barrier && worker_ != 0)
      return index + 1;
    try {
      model_.record_start(worker_, index);
      acknowledge(run_non_step(index), index);
    } catch (const MismatchError& error) {
      // A restarted worker repeats the operation from its start, even if it had completed.
      if (!job_.is_sync() || !model_.has_restarted_worker()) throw;
      trace_.record(Event::retry, "operation {}: {}", index, error.what());
    }
    return get_acknowledged_position();
  }

  Event run_non_step(int index) {
    const Operation& operation = job_.operations[index];
    switch (operation.type) {
      case OperationType::assign:
        tables_.assign_rows(operation.table_index, operation.rows[worker_][operation.table_index]);
        return Event::assign;
      case OperationType::save:
        save_checkpoint(operation, index);
        return Event::save;
      case OperationType::load:
        load_checkpoint(operation);
        return Event::load;
      default:
        cluster_.barrier();
        return Event::barrier;
    }
  }

  void save_checkpoint(const Operation& save, int index) {
    const SaveOptions options{.blob = std::to_string(index)};
    if (!save.is_series) return cluster_.save(save.checkpoint_name, options);
    cluster_.save_next(save.checkpoint_name, 1 + index % 2, options);
  }

  void load_checkpoint(const Operation& load) {
    const Loaded loaded = load.is_series ? cluster_.load_newest(load.checkpoint_name).value()
                                         : cluster_.load(load.checkpoint_name);
    if (loaded.blobs.at(0) != std::to_string(load.save_index))
      throw_violation("loaded the save of operation {}, expected {}", loaded.blobs[0],
                      load.save_index);
  }

  void start_step(int index) {
    const Operation& operation = job_.operations[index];
    if (operation.invalid_call != InvalidCall::none && operation.invalid_call_worker == worker_ &&
        model_.claim_invalid_call(index)) {
      make_invalid_call(operation);
    }
    Positions min_visible_positions = model_.get_min_visible_positions(worker_, index);
    Ticket<Found> lookup = tables_.start_lookup();
    tables_.push_gradients(operation.rows[worker_]);
    model_.record_start(worker_, index);
    pending_steps_.emplace_back(index, std::move(min_visible_positions), std::move(lookup),
                                cluster_.step_async());
  }

  // The lookups that follow show whether the rejected call has changed anything.
  void make_invalid_call(const Operation& operation) {
    const auto run_step_with_new_keys = [&](std::int64_t key_count) {
      tables_.push_gradients(operation.rows[worker_]);
      tables_.push_gradients(
          generate_excess_gradients(environment_.random, key_count, scenario_.shard_count));
      cluster_.step();
    };
    if (operation.invalid_call == InvalidCall::table_full) {
      constexpr int kMinBytesPerKey = 32;
      expect_rejection<OutOfMemory>("a step over memory_limit", [&] {
        run_step_with_new_keys(kHashedMemoryLimit / kMinBytesPerKey + 1);
      });
      cluster_.discard_pushes();
      trace_.record(Event::table_full);
    } else if (operation.invalid_call == InvalidCall::oversized_request) {
      constexpr int kBytesPerRow = 8 + 4 * kColumnCount;
      expect_rejection<InvalidArgument>("a step over --max-request", [&] {
        run_step_with_new_keys(kMaxRequestBytes / kBytesPerRow + 1);
      });
      cluster_.discard_pushes();
      trace_.record(Event::oversized_request);
    } else {
      expect_rejection<MismatchError>("a barrier during a step", [&] { cluster_.barrier(); });
      trace_.record(Event::mismatched_call);
    }
  }

  void finish_steps() {
    for (; !pending_steps_.empty(); pending_steps_.pop_front()) {
      PendingStep& pending = pending_steps_.front();
      const int index = pending.operation_index;
      check_lookup(pending);
      const StepReport report = wait_for_step(index, pending.step);
      if (report.step != job_.step_counts[index + 1]) {
        throw_violation("operation {}: StepReport::step is {}, expected {}", index, report.step,
                        job_.step_counts[index + 1]);
      }
      acknowledge(job_.operations[index].is_pipelined ? Event::pipelined_step : Event::step, index);
    }
  }

  void check_lookup(const PendingStep& pending) const {
    const int index = pending.operation_index;
    const Weights weights = Tables::finish_lookup(pending.lookup);
    PositionBounds bounds{pending.min_visible_positions, model_.get_bounds().max};
    bounds.max[worker_] = index;
    if (job_.is_sync()) bounds.max = bounds.min;
    model_.check_weights(fmt::format("lookup before operation {}", index), weights, bounds);
  }

  /// Repeats a step that another worker has caused to be rejected. Its gradients are kept.
  StepReport wait_for_step(int index, Ticket<StepReport> step) {
    for (;; step = cluster_.step_async()) {
      try {
        return step.wait();
      } catch (const Error& error) {
        if (!job_.is_sync() || !is_caused_by_other_worker(index, error)) throw;
        trace_.record(Event::retry, "operation {}: {}", index, error.what());
      }
    }
  }

  bool is_caused_by_other_worker(int index, const Error& error) const {
    switch (job_.operations[index].invalid_call) {
      case InvalidCall::table_full:
        return has_type<OutOfMemory>(error);
      case InvalidCall::oversized_request:
        return has_type<InvalidArgument>(error);
      case InvalidCall::mismatched_call:
        return has_type<MismatchError>(error);
      default:  // A restarted worker may be repeating the previous operation.
        return has_type<MismatchError>(error) && model_.has_restarted_worker() && index > 0 &&
               job_.operations[index - 1].type != OperationType::step;
    }
  }

  Environment& environment_;
  Trace& trace_;
  const Scenario& scenario_;
  JobModel& model_;
  const Job& job_;
  int worker_;
  /// Workers of different speeds make the staleness bound matter.
  Duration max_compute_time_ = environment_.random.draw_from<Duration>({10us, 1ms, 50ms});
  Cluster cluster_;
  Tables tables_;
  std::deque<PendingStep> pending_steps_;
};

}  // namespace

void run_trainer(Environment& environment, const Scenario& scenario, JobModel& model, int worker) {
  Trainer(environment, scenario, model, worker).run_program();
}

void run_reader(Environment& environment, const Scenario& scenario, const JobModel& model,
                int lookup_count) {
  Cluster cluster = connect_to_service(scenario, {.read_only = true});
  const Tables tables(cluster, scenario);
  for (int i = 0; i < lookup_count; ++i) {
    sleep_randomly(environment, 20ms);
    const Positions min_positions = model.get_bounds().min;
    const Weights weights = tables.read_weights();
    model.check_weights("read-only lookup", weights, {min_positions, model.get_bounds().max});
    environment.trace.record(Event::read_only_lookup);
  }
}

}  // namespace gradshard::simulation
