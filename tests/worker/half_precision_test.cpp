#include "core/base/half.h"

#include <cmath>
#include <numeric>

#include "tests/support/checkpoint_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

constexpr std::array kHalfDtypes{DType::float16, DType::bfloat16};

/// Decodes a 16-bit float by the IEEE 754 definition.
double decode_value(std::uint16_t bits, int fraction_bits) {
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int fraction =
      (bits & ((1 << fraction_bits) - 1)) + (exponent > 0 ? 1 << fraction_bits : 0);
  return (bits >> 15 == 0 ? 1 : -1) *
         std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
}

template <class T>
void check_every_bit_pattern(int fraction_bits) {
  using detail::round_to_nearest;
  const auto dithered = [](float value, std::uint32_t dither) {
    return round_to_nearest<T>(detail::round_stochastically<T>(value, dither));
  };
  for (std::uint16_t bits = 0; bits < 0xffff; ++bits) {
    const auto next = static_cast<std::uint16_t>(bits + 1);
    const float widened_value = detail::convert_to_float32(T{bits});
    if ((bits & 0x7fff) >> fraction_bits == 0x7fff >> fraction_bits) {
      ASSERT_FALSE(std::isfinite(widened_value));
      ASSERT_EQ(std::isnan(detail::convert_to_float32(round_to_nearest<T>(widened_value))),
                std::isnan(widened_value));
      continue;
    }
    ASSERT_EQ(widened_value, decode_value(bits, fraction_bits));
    for (const T round_trip : {round_to_nearest<T>(widened_value), dithered(widened_value, 0),
                               dithered(widened_value, ~0U)})
      ASSERT_EQ(round_trip.bits, bits);

    const auto interpolate = [&](double fraction) {
      return static_cast<float>(widened_value +
                                fraction * (decode_value(next, fraction_bits) - widened_value));
    };
    ASSERT_EQ(round_to_nearest<T>(interpolate(0.5)).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(round_to_nearest<T>(std::nextafter(interpolate(0.5), widened_value)).bits, bits);
    ASSERT_EQ(dithered(interpolate(0.25), 0xbfffffff).bits, bits);
    ASSERT_EQ(dithered(interpolate(0.25), 0xc0000000).bits, next);
  }
}

TEST(HalfPrecision, ConversionIsExactRoundsToEvenAndDithersProportionally) {
  check_every_bit_pattern<Float16>(10);
  check_every_bit_pattern<BFloat16>(7);
}

class ClusterHalfPrecision : public CheckpointTest {
 protected:
  static Floats to_widened_floats(const Tensor& tensor) {
    return to_floats(tensor.to(DType::float32));
  }
  static TableOptions make_half_table_options(DType dtype, std::int64_t row_count,
                                              std::int64_t dim = 1) {
    TableOptions options = make_sgd_table_options(row_count, dim, to_string(dtype));
    options.dtype = dtype;
    return options;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterHalfPrecision, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterHalfPrecision, StepsAccumulateUpdatesSmallerThanOneUlp) {
  run_cluster({1, 0}, [](Cluster& cluster) {
    for (const DType dtype : kHalfDtypes) {
      const Table table = cluster.table(make_half_table_options(dtype, 20, 33));
      table.assign_all(Floats(20L * 33, 1));
      Ids all_ids(20);
      std::ranges::iota(all_ids, 0);
      const Found found = table.lookup(make_ids(all_ids));
      const Tensor gradients = copy_to_device(Floats(20L * 33, -1e-4));
      for (int step = 0; step < 2000; ++step) cluster.step(found, gradients);
      const Floats weights = read_all_rows(table);
      EXPECT_NEAR(std::reduce(weights.begin(), weights.end(), 0.0) / (20 * 33), 1.2, 0.008);
      EXPECT_GT(std::ranges::min(weights), 1.02);
    }
  });
}

TEST_P(ClusterHalfPrecision, StepMatchesReferenceWithinOneUlpForEveryOptimizer) {
  run_with_one_worker([](Cluster& cluster) {
    Random random(1);
    for (int table_index = 0; const Optimizer& optimizer : make_all_optimizers()) {
      for (const auto& [dtype, dim] :
           {std::pair{DType::float16, 5}, {DType::bfloat16, 133}, {DType::float16, 32}}) {
        TableOptions options = make_half_table_options(dtype, 30, dim);
        options.name = std::to_string(table_index++);
        options.optimizer = optimizer;
        options.init = Uniform{-1, 1};
        options.padding_id = 3;
        const Table table = cluster.table(options);
        ReferenceTable reference(options, read_all_rows(table));
        for (int step = 0; step < 3; ++step) {
          const Ids ids = random.draw_skewed_ids(200, 30);
          const Floats gradients = random.draw_floats(200L * dim);
          reference.assign(ids, read_rows(table, ids));
          reference.push(ids, gradients);
          reference.step();
          cluster.step(table.lookup(make_ids(ids)), copy_to_device(gradients));
          ASSERT_TRUE(is_close(read_rows(table, ids), reference.lookup(ids),
                               dtype == DType::float16 ? 0x1p-10 : 0x1p-7));
        }
      }
    }
  });
}

TEST_P(ClusterHalfPrecision, StepSkipsRowThatOverflowsFloat16) {
  run_with_one_worker([](Cluster& cluster) {
    TableOptions options = make_half_table_options(DType::float16, 2, 2);
    options.optimizer = Adagrad{.lr = 1000, .eps = 0};
    const Table table = cluster.table(options);
    table.assign_all(Floats{1, 65504, 1, 1});
    table.push(make_selected_rows({0, 1}, {-1, -1, -1, -1}, 2, 2));
    EXPECT_EQ(cluster.step().skipped_rows, 1);
    table.push(make_selected_rows({0}, {1, 1}, 2, 2));
    table.set_learning_rate(32);
    cluster.step();  // The skipped step did not change the accumulators.
    EXPECT_EQ(read_all_rows(table), (Floats{-31, 65472, 1001, 1001}));
  });
}

TEST_P(ClusterHalfPrecision, AssignRejectsFiniteWeightThatWouldBecomeInfinite) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_half_table_options(DType::float16, 2, 2));
    table.assign_all(copy_to_device(Floats{1, 65519, -INFINITY, 2}));
    EXPECT_THAT(
        get_error_message([&] { table.assign_all(copy_to_device(Floats{3, 3, 3, -65520})); }),
        HasSubstr("weight -65520 at row 1, column 1 is outside the range of float16"));
    EXPECT_THROW(table.assign(make_ids({1}), copy_to_device(Floats{1e5, 3}).to(DType::bfloat16)),
                 InvalidArgument);
    EXPECT_EQ(read_all_rows(table), (Floats{1, 65504, -INFINITY, 2}));

    TableOptions options = make_half_table_options(DType::bfloat16, 1, 1);
    options.name = "wide";
    const Table wide_table = cluster.table(options);
    wide_table.assign_all(Floats{0x1.fefffep127F});
    EXPECT_THROW(wide_table.assign_all(Floats{0x1.ffp127F}), InvalidArgument);
    EXPECT_EQ(read_all_rows(wide_table), Floats{0x1.fep127F});
  });
}

