#include <cmath>
#include <limits>

#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

class Optimizers : public ClusterTest {
 protected:
  Table make_table(const Optimizer& optimizer, std::int64_t row_count, std::int64_t dim = 1) {
    TableOptions options =
        make_sgd_table_options(row_count, dim, "table " + std::to_string(++table_count_));
    options.optimizer = optimizer;
    return cluster.table(options);
  }

  StepReport push_and_step(const Table& table, const Ids& ids, const Floats& gradients) {
    table.push(make_selected_rows(ids, gradients, table.rows(), table.dim()));
    return cluster.step();
  }

  Floats run_three_steps(const Optimizer& optimizer) {
    const Table table = make_table(optimizer, 2, 2);
    table.assign_all(copy_to_device(Floats{0.5, -1, 2, 0.25}));
    push_and_step(table, {0, 1, 0}, {1, 2, 3, -4, 0.5, 0.5});
    push_and_step(table, {1}, {-1, 0.125});
    push_and_step(table, {0}, {0.25, -3});
    return read_all_rows(table);
  }

  Cluster cluster = Cluster::local();

 private:
  int table_count_ = 0;
};
INSTANTIATE_ON_DEVICES(Optimizers, kCpuAndGpu);

// The expected weights were computed in float64 by PyTorch 2.16 and Keras 3.16.
TEST_P(Optimizers, StepsMatchPyTorchAndKeras) {
  EXPECT_TRUE(is_close(run_three_steps(Sgd{}), {0.49825, -0.9995, 1.998, 0.253875}, 1e-7));
  EXPECT_TRUE(is_close(run_three_steps(Adagrad{}),
                       {0.48835601, -1.00231779, 1.99316228, 0.259687652}, 1e-7));
  EXPECT_TRUE(
      is_close(run_three_steps(Adam{}), {0.498327543, -1.00087729, 1.99859978, 0.251646476}, 1e-7));
  EXPECT_TRUE(is_close(run_three_steps(Ftrl{.lr = 0.5, .l1 = 0.25, .l2 = 0.125, .beta = 0.75}),
                       {-0.0583835617, -0.667529702, 1.09359872, 0.559917927}, 1e-6));
}

TEST_P(Optimizers, RowwiseAdagradAccumulatesMeanSquare) {
  const Table table = make_table(RowwiseAdagrad{.lr = 1, .eps = 0}, 1, 2);
  push_and_step(table, {0}, {1, 7});
  EXPECT_TRUE(is_close(read_all_rows(table), {-1.0 / 5, -7.0 / 5}));
  push_and_step(table, {0}, {12, -12});
  EXPECT_TRUE(is_close(read_all_rows(table), {-1.0 / 5 - 12.0 / 13, -7.0 / 5 + 12.0 / 13}));
}

TEST_P(Optimizers, StepsMatchReferenceForAnyDimWithDecayAndClipping) {
  Random random(1);
  for (const Optimizer& optimizer : make_all_optimizers()) {
    for (const std::int64_t dim : {1, 3, 16, 32, 50, 64, 128, 301}) {
      SCOPED_TRACE(testing::Message() << "optimizer " << optimizer.index() << ", dim " << dim);
      const Table table = cluster.table({.name = std::to_string(dim * 10 + optimizer.index()),
                                         .rows = 40,
                                         .dim = dim,
                                         .optimizer = optimizer,
                                         .init = Normal{0, 1},
                                         .weight_decay = 0.1,
                                         .clip_norm = 2 * std::sqrt(dim),
                                         .device = get_device()});
      ReferenceTable reference(table.options(), read_all_rows(table));
      for (const double lr : {0.1, 0.1, 0.03}) {
        const Ids ids = random.draw_skewed_ids(150, 40);
        const Floats gradients = random.draw_floats(150 * dim);
        table.set_learning_rate(lr);
        cluster.step(table.lookup(make_ids(ids)), copy_to_device(gradients));
        reference.set_learning_rate(lr);
        reference.push(ids, gradients);
        reference.step();
      }
      EXPECT_TRUE(is_close(read_all_rows(table), reference.get_weights(), 1e-4));
    }
  }
}

