#include <algorithm>
#include <cmath>
#include <set>

#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

class Merge : public DeviceTest {
 protected:
  static void expect_reference_sums(const Ids& row_ids, const Floats& values, std::int64_t height,
                                    std::int64_t dim) {
    RowSums sums;
    add_rows(sums, row_ids, values, dim);
    Ids expected_rows;
    std::vector<double> expected_values;
    for (const auto& [row, sum] : sums) {
      expected_rows.push_back(row);
      expected_values.insert(expected_values.end(), sum.begin(), sum.end());
    }
    const SelectedRows merged = make_selected_rows(row_ids, values, height, dim).merge();
    EXPECT_EQ(to_ids(merged.rows()), expected_rows);
    EXPECT_TRUE(is_close(to_floats(merged.values()), expected_values, 2e-4));
  }

  /// The documented order: chunks of 128 from left to right, and then their sums recursively.
  static float compute_tree_sum(Floats terms) {
    while (terms.size() > 1) {
      Floats sums;
      for (std::size_t i = 0; i < terms.size(); ++i) {
        if (i % 128 == 0) {
          sums.push_back(terms[i]);
        } else {
          sums.back() += terms[i];
        }
      }
      terms = sums;
    }
    return terms.front();
  }
};
INSTANTIATE_ON_DEVICES(Merge, kCpuAndGpu);

TEST_P(Merge, SortsRowsAndSumsDuplicates) {
  const SelectedRows input =
      make_selected_rows({0, 5, 5, 4, 19}, {1, 1, 2, 2, 3, 3, 4, 4, 1, 1}, 20, 2);
  const SelectedRows merged = input.merge();
  EXPECT_EQ(to_ids(merged.rows()), (Ids{0, 4, 5, 19}));
  EXPECT_EQ(merged.height(), 20);
  EXPECT_EQ(merged.values().shape(), (Shape{4, 2}));
  EXPECT_EQ(to_floats(merged.values()), (Floats{1, 1, 4, 4, 5, 5, 1, 1}));
  EXPECT_EQ(merged.device(), get_device());
  EXPECT_EQ(to_ids(input.rows()), (Ids{0, 5, 5, 4, 19}));
}

TEST_P(Merge, KeepsTheTypesOfRowsAndValues) {
  const SelectedRows merged =
      SelectedRows(copy_to_device(std::vector<std::int32_t>{7, 2, 7}),
                   copy_to_device({std::vector<double>{1e-12, 3, 1}, {3, 1}}), 8)
          .merge();
  EXPECT_EQ(merged.rows().to_vector<std::int32_t>(), (std::vector<std::int32_t>{2, 7}));
  EXPECT_EQ(merged.values().to_vector<double>(), (std::vector<double>{3, 1 + 1e-12}));
}

TEST_P(Merge, ReturnsNoRowsWhenInputIsEmpty) {
  for (const std::int64_t height : {0, 5}) {
    EXPECT_EQ(make_selected_rows({}, {}, height, 3).merge().values().shape(), (Shape{0, 3}));
  }
}

TEST_P(Merge, MatchesReferenceForAnyDimAndLength) {
  Random random(1);
  for (const std::int64_t dim : {1, 2, 3, 7, 16, 32, 33, 64, 100, 128, 129, 515}) {
    for (const std::int64_t count : {1, 2, 129, 1500}) {
      SCOPED_TRACE(testing::Message() << count << " x " << dim);
      expect_reference_sums(random.draw_skewed_ids(count, 300), random.draw_floats(count * dim),
                            300, dim);
    }
  }
}

TEST_P(Merge, MatchesReferenceForAnyHeightAndOrder) {
  Random random(2);
  constexpr std::int64_t kIdCount = 40'000;
  for (const std::int64_t height : Ids{1, 2, 4097, 1LL << 32, 1LL << 52, INT64_MAX}) {
    SCOPED_TRACE(height);
    Ids row_ids = random.draw_uniform_ids(kIdCount, height);
    row_ids[5] = row_ids[9] = height - 1;
    expect_reference_sums(row_ids, random.draw_floats(kIdCount), height, 1);
    std::sort(row_ids.begin(), row_ids.begin() + kIdCount / 3);
    std::sort(row_ids.begin() + kIdCount / 3, row_ids.end());
    expect_reference_sums(row_ids, random.draw_floats(kIdCount), height, 1);
    std::ranges::sort(row_ids);
    expect_reference_sums(row_ids, random.draw_floats(kIdCount), height, 1);
  }
}

