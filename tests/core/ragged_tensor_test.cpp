#include <numeric>

#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

using Lists = std::vector<Doubles>;

class Ragged : public SparseTest {
 protected:
  static RaggedTensor parse_ragged(std::string_view text, std::optional<DType> dtype = {}) {
    return RaggedTensor::parse(text, dtype, get_device());
  }
  static std::string get_parse_error(std::string_view text, std::optional<DType> dtype = {}) {
    return get_error_message([&] { parse_ragged(text, dtype); });
  }
};
INSTANTIATE_ON_DEVICES(Ragged, kCpuAndGpu);

TEST_P(Ragged, ConstructionFromListsTextSplitsAndIdsIsEquivalent) {
  const RaggedTensor lists = RaggedTensor::from_lists(Lists{{1}, {2, 3, 4, 5}, {}}, get_device());
  EXPECT_EQ(lists.dtype(), DType::float64);
  EXPECT_EQ(lists, parse_ragged("[[1] [2 3 4 5] []]", DType::float64));
  EXPECT_EQ(
      RaggedTensor::from_lists(
          std::vector<std::vector<std::vector<int>>>{{{1}, {2, 3}, {}}, {{10}}}, get_device()),
      parse_ragged("[[[1] [2 3] []] [[10]]]"));

  for (const DType dtype : kValueTypes) {
    const RaggedTensor text = parse_ragged("[[1] [2 3 4 5] []]", dtype);
    EXPECT_EQ(text.dim0(), 3);
    EXPECT_EQ(text.dtype(), dtype);
    EXPECT_EQ(text.device(), get_device());
    const Tensor values = make_tensor({1, 2, 3, 4, 5}, {5}, dtype);
    EXPECT_EQ(RaggedTensor({make_ids({0, 1, 5, 5})}, values), text);
    EXPECT_EQ(RaggedTensor::from_row_ids({make_ids({0, 1, 1, 1, 1})}, values, 3), text);
    EXPECT_EQ(RaggedTensor::from_row_ids({make_ids({0, 0, 2}), make_ids({0, 0, 0, 2, 2})}, values),
              parse_ragged("[[[1 2 3] []] [] [[4 5]]]", dtype));
  }
}

TEST_P(Ragged, TotSizeCountsTheItemsOfEachAxis) {
  const RaggedTensor two_axes = parse_ragged("[ [1 2 3] [] [5 8] ]");
  EXPECT_EQ((Ids{two_axes.num_axes(), two_axes.tot_size(0), two_axes.tot_size(1)}), (Ids{2, 3, 5}));
  const RaggedTensor three_axes =
      parse_ragged("[ [[1 2 3] [] [5 8]] [[] [1 5 9 10 -1] [] [] []] ]");
  EXPECT_EQ((Ids{three_axes.num_axes(), three_axes.dim0(), three_axes.tot_size(1),
                 three_axes.tot_size(2)}),
            (Ids{3, 2, 8, 10}));
  EXPECT_THROW(three_axes.tot_size(3), InvalidArgument);
  EXPECT_EQ((Ids{parse_ragged("[]").num_axes(), parse_ragged("[]").dim0(),
                 parse_ragged("[[] [[]]]").num_axes()}),
            (Ids{2, 0, 3}));
}

TEST_P(Ragged, RowSplitsAreReadOnlyInt32AndRebuildTheTensor) {
  EXPECT_EQ(to_ids(parse_ragged("[[1 2] [3] []]").row_splits(1)), (Ids{0, 2, 3, 3}));
  const RaggedTensor tensor = parse_ragged("[[[1 2] [3] []] [[4] [5 6]]]");
  EXPECT_EQ(tensor.row_splits(1).to_vector<std::int32_t>(), (std::vector{0, 3, 5}));
  EXPECT_EQ(to_ids(tensor.row_splits(2)), (Ids{0, 2, 3, 3, 4, 6}));
  EXPECT_EQ(to_ids(tensor.row_ids(2)), (Ids{0, 0, 1, 3, 4, 4}));
  EXPECT_EQ(RaggedTensor(tensor.all_row_splits(), tensor.values()), tensor);
  EXPECT_FALSE(tensor.row_splits(1).is_writable());
}

TEST_P(Ragged, WritingValuesDoesNotAffectAClone) {
  for (const DType dtype : kValueTypes) {
    const RaggedTensor tensor = parse_ragged("[[1] [2] [] [3 4]]", dtype);
    const RaggedTensor clone = tensor.clone();
    EXPECT_EQ(to_doubles(tensor.values()), (Doubles{1, 2, 3, 4}));
    EXPECT_EQ(clone, tensor);
    tensor.values()[0].copy_from(make_tensor({10}, {}, dtype));
    tensor.row(3)[1].copy_from(make_tensor({8}, {}, dtype));
    EXPECT_EQ(tensor, parse_ragged("[[10] [2] [] [3 8]]", dtype));
    EXPECT_NE(clone, tensor);
  }
}

