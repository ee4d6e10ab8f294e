// Table operations are bitwise identical on the CPU and the GPU.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/device_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

using Bits = std::vector<std::uint32_t>;
using Splits = std::vector<std::int32_t>;

struct Scenario {
  TableOptions table;
  std::int64_t id_count = 200;
  Splits splits = {};  ///< Empty for no pooling.
  Pooling pooling = Pooling::sum;
  bool has_weights = false;
  DType io_dtype = DType::float32;  ///< The dtype of results and gradients.
  int table_count = 1;
};

TableOptions make_table_options(std::int64_t dim, const Optimizer& optimizer = RowwiseAdagrad{},
                                DType dtype = DType::float32) {
  return {.rows = 40, .dim = dim, .optimizer = optimizer, .dtype = dtype};
}

Found look_up_random_ids(Cluster& cluster, const std::vector<Table>& tables,
                         const Scenario& scenario, Random& random) {
  const Device device = tables.front().options().device;
  const auto draw_ids = [&] {
    // Two thirds of the ids are one row, so that it has several levels of partial sums.
    Ids ids = random.draw_skewed_ids(scenario.id_count, scenario.table.rows);
    for (std::int64_t& id : ids) id = random.draw_index(3) > 0 ? scenario.table.rows / 2 : id;
    return Tensor(ids).to(device);
  };
  std::vector<TableIds> lookups;
  std::vector<TableBags> bags;
  for (const Table& table : tables) {
    if (scenario.splits.empty()) {
      lookups.push_back({table, draw_ids(), {}, scenario.io_dtype});
      continue;
    }
    PoolOptions pool_options{.pooling = scenario.pooling, .dtype = scenario.io_dtype};
    if (scenario.has_weights)
      pool_options.weights = Tensor(random.draw_floats(scenario.id_count)).to(device);
    bags.push_back(
        {table, RaggedTensor({Tensor(scenario.splits).to(device)}, draw_ids()), pool_options});
  }
  return scenario.splits.empty() ? cluster.lookup(lookups) : cluster.pool(bags);
}

/// Returns every result of four steps, and then the weights. The third has two pushes, the others
/// are fused, and the last has an infinite gradient. A GPU plans the first step at its push, and
/// the others at their lookups.
Bits train_tables(const Scenario& scenario, Device device) {
  Bits bits;
  const auto append_bits = [&](const Tensor& values) {
    bits.append_range(to_bits(to_floats(values.to(Device::cpu()).to(DType::float32))));
  };
  Cluster cluster = Cluster::local();
  std::vector<Table> tables;
  TableOptions options = scenario.table;
  options.device = device;
  for (int index = 0; index < scenario.table_count; ++index) {
    options.name = std::to_string(index);
    tables.push_back(cluster.table(options));
  }

  Random random(1);
  for (int step = 0; step < 4; ++step) {
    const Found found = look_up_random_ids(cluster, tables, scenario, random);
    std::vector<Tensor> gradients;
    for (int index = 0; index < found.size(); ++index) {
      const Tensor& values = found.values(index);
      append_bits(values);
      Floats gradient = random.draw_floats(values.numel());
      if (step == 3 && !gradient.empty()) gradient.back() = INFINITY;
      gradients.push_back(Tensor(gradient).to(scenario.io_dtype).to(device));
    }
    for (int push = 0; step == 2 && push < 2; ++push) cluster.push(found, gradients);
    const StepReport report = step == 2 ? cluster.step() : cluster.step(found, gradients);
    EXPECT_TRUE(step == 3 || report.skipped_rows == 0);
    bits.push_back(report.skipped_rows);
  }
  Ids all_ids(options.rows);
  std::ranges::iota(all_ids, 0);
  for (const Table& table : tables) append_bits(table.lookup(Tensor(all_ids).to(device)).values());
  return bits;
}

