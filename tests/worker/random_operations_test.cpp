#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

/// Each worker draws the operations of all workers, applies all of them to its reference tables,
/// and runs its share on the cluster.
class ClusterRandomOperations : public ClusterTest {
 protected:
  class RandomOperationRunner {
   public:
    RandomOperationRunner(Cluster& cluster, std::uint64_t seed) : cluster_(cluster), random_(seed) {
      for (const Optimizer& optimizer : make_all_optimizers()) {
        TableOptions options{.name = std::to_string(tables_.size()),
                             .rows = 1 + random_.draw_index(60),
                             .dim = 1 + random_.draw_index(20),
                             .optimizer = optimizer,
                             .init = Normal{0, 1},
                             .weight_decay = 0.05 * static_cast<double>(random_.draw_index(2)),
                             .device = random_.draw_index(4) == 0 ? Device::cpu() : get_device()};
        if (random_.draw_index(2) == 0) options.clip_norm = 6;
        if (random_.draw_index(3) == 0) options.padding_id = 0;
        tables_.push_back(cluster.table(options));
        references_.emplace_back(options, read_all_rows(tables_.back()));
      }
    }

    void run_random_operation() {
      const std::int64_t table_index = random_.draw_index(std::ssize(tables_));
      const Table& table = tables_[table_index];
      ReferenceTable& reference = references_[table_index];
      const std::int64_t operation = random_.draw_index(10);
      if (operation < 3) return push_from_random_workers(table, reference);
      if (operation < 6) return look_up_and_push(table, reference, operation == 5);
      if (operation == 6) return assign_rows(table, reference);
      if (operation > 7) return run_step(std::nullopt, {});
      const double lr = 0.01 * static_cast<double>(1 + random_.draw_index(9));
      table.set_learning_rate(lr);
      reference.set_learning_rate(lr);
    }

    void expect_reference_weights() const {
      for (std::size_t i = 0; i < tables_.size(); ++i) {
        EXPECT_TRUE(is_close(read_all_rows(tables_[i]), references_[i].get_weights(), kTolerance))
            << "table " << i;
      }
    }

   private:
    static constexpr double kTolerance = 2e-4;

    struct Batch {
      Ids ids;
      Floats values;
    };

    /// Returns one batch per worker.
    std::vector<Batch> draw_batches(const Table& table) {
      std::vector<Batch> batches(cluster_.workers());
      for (Batch& batch : batches) {
        const std::int64_t count = random_.draw_index(Ids{1, 4, 40, 400}[random_.draw_index(4)]);
        batch = {random_.draw_skewed_ids(count, table.rows()),
                 random_.draw_floats(count * table.dim())};
      }
      return batches;
    }

    void push_from_random_workers(const Table& table, ReferenceTable& reference) {
      const std::vector<Batch> batches = draw_batches(table);
      for (int worker = 0; worker < cluster_.workers(); ++worker) {
        const std::int64_t push_format = random_.draw_index(4);
        if (push_format == 0) continue;
        const auto& [ids, values] = batches[worker];
        reference.push(ids, values);
        if (worker != cluster_.rank()) continue;
        const SelectedRows gradient = make_selected_rows(ids, values, table.rows(), table.dim());
        if (push_format == 1) table.push(gradient);
        if (push_format == 2) table.push(gradient.to_coo());
        if (push_format == 3) table.push(gradient.to(Device::cpu()));
      }
    }

    void look_up_and_push(const Table& table, ReferenceTable& reference, bool is_fused) {
      const std::vector<Batch> batches = draw_batches(table);
      const Batch& local_batch = batches[cluster_.rank()];
      const Found found = table.lookup(make_ids(local_batch.ids));
      EXPECT_TRUE(
          is_close(to_floats(found.values()), reference.lookup(local_batch.ids), kTolerance));
      for (const Batch& batch : batches) reference.push(batch.ids, batch.values);
      if (is_fused) return run_step(found, copy_to_device(local_batch.values));
      table.push(found, copy_to_device(local_batch.values));
    }

    void assign_rows(const Table& table, ReferenceTable& reference) {
      const std::vector<Batch> batches = draw_batches(table);
      for (const Batch& batch : batches) reference.assign(batch.ids, batch.values);
      table.assign(make_ids(batches[cluster_.rank()].ids),
                   copy_to_device(batches[cluster_.rank()].values));
    }

    void run_step(const std::optional<Found>& found, const Tensor& gradients) {
      const StepOptions options{random_.draw_index(2) == 0 ? Reduction::sum : Reduction::mean};
      auto ticket =
          found ? cluster_.step_async(*found, gradients, options) : cluster_.step_async(options);
      if (random_.draw_index(2) == 0) EXPECT_EQ(ticket.wait().skipped_rows, 0);
      for (ReferenceTable& reference : references_) {
        reference.step(options.reduction == Reduction::mean ? cluster_.workers() : 1);
      }
    }

    Cluster& cluster_;
    Random random_;
    std::vector<Table> tables_;
    std::vector<ReferenceTable> references_;
  };
};
INSTANTIATE_ON_TRANSPORTS(ClusterRandomOperations, kCpuAndGpu, threads, mpi, service);
INSTANTIATE_ON_SOCKETS(ClusterRandomOperations);

TEST_P(ClusterRandomOperations, ResultsMatchReferenceTable) {
  std::uint64_t seed = 0;
  for (const RankCounts& ranks :
       {RankCounts{1, 0}, {1, 0}, {1, 2}, {2, 0}, {2, 3}, {3, 1}, {4, 0}}) {
    ++seed;
    run_cluster(ranks,
                [seed](Cluster& cluster) {
                  RandomOperationRunner runner(cluster, seed);
                  for (int operation = 0; operation < 200; ++operation)
                    runner.run_random_operation();
                  runner.expect_reference_weights();
                },
                {.piece_bytes = seed % 2 == 0 ? 512 : 1 << 20});
  }
}

}  // namespace
}  // namespace gradshard