TEST_P(ClusterHalfPrecision, GradientsSumInFloat32AndResultsRoundOnce) {
  run_with_one_worker([](Cluster& cluster) {
    for (const DType dtype : kHalfDtypes) {
      const Table table = cluster.table(make_sgd_table_options(2, 1, to_string(dtype)));
      const SelectedRows ones(make_ids(Ids(4096, 1)), make_matrix(Floats(4096, 1), 1).to(dtype), 2);
      EXPECT_EQ(to_widened_floats(ones.merge().values()), Floats{4096});
      table.push(ones);
      cluster.step(table.lookup(make_ids({0})), copy_to_device(Floats{-1}).to(dtype));
      EXPECT_EQ(read_all_rows(table), (Floats{1, -4096}));

      const Tensor found =
          table
              .pool(RaggedTensor::from_lists<std::int64_t>({Ids(4097, 0), {1}}, get_device()),
                    {.dtype = dtype})
              .values();
      EXPECT_EQ(found.dtype(), dtype);
      EXPECT_EQ(to_widened_floats(found), (Floats{4096, -4096}));
      const Tensor out = Tensor::zeros({2, 2}, dtype, get_device());
      table.lookup(make_ids({1, 0}), {.out = out.transpose(0, 1)[1]});
      EXPECT_EQ(to_widened_floats(out), (Floats{0, -4096, 0, 1}));
    }
  });
}

