#include "tests/simulation/workload/scenario.h"

#include <fmt/format.h>

namespace gradshard::simulation {
namespace {

/// With `is_exact`, a weight is a sum of integers, which does not depend on the order of steps.
TableOptions generate_table(Random& random, int table_index, bool is_exact) {
  TableOptions table{.dim = kColumnCount, .optimizer = Sgd{.lr = 1}, .init = Zeros{}};
  if (table_index == kDenseTable) {
    table.name = "dense";
    table.rows = random.draw_int(1, 9);
  } else {
    table.name = "hashed";
    table.hashed = Hashed{.memory_limit = kHashedMemoryLimit};
  }
  if (is_exact) return table;

  table.optimizer = random.draw_from<Optimizer>(
      {Sgd{.lr = 0.1}, Adagrad{.lr = 0.1}, RowwiseAdagrad{.lr = 0.1}, Adam{.lr = 0.1}, Ftrl{0.1}});
  table.init = Normal{};
  if (random.draw_bool(0.2)) table.dtype = DType::bfloat16;
  if (table.hashed) {
    table.hashed->admit_after = random.draw_int(1, 2);
    if (random.draw_bool(0.5)) table.hashed->evict_after = random.draw_int(2, 4);
  }
  return table;
}

/// Fills in the operations of a job.
class ProgramGenerator {
 public:
  ProgramGenerator(Random& random, const Scenario& scenario, bool is_exact, int job_index, Job& job)
      : random_(random),
        scenario_(scenario),
        is_exact_(is_exact),
        job_index_(job_index),
        job_(job) {}

  // Steps separate all other operations and end the program. A restarted worker that repeats a
  // completed operation then gets a MismatchError, instead of matching a later one.
  void generate_program() {
    const int max_round_count = random_.draw_from({2, 4, 8});
    for (int round = random_.draw_int(2, max_round_count); round > 0; --round) {
      if (random_.draw_bool(0.35)) append_non_step();
      append_step();
    }
    job_.end_positions.assign(job_.worker_count, get_position());
    if (!job_.is_sync() && random_.draw_bool(0.5)) append_steps_after_leave();
  }

 private:
  int get_position() const { return static_cast<int>(job_.operations.size()); }

  /// True also at the start of the program.
  bool follows_step(int index) const {
    return index == 0 || job_.operations[index - 1].type == OperationType::step;
  }

  void append_operation(Operation operation) {
    std::int64_t step_count = job_.step_counts.back();
    if (operation.type == OperationType::step) ++step_count;
    if (operation.type == OperationType::load) step_count = job_.step_counts[operation.save_index];
    job_.step_counts.push_back(step_count);
    job_.operations.push_back(std::move(operation));
  }