TEST_P(Ragged, EqualsRequiresTheSameListsDtypeAndDevice) {
  const RaggedTensor tensor = parse_ragged("[[1] [2]]");
  for (const char* other : {"[[1 2] []]", "[[1] [2] []]", "[[[1] [2]]]", "[[1.] [2]]"})
    EXPECT_NE(tensor, parse_ragged(other));
  EXPECT_EQ(tensor == tensor.to(Device::cpu()), get_device().is_cpu());
  EXPECT_EQ(tensor.to(Device::cpu()).to(get_device()), tensor);
}

TEST_P(Ragged, IndexingAcceptsAnIntegerOrATensor) {
  for (const DType dtype : kValueTypes) {
    const RaggedTensor nested = parse_ragged("[ [[1 2] [] [10]] [[3] [5]] ]", dtype);
    EXPECT_EQ(nested[0], parse_ragged("[[1 2] [] [10]]", dtype));
    EXPECT_EQ(nested[1], parse_ragged("[[3] [5]]", dtype));
    EXPECT_EQ(nested.select(make_ids({1, 1, 0})),
              parse_ragged("[[[3] [5]] [[3] [5]] [[1 2] [] [10]]]", dtype));

    const RaggedTensor index_lists = parse_ragged("[[1 2 0] [0 1] [2 3] []]");
    const RaggedTensor lists = parse_ragged("[[10 20] [300] [-10 0 -1] [-2 4 5]]", dtype);
    EXPECT_EQ(to_ids(index_lists.row(0)), (Ids{1, 2, 0}));
    EXPECT_EQ(lists.select(index_lists.row(0)), parse_ragged("[[300] [-10 0 -1] [10 20]]", dtype));
    EXPECT_EQ(lists.select(index_lists.row(1)), parse_ragged("[[10 20] [300]]", dtype));
    EXPECT_EQ(lists.select(index_lists.row(2)), parse_ragged("[[-10 0 -1] [-2 4 5]]", dtype));
    EXPECT_EQ(lists.select(index_lists.row(3)), parse_ragged("[]", dtype));
  }
  EXPECT_EQ(parse_ragged("[[[[1]]] [[[2] [3 4]] [] [[5]]]]")[1],
            parse_ragged("[[[2] [3 4]] [] [[5]]]"));
  EXPECT_THAT(get_error_message([] { parse_ragged("[[1]]").select(make_ids({0, 1})); }),
              HasSubstr("index 1 at position 1"));
  EXPECT_THAT(get_error_message([] { parse_ragged("[[1]]").row(-1); }), HasSubstr("index -1"));
  EXPECT_THAT(get_error_message([] { parse_ragged("[[1]]")[0]; }), HasSubstr("row()"));
}

TEST_P(Ragged, SumReducesInnermostListsAndBroadcastsItsGradient) {
  for (const DType dtype : kValueTypes) {
    const RaggedTensor tensor = parse_ragged("[[1 2] [] [5]]", dtype);
    EXPECT_EQ(tensor.sum().dtype(), dtype);
    EXPECT_EQ(to_doubles(tensor.sum()), (Doubles{3, 0, 5}));
    EXPECT_EQ(to_doubles(tensor.sum_gradient(make_tensor({10, 20, 30}, {3}, dtype))),
              (Doubles{10, 10, 30}));
    EXPECT_THROW(tensor.sum_gradient(make_tensor({10, 20}, {2}, dtype)), InvalidArgument);
  }
  EXPECT_EQ(to_doubles(parse_ragged("[[[1 2] []] [] [[4]]]").sum()), (Doubles{3, 0, 4}));
  EXPECT_EQ(to_doubles(parse_ragged("[[] []]").sum()), (Doubles{0, 0}));
}

TEST_P(Ragged, OperationsMatchNestedVectorsOfAnyLength) {
  Random random(1);
  Lists lists(600);
  Doubles sums;
  for (Doubles& list : lists) {
    const std::int64_t max_length =
        random.draw_index(200) == 0 ? 40'000 : Ids{1, 5, 20, 300}[random.draw_index(4)];
    for (std::int64_t remaining = random.draw_index(max_length); remaining > 0; --remaining)
      list.push_back(static_cast<double>(random.draw_index(99)));
    sums.push_back(std::reduce(list.begin(), list.end()));
  }
  const RaggedTensor tensor = RaggedTensor::from_lists(lists, get_device());
  EXPECT_EQ(to_doubles(tensor.sum()), sums);
  EXPECT_TRUE(parse_ragged(to_string(tensor), DType::float64) == tensor);
  EXPECT_TRUE(RaggedTensor::from_row_ids({tensor.row_ids(1)}, tensor.values(), 600) == tensor);

  const Ids indices = random.draw_uniform_ids(300, 600);
  Lists selection;
  for (const std::int64_t index : indices) selection.push_back(lists[index]);
  EXPECT_TRUE(tensor.select(make_ids(indices)) ==
              RaggedTensor::from_lists(selection, get_device()));
}