class DeviceEquivalence : public DeviceTest {
 protected:
  static void expect_identical_results(const Scenario& scenario) {
    const Bits expected = train_tables(scenario, Device::cpu());
    const Bits actual = train_tables(scenario, get_device());
    const auto first_mismatch = std::ranges::mismatch(expected, actual).in1;
    EXPECT_TRUE(expected == actual)
        << "from value " << first_mismatch - expected.begin() << " of " << expected.size()
        << ": dim " << scenario.table.dim << ", optimizer " << scenario.table.optimizer.index()
        << ", dtype " << to_string(scenario.table.dtype) << ", gradients "
        << to_string(scenario.io_dtype) << ", " << scenario.id_count << " ids";
  }
};
INSTANTIATE_ON_DEVICES(DeviceEquivalence, kGpuOnly);

TEST_P(DeviceEquivalence, HoldsForEveryOptimizerAndDtype) {
  for (const Optimizer& optimizer : make_all_optimizers()) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      for (const std::int64_t dim : {19, 40, 136}) {
        Scenario scenario{make_table_options(dim, optimizer, dtype), dim > 128 ? 40 : 200};
        scenario.table.weight_decay = 0.01;
        scenario.table.clip_norm = 5;
        expect_identical_results(scenario);
      }
    }
  }
}

// Row-wise Adagrad and clipping sum across a row's columns.
TEST_P(DeviceEquivalence, HoldsForEveryThreadGroupSize) {
  for (const std::int64_t dim :
       {1, 4, 7, 8, 16, 17, 64, 100, 128, 129, 256, 260, 1024, 1028, 2051}) {
    Scenario scenario{make_table_options(dim), dim > 260 ? 30 : 250};
    expect_identical_results(scenario);
    scenario.table.clip_norm = 1;
    expect_identical_results(scenario);
  }
}

TEST_P(DeviceEquivalence, HoldsForEveryPlanSize) {
  for (const std::int64_t id_count : {0, 1, 1023, 1024, 1025, 4096, 4097, 26'000}) {
    Scenario scenario{make_table_options(4), id_count};
    scenario.table.rows = 3000;
    expect_identical_results(scenario);
  }
}

TEST_P(DeviceEquivalence, HoldsWhenTablesExceedOneKernelLaunch) {
  for (const int table_count : {3, 70}) {
    expect_identical_results({.table = make_table_options(4, Adam{}),
                              .id_count = 6,
                              .splits = {0, 2, 2, 6},
                              .table_count = table_count});
  }
}

TEST_P(DeviceEquivalence, HoldsForHalfPrecisionGradientsAndWire) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const std::int64_t dim : {6, 32, 132}) {
      Scenario scenario{.table = make_table_options(dim), .io_dtype = dtype};
      expect_identical_results(scenario);
      scenario.table.wire = DType::bfloat16;
      expect_identical_results(scenario);
    }
  }
}

TEST_P(DeviceEquivalence, HoldsForWeightsMeansAndPadding) {
  for (const Pooling pooling : {Pooling::sum, Pooling::mean}) {
    for (const bool has_weights : {false, true}) {
      for (const auto& [dim, dtype] : {std::pair{5, DType::float32},
                                       {32, DType::float32},
                                       {32, DType::bfloat16},
                                       {132, DType::float16}}) {
        Scenario scenario{make_table_options(dim, Adagrad{}, dtype),
                          250,
                          {0, 0, 1, 8, 45, 45, 250},
                          pooling,
                          has_weights,
                          dtype};
        scenario.table.padding_id = 1;
        expect_identical_results(scenario);
      }
    }
  }
}

TEST_P(DeviceEquivalence, HoldsForBagsOfSeveralChunks) {
  // Bags that begin and end at, before and after the boundaries of 4,096 ids.
  for (const Splits& splits :
       {Splits{0, 4096, 4096, 12'289}, Splits{0, 3, 4100, 4101, 12'293, 12'295},
        Splits{0, 4095, 8192, 8192}}) {
    for (const std::int64_t dim : {3, 16}) {
      Scenario scenario{make_table_options(dim, Sgd{}), splits.back(), splits, Pooling::mean, true};
      scenario.table.padding_id = 1;
      expect_identical_results(scenario);
    }
  }
  expect_identical_results({make_table_options(132, Sgd{}), 4100, {0, 4100}});
}

}  // namespace
}  // namespace gradshard