  /// Columns other than `only_column` are zero.
  Rows generate_rows(int table_index, std::optional<int> only_column) {
    Rows rows;
    for (const std::int64_t id : scenario_.ids[table_index]) {
      if (random_.draw_bool(0.4)) continue;
      rows.ids.push_back(id);
      for (int column = 0; column < kColumnCount; ++column) {
        const auto integer = static_cast<float>(random_.draw_int(1, 10'000));
        const float value = is_exact_ ? integer : integer / 4999 - 1;
        rows.values.push_back(column == only_column.value_or(column) ? value : 0);
      }
    }
    return rows;
  }

  void append_step(std::optional<int> absent_worker = {}) {
    Operation step;
    for (int worker = 0; worker < job_.worker_count; ++worker) {
      if (worker == absent_worker) continue;
      const auto only_column = job_.is_sync() ? std::nullopt : std::optional(worker);
      for (int table = 0; table < kTableCount; ++table)
        step.rows[worker][table] = generate_rows(table, only_column);
    }
    const int index = get_position();
    if (follows_step(index) && random_.draw_bool(0.2)) {
      add_invalid_call(step);
    } else if (index > 0 && follows_step(index) && follows_step(index - 1)) {
      // Only a step that cannot be rejected may have another in flight behind it.
      Operation& previous = job_.operations.back();
      previous.is_pipelined = previous.invalid_call == InvalidCall::none &&
                              !scenario_.has_full_disks && random_.draw_bool(0.5);
    }
    append_operation(std::move(step));
  }

  void add_invalid_call(Operation& step) {
    step.invalid_call_worker = random_.draw_index(job_.worker_count);
    step.invalid_call =
        job_.is_sync() && job_.worker_count > 1 && random_.draw_bool(0.4)
            ? InvalidCall::mismatched_call
            : random_.draw_from({InvalidCall::table_full, InvalidCall::oversized_request});
  }

  void append_steps_after_leave() {
    if (job_.worker_count == 1) return;
    const int leaving_worker = random_.draw_index(job_.worker_count);
    const int leave_position = get_position();
    for (int i = 0; i <= job_.staleness; ++i) append_step(leaving_worker);
    job_.end_positions.assign(job_.worker_count, get_position());
    job_.end_positions[leaving_worker] = leave_position;
  }

  void append_non_step() {
    if (last_save_index_ && random_.draw_bool(0.6)) return append_load();
    if (random_.draw_bool(0.5)) return append_save();
    if (random_.draw_bool(0.6)) return append_assign();
    append_operation({.type = OperationType::barrier});
  }

  /// Without `sync`, worker 0 alone runs `operation` while the others wait at a barrier. Returns
  /// its index.
  int append_exclusive(Operation operation) {
    if (!job_.is_sync()) append_operation({.type = OperationType::barrier});
    const int index = get_position();
    append_operation(std::move(operation));
    if (!job_.is_sync()) append_operation({.type = OperationType::barrier});
    return index;
  }

  void append_assign() {
    const int worker = job_.is_sync() ? random_.draw_index(job_.worker_count) : 0;
    const int table = random_.draw_index(kTableCount);
    Operation assign{.type = OperationType::assign, .table_index = table};
    assign.rows[worker][table] = generate_rows(table, std::nullopt);
    append_exclusive(std::move(assign));
  }

  void append_save() {
    const std::string name = fmt::format("job-{}", job_index_);
    Operation save{.type = OperationType::save, .checkpoint_name = name, .is_series = uses_series_};
    if (job_.is_sync() || random_.draw_bool(0.6)) {
      last_save_index_ = append_exclusive(std::move(save));
    } else {
      // The other workers go on, so the reference model cannot predict a load of it.
      save.checkpoint_name += "-concurrent";
      append_operation(std::move(save));
    }
  }

  void append_load() {
    Operation load = job_.operations[*last_save_index_];
    load.type = OperationType::load;
    load.save_index = *last_save_index_;
    append_exclusive(std::move(load));
  }

  Random& random_;
  const Scenario& scenario_;
  bool is_exact_;
  int job_index_;
  Job& job_;
  bool uses_series_ = random_.draw_bool(0.5);
  std::optional<int> last_save_index_;
};

Job generate_job_options(Random& random, int job_index, bool is_exact) {
  Job job{.worker_count = random.draw_int(1, kMaxWorkerCount), .has_reader = random.draw_bool(0.2)};
  if (job_index > 0 || random.draw_bool(0.85)) job.name = fmt::format("job-{}", job_index);
  if (is_exact) {
    job.consistency = random.draw_from(
        {Consistency::sync, Consistency::bounded, Consistency::bounded, Consistency::async});
  }
  if (job.consistency == Consistency::bounded) job.staleness = random.draw_int(1, 2);
  return job;
}

}  // namespace

Scenario generate_scenario(Random& random) {
  Scenario scenario{.shard_count = random.draw_int(1, 3),
                    .min_log_bytes = random.draw_from({1'000, 3'000, 6'000, 1'000'000}),
                    .syncs_log = random.draw_bool(0.9),
                    .has_full_disks = random.draw_bool(0.2)};
  const bool is_exact = random.draw_bool(0.6);
  for (int table = 0; table < kTableCount; ++table)
    scenario.tables[table] = generate_table(random, table, is_exact);
  for (std::int64_t id = 0; id < scenario.tables[kDenseTable].rows; ++id)
    scenario.ids[kDenseTable].push_back(id);
  for (int i = random.draw_int(1, 8); i > 0; --i)
    scenario.ids[kHashedTable].push_back(static_cast<std::int64_t>(random.draw_bits()));

  const int job_count = random.draw_bool(0.2) ? 2 : 1;
  for (int job_index = 0; job_index < job_count; ++job_index) {
    Job job = generate_job_options(random, job_index, is_exact);
    ProgramGenerator(random, scenario, is_exact, job_index, job).generate_program();
    if (job_index + 1 < job_count && random.draw_bool(0.7))
      job.abandonment_index = random.draw_index(job.operations.size());
    scenario.jobs.push_back(std::move(job));
  }
  return scenario;
}

}  // namespace gradshard::simulation