TEST_P(ClusterHalfPrecision, WireDtypeRoundsEachWorkerSumAndHalvesTraffic) {
  const auto program = [](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(1, 100);
    options.wire = DType::bfloat16;
    const Table table = cluster.table(options);
    const Found found = table.lookup(make_ids({0, 0, 0}));
    Floats gradients(300, 1.F / 512);
    std::fill_n(gradients.begin(), 100, 1);
    const int server_rank = cluster.workers() + cluster.shards() - 1;
    cluster.step(found, copy_to_device(gradients));  // 1 + 1/256 is a tie, and rounds to 1.
    EXPECT_THAT(read_all_rows(table), testing::Each(-cluster.workers()));
    if (server_rank == 2 && !is_on_service())
      EXPECT_LT(cluster.traffic(server_rank).bytes_sent, 700);
  };
  run_cluster({1, 0}, program);
  run_cluster({2, 1}, program);
  run_cluster({3, 3}, program);
}

TEST_P(ClusterHalfPrecision, TrainingAndResumeAreBitwiseIdenticalOnAnyShardCount) {
  Bits expected_bits;
  const auto program = [&](Cluster& cluster) {
    std::vector<Table> tables;
    for (const DType dtype : kHalfDtypes) {
      TableOptions options = make_half_table_options(dtype, 101, 3);
      options.optimizer = Adam{.lr = 0.01};
      options.init = Normal{};
      options.wire = dtype == DType::float16 ? DType::bfloat16 : DType::float32;
      tables.push_back(cluster.table(options));
    }
    if (cluster.shards() == 3 && !is_on_service()) {
      cluster.load(get_path("c"));
    } else {
      run_training_steps(cluster, tables, 0, 4);
      cluster.save(get_checkpoint_name("c"));
    }
    run_training_steps(cluster, tables, 4, 8);
    const Bits bits = read_weight_bits(tables);
    if (cluster.rank() == 0 && expected_bits.empty()) expected_bits = bits;
    if (cluster.rank() == 0) EXPECT_EQ(bits, expected_bits);
  };
  run_with_two_workers(program);
}

TEST_P(ClusterHalfPrecision, TrainingIsBitwiseIdenticalOnAnyThreadCountAndInstructionSet) {
  std::vector<Bits> results;
  for (const auto& [instruction_set, thread_count] :
       {std::pair{"baseline", 1}, {"avx2", 2}, {"avx512", 1}}) {
    const ScopedEnvironmentVariable variable("GRADSHARD_ISA", instruction_set);
    Cluster cluster = Cluster::local({.threads = thread_count});
    Bits& bits = results.emplace_back();
    for (const auto& [dtype, dim] :
         {std::pair{DType::float16, 64}, {DType::float16, 47}, {DType::bfloat16, 32}}) {
      const Table table = cluster.table({.name = std::to_string(dim),
                                         .rows = 500,
                                         .dim = dim,
                                         .init = Normal{0, 1e-4},
                                         .device = get_device(),
                                         .dtype = dtype});
      const Ids ids = Random(1).draw_skewed_ids(40'000, 500);
      const Found found = table.lookup(make_ids(ids));
      cluster.step(found, found.values());
      const auto bags = RaggedTensor::from_lists<std::int64_t>({ids, {1, 2}}, get_device());
      std::ranges::copy(to_bits(to_floats(table.pool(bags).values())), std::back_inserter(bits));
      std::ranges::copy(read_weight_bits({table}), std::back_inserter(bits));
    }
  }
  EXPECT_THAT(results, testing::Each(results.front()));
}

TEST_P(ClusterHalfPrecision, LoadWeightsOnlyConvertsDtype) {
  run_once([&] {
    Cluster float32_cluster = Cluster::local();
    float32_cluster.table(make_sgd_table_options(3, 1, "bfloat16")).assign_all(Floats{1.001, 2, 3});
    float32_cluster.save(get_path("c"));
    Cluster bfloat16_cluster = Cluster::local();
    const Table table = bfloat16_cluster.table(make_half_table_options(DType::bfloat16, 3));
    EXPECT_THAT(get_error_message([&] { bfloat16_cluster.load(get_path("c")); }),
                HasSubstr("dtype float32, but the cluster's has bfloat16"));
    bfloat16_cluster.load(get_path("c"), {.weights_only = true});
    bfloat16_cluster.save(get_path("c"));
    float32_cluster.load(get_path("c"), {.weights_only = true});
    EXPECT_EQ(read_all_rows(float32_cluster.find_table("bfloat16")), (Floats{1, 2, 3}));
  });
}

}  // namespace
}  // namespace gradshard