TEST_P(Ragged, SumIsBitwiseIdenticalToMerge) {
  Random random(2);
  Ids row_ids;
  for (std::int64_t row = 0; row < 400; ++row) row_ids.insert(row_ids.end(), 1 + row % 200, row);
  Floats values = random.draw_floats(std::ssize(row_ids));
  values[0] = -0.F;
  EXPECT_EQ(to_bits(to_floats(
                RaggedTensor::from_row_ids({make_ids(row_ids)}, copy_to_device(values)).sum())),
            to_bits(to_floats(make_selected_rows(row_ids, values, 400).merge().values())));
}

TEST_P(Ragged, ParseAcceptsCommasSignsAndAnyWhitespace) {
  const RaggedTensor expected = parse_ragged("[[1 -2] [] [3]]");
  EXPECT_EQ(to_string(expected), "[[1 -2] [] [3]]");
  for (const char* text :
       {"[[1,-2],[],[3]]", "[[+1 -2][][3,],]", "\r\n[ [1,\t-2]\r\n  [ ]\n  [3] ]\n"})
    EXPECT_EQ(parse_ragged(text), expected);
  EXPECT_EQ(to_string(parse_ragged("[[0.1 1e-3 -inf] [7]]")), "[[0.1 0.001 -inf] [7.0]]");
  EXPECT_EQ(to_ids(parse_ragged("[[9007199254740993]]", DType::int64).values()),
            Ids{9'007'199'254'740'993});
}

TEST_P(Ragged, ParseReportsTheInvalidTokenAndItsPosition) {
  EXPECT_THAT(get_parse_error("[[1 x2]]"), HasSubstr("\"x2\" at position 4"));
  EXPECT_THAT(get_parse_error("[[1.5]]", DType::int32), HasSubstr("\"1.5\" at position 2"));
  EXPECT_THAT(get_parse_error("[[3000000000]]"), HasSubstr("out of range for int32"));
  EXPECT_THAT(get_parse_error("[[1e60]]"), HasSubstr("out of range for float32"));
  EXPECT_THAT(get_parse_error("[[1]"), HasSubstr("the end at position 4: expected ']'"));
  EXPECT_THAT(get_parse_error("[[1]]]"), HasSubstr("\"]\" at position 5"));
  EXPECT_THAT(get_parse_error("[[1,,2]]"), HasSubstr("\",\" at position 4"));
  EXPECT_THAT(get_parse_error("[[1] [[2]]]"), HasSubstr("\"2\" at position 7"));
  EXPECT_THAT(get_parse_error("[[1 []]]"), HasSubstr("\"1\" at position 2"));
  EXPECT_THAT(get_parse_error("[1 2]"), HasSubstr("\"1\" at position 1"));
  EXPECT_THAT(get_parse_error(""), HasSubstr("expected '['"));
  EXPECT_EQ(parse_ragged(std::string(16, '[') + "1" + std::string(16, ']')).num_axes(), 16);
  EXPECT_THAT(get_parse_error(std::string(1'000'000, '[')),
              HasSubstr("position 16: lists nest at most 16"));
}

TEST_P(Ragged, ConstructionReportsInvalidSplitsAndIds) {
  const Tensor four_values = make_tensor({1, 2, 3, 4}, {4});
  EXPECT_EQ(get_error_message([&] { RaggedTensor({make_ids({0, 3, 2, 4})}, four_values); }),
            "row_splits(1): 2 at position 2 is less than the previous split");
  EXPECT_THAT(
      get_error_message([&] { RaggedTensor({make_ids({0, (1LL << 32) + 4})}, four_values); }),
      HasSubstr("4294967300 at position 1"));
  EXPECT_THAT(
      get_error_message([&] { RaggedTensor({make_ids({0, 2}), make_ids({0, 4})}, four_values); }),
      HasSubstr("row_splits(1): 2"));
  EXPECT_THAT(get_error_message([&] { RaggedTensor({make_ids({})}, four_values); }),
              HasSubstr("must not be empty"));
  EXPECT_THAT(get_error_message([&] { RaggedTensor({}, four_values); }), HasSubstr("2 to 16 axes"));
  EXPECT_THAT(
      get_error_message([&] { RaggedTensor::from_row_ids({make_ids({0, 2, 1, 2})}, four_values); }),
      HasSubstr("row_ids(1): 1 at position 2"));
  EXPECT_THAT(get_error_message(
                  [&] { RaggedTensor::from_row_ids({make_ids({0, 0, 1, 2})}, four_values, 2); }),
              HasSubstr("2 at position 3"));
  EXPECT_THAT(get_error_message([&] {
                RaggedTensor::from_row_ids({make_ids({0, 0, 1, INT64_MAX})}, four_values);
              }),
              HasSubstr("at position 3"));
  EXPECT_THAT(get_error_message([&] { RaggedTensor::from_row_ids({make_ids({0})}, four_values); }),
              HasSubstr("4 values"));
}

}  // namespace
}  // namespace gradshard