TEST_P(Merge, AddsInTheDocumentedOrder) {
  Random random(3);
  Ids row_ids;
  for (const std::int64_t length : {1, 127, 128, 129, 256, 257, 16'384, 16'385, 20'000}) {
    row_ids.insert(row_ids.end(), length, length);
  }
  std::ranges::shuffle(row_ids, std::mt19937(4));
  const Floats values = random.draw_floats(std::ssize(row_ids));
  std::map<std::int64_t, Floats> terms;
  for (std::size_t i = 0; i < row_ids.size(); ++i) terms[row_ids[i]].push_back(values[i]);
  Floats expected;
  for (const auto& [row, row_terms] : terms) expected.push_back(compute_tree_sum(row_terms));
  EXPECT_EQ(to_bits(to_floats(make_selected_rows(row_ids, values, 30'000).merge().values())),
            to_bits(expected));
}

TEST_P(Merge, IsBitwiseIdenticalIn200RunsOf50000Duplicates) {
  const SelectedRows input =
      make_selected_rows(Ids(50'000, 3), Random(5).draw_floats(50'000 * 4L), 10, 4);
  Workspace workspace;
  std::set<std::vector<std::uint32_t>> patterns;
  for (int run = 0; run < 200; ++run) {
    patterns.insert(to_bits(to_floats(input.merge({.workspace = &workspace}).values())));
  }
  EXPECT_EQ(patterns.size(), 1);
}

TEST_P(Merge, IsExactWhereASequentialFloatSumSaturates) {
  constexpr std::int64_t kEntryCount = 1 << 25;
  const SelectedRows ones(copy_to_device(std::vector<std::int32_t>{0}).strided({kEntryCount}, {0}),
                          copy_to_device(Floats{1}).strided({kEntryCount, 1}, {0, 1}), 1);
  EXPECT_EQ(to_floats(ones.merge().values()), Floats{33'554'432});
}

TEST_P(Merge, ReadsStridedInput) {
  const Tensor strided_ids = make_ids({2, -1, 0, -1, 2}).strided({3}, {2});
  const Tensor transposed = make_matrix({1, 2, 3, 10, 20, 30}, 3).transpose(0, 1);
  EXPECT_EQ(to_floats(SelectedRows(strided_ids, transposed, 3).merge().values()),
            (Floats{2, 20, 4, 40}));
  const Tensor repeated = copy_to_device(Floats{1, 2}).strided({3, 2}, {0, 1});
  EXPECT_EQ(to_floats(SelectedRows(strided_ids, repeated, 3).merge().values()),
            (Floats{1, 2, 2, 4}));
}

TEST_P(Merge, ReportsTheFirstInvalidRowAndKeepsTheWorkspaceUsable) {
  Workspace workspace;
  const RunOptions options{.workspace = &workspace};
  EXPECT_THAT(
      get_error_message([&] { make_selected_rows({3, 10, -1}, {1, 1, 1}, 10).merge(options); }),
      HasSubstr("row 10 at position 1"));
  EXPECT_THAT(get_error_message([&] { make_selected_rows({-1}, {1}, 10).merge(options); }),
              HasSubstr("row -1"));
  EXPECT_THAT(get_error_message([&] { make_selected_rows({0}, {1}, 0).merge(options); }),
              HasSubstr("height 0"));
  EXPECT_EQ(make_selected_rows({3, 3}, {1, 1}, 10).merge(options).size(), 1);
}

TEST_P(Merge, ConstructorRejectsMismatchedArrays) {
  EXPECT_THAT(get_error_message([] { make_selected_rows({1, 2}, {1, 2, 3}, 5); }),
              HasSubstr("(3, 1)"));
  EXPECT_THAT(
      get_error_message([] { SelectedRows(copy_to_device(Floats{1}), make_matrix({1}, 1), 5); }),
      HasSubstr("float32"));
  EXPECT_THAT(get_error_message([] { make_selected_rows({}, {}, -1); }), HasSubstr("height"));
}

TEST_P(Merge, ResultsOutliveLaterCallsAndTheWorkspace) {
  std::optional<Workspace> workspace(std::in_place);
  const SelectedRows first =
      make_selected_rows({1, 1}, {1, 2}, 5).merge({.workspace = &*workspace});
  const SelectedRows second =
      make_selected_rows({2, 2}, {3, 4}, 5).merge({.workspace = &*workspace});
  workspace.reset();
  EXPECT_EQ(to_floats(first.values()), Floats{3});
  EXPECT_EQ(to_floats(second.values()), Floats{7});
}

// Large enough for both the multi-threaded path and the single-threaded path for large inputs.
TEST(MergeOnTheCpu, IsBitwiseIdenticalAcrossThreadCountsAndInstructionSets) {
  Random random(6);
  for (const std::int64_t dim : {7, 64}) {
    const std::int64_t count = 2'400'000 / dim;
    Floats values = random.draw_floats(count * dim);
    Ids row_ids = random.draw_skewed_ids(count, 1 << 22);
    row_ids[0] = row_ids[1] = 5;
    values[0] = values[dim] = -0.F;
    const SelectedRows input(row_ids, {values, {count, dim}}, 1 << 22);
    std::set<std::vector<std::uint32_t>> patterns;
    for (const char* instruction_set : {"baseline", "avx2", "avx512"}) {
      const ScopedEnvironmentVariable limit("GRADSHARD_ISA", instruction_set);
      for (const int thread_count : {1, 2, 5}) {
        Workspace workspace(thread_count);
        patterns.insert(to_bits(to_floats(input.merge({.workspace = &workspace}).values())));
      }
    }
    EXPECT_EQ(patterns.size(), 1) << "dim " << dim;
  }
}

TEST(MergeOnTheCpu, WorkspaceRejectsAnUnknownInstructionSet) {
  const ScopedEnvironmentVariable limit("GRADSHARD_ISA", "avx3");
  EXPECT_THAT(get_error_message([] { Workspace(); }), HasSubstr("'avx3'"));
}

}  // namespace
}  // namespace gradshard