TEST_P(Optimizers, StepMergesDuplicateIdsBeforeUpdate) {
  const Table adagrad_table = make_table(Adagrad{.lr = 1, .eps = 0}, 2);
  push_and_step(adagrad_table, {1, 1}, {3, 4});
  push_and_step(adagrad_table, {1}, {24});  // The sum of squares is now 49 + 576 = 25 * 25.
  EXPECT_TRUE(is_close(read_all_rows(adagrad_table), {0, -1 - 24.0 / 25}));

  TableOptions options = make_sgd_table_options(2);
  options.clip_norm = 5;
  const Table clipped_table = cluster.table(options);
  push_and_step(clipped_table, {1, 0, 1}, {3, 2, 4});
  EXPECT_TRUE(is_close(read_all_rows(clipped_table), {-2, -5}));
}

TEST_P(Optimizers, ClippingHandlesGradientWhoseSquareOverflows) {
  TableOptions options = make_sgd_table_options(1, 2);
  options.clip_norm = 5;
  const Table table = cluster.table(options);
  push_and_step(table, {0}, {3e30, 4e30});
  EXPECT_TRUE(is_close(read_all_rows(table), {-3, -4}));
}

TEST_P(Optimizers, WeightDecayAppliesOnlyToPushedRowsEvenWithZeroGradient) {
  TableOptions options = make_sgd_table_options(2);
  options.weight_decay = 0.25;
  const Table table = cluster.table(options);
  table.assign_all(copy_to_device(Floats{8, 8}));
  push_and_step(table, {1}, {0});
  EXPECT_EQ(read_all_rows(table), (Floats{8, 6}));
}

TEST_P(Optimizers, StepDoesNotUpdatePaddingRow) {
  for (const Optimizer& optimizer : make_all_optimizers()) {
    const Table table = cluster.table({.name = std::to_string(optimizer.index()),
                                       .rows = 3,
                                       .dim = 2,
                                       .optimizer = optimizer,
                                       .weight_decay = 0.5,
                                       .padding_id = 1,
                                       .device = get_device()});
    EXPECT_EQ(read_rows(table, {1}), (Floats{0, 0}));
    table.assign(make_ids({1}), copy_to_device(Floats{5, 6}));
    const Floats before = read_all_rows(table);
    push_and_step(table, {1, 1}, {1, 2, 3, 4});
    EXPECT_EQ(read_all_rows(table), before);
  }
}

TEST_P(Optimizers, StepSkipsAndCountsNonFiniteRows) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Optimizer& optimizer : make_all_optimizers()) {
    for (const std::int64_t dim : {1, 64, 200}) {
      SCOPED_TRACE(testing::Message() << "optimizer " << optimizer.index() << ", dim " << dim);
      const Table table = make_table(optimizer, 3, dim);
      ReferenceTable reference(table.options(), read_all_rows(table));
      Floats gradients(3 * dim, 1);
      gradients[dim - 1] = kInfinity;
      gradients[2 * dim] = std::nanf("");
      EXPECT_EQ(push_and_step(table, {0, 1, 2}, gradients).skipped_rows, 2);
      reference.push({1}, Floats(dim, 1));
      reference.step();

      // The next step shows that the optimizer state of those rows is unchanged too.
      EXPECT_EQ(push_and_step(table, {0, 1, 2}, Floats(3 * dim, 2)).skipped_rows, 0);
      reference.push({0, 1, 2}, Floats(3 * dim, 2));
      reference.step();
      EXPECT_TRUE(is_close(read_all_rows(table), reference.get_weights()));
    }
  }
}

TEST_P(Optimizers, StepSkipsRowWhenOnlyOptimizerStateOverflows) {
  for (const Optimizer& optimizer : {Optimizer(Adagrad{}), Optimizer(RowwiseAdagrad{})}) {
    EXPECT_EQ(push_and_step(make_table(optimizer, 1), {0}, {1e30}).skipped_rows, 1);
  }
}

}  // namespace
}  // namespace gradshard
