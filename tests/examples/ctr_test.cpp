#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>
#include <sstream>

#include "tests/support/device_fixture.h"
#include "tests/support/processes.h"

namespace gradshard {
namespace {

using boost::replace_all_copy;
using Fields = std::vector<std::string>;

CommandResult run_ctr(const std::string& flags, const std::string& launcher = "") {
  return run_command(launcher + get_program_path("ctr") + " " + flags);
}

/// Returns the output line that has the log loss and the AUC.
std::string extract_metrics(const CommandResult& result) {
  EXPECT_EQ(result.status, 0) << result.output;
  const std::size_t start = result.output.find("log loss");
  return result.output.substr(start, result.output.find('\n', start) - start);
}

double parse_metric(const std::string& name, const std::string& metrics) {
  return std::stod(metrics.substr(metrics.find(name) + name.size()));
}

/// Returns a line that repeats `integer` and `category` in all fields of their type.
std::string make_row(const std::string& label, const std::string& integer,
                     const std::string& category) {
  return fmt::format("{}\t{}\t{}\n", label, fmt::join(Fields(13, integer), "\t"),
                     fmt::join(Fields(26, category), "\t"));
}

std::string make_header() {
  std::string line = "label";
  for (int i = 1; i <= 13; ++i) line += fmt::format("\tI{}", i);
  for (int i = 1; i <= 26; ++i) line += fmt::format("\tC{}", i);
  return line + "\n";
}

/// Calls `edit` on the fields of each line, with the line's index.
std::string edit_fields(const std::string& text, const std::function<void(Fields&, int)>& edit) {
  std::istringstream stream(text);
  std::string edited;
  int line_index = 0;
  for (std::string line; std::getline(stream, line); ++line_index) {
    Fields fields;
    boost::split(fields, line, boost::is_any_of("\t"));
    edit(fields, line_index);
    edited += fmt::format("{}\n", fmt::join(fields, "\t"));
  }
  return edited;
}

class Ctr : public testing::Test {
 protected:
  void write_synthetic_datasets(int row_count) const {
    ASSERT_EQ(
        run_ctr(fmt::format("--synthetic --rows {} --write {}", row_count, directory / "")).status,
        0);
  }

  CommandResult run_on_files(const std::string& flags = "",
                             const std::string& launcher = "") const {
    return run_ctr(fmt::format("--train {} --test {} {}", train_path, test_path, flags), launcher);
  }

  std::string get_metrics(const std::string& flags = "", const std::string& launcher = "") const {
    return extract_metrics(run_on_files(flags, launcher));
  }

  std::string get_metrics_for_text(const std::string& text) const {
    write_file(train_path, text);
    write_file(test_path, text);
    return get_metrics("--batch 2");
  }

  std::string get_error_output(const std::string& flags = "",
                               const std::string& launcher = "") const {
    const CommandResult result = run_on_files(flags, launcher);
    EXPECT_EQ(result.status, 1) << result.output;
    return result.output;
  }

  TemporaryDirectory directory;
  std::string train_path = directory / "train.tsv";
  std::string test_path = directory / "test.tsv";
  std::string valid_text = make_row("1", "30", "00ab12cd") + make_row("0", "-1", "") +
                           make_row("0", "", "ffffffff") + make_row("1", "100000", "00ab12cd") +
                           make_row("0", "30", "");
};

TEST_F(Ctr, TrainingLearnsSyntheticSignalOnlyWithFactors) {
  const std::string flags = "--synthetic --rows 50000 --batch 64";
  const std::string metrics_with_factors = extract_metrics(run_ctr(flags));
  EXPECT_GT(parse_metric("AUC", metrics_with_factors), 0.84);
  EXPECT_LT(parse_metric("log loss", metrics_with_factors), 0.48);
  EXPECT_LT(parse_metric("AUC", extract_metrics(run_ctr(flags + " --dim 0"))), 0.6);
}

TEST_F(Ctr, WriteFlagStoresTheSyntheticDatasets) {
  write_synthetic_datasets(1000);
  EXPECT_EQ(get_metrics("--epochs 2"),
            extract_metrics(run_ctr("--synthetic --rows 1000 --epochs 2")));
  EXPECT_THAT(run_ctr("--synthetic --write " + (directory / "")).output,
              HasSubstr("already exists"));
}

TEST_F(Ctr, MetricsAreIdenticalForAnyShardPlacement) {
  write_synthetic_datasets(1000);
  const std::string single_process_result = get_metrics();
  EXPECT_EQ(get_metrics("--servers 2"), single_process_result);
  EXPECT_EQ(get_metrics("--servers 1", make_mpirun_command(3)),
            get_metrics("", make_mpirun_command(2)));
  EXPECT_NE(get_metrics("--seed 2"), single_process_result);
  EXPECT_NE(get_metrics("--admit-after 2"), single_process_result);
}

TEST_F(Ctr, MetricsMatchMpiJobAfterRejoiningService) {
  write_synthetic_datasets(1000);
  const std::string flags = "--admit-after 2 --epochs 2 ";
  const ShardProcess first_shard("--shard 0/2");
  const ShardProcess second_shard("--shard 1/2");
  const std::string connect_flags =
      flags + "--connect " + first_shard.get_address() + "," + second_shard.get_address();
  EXPECT_EQ(run_on_files(connect_flags + " --epochs 1", make_mpirun_command(2)).status, 0);
  const CommandResult rejoined = run_on_files(connect_flags, make_mpirun_command(2));
  EXPECT_THAT(rejoined.output, HasSubstr("rejoining after step 4"));
  EXPECT_EQ(extract_metrics(rejoined), get_metrics(flags, make_mpirun_command(2)));
}

TEST_F(Ctr, LossIsUnchangedWhenWorkersHaveEmptyBatches) {
  const double single_process_result = parse_metric("log loss", get_metrics_for_text(valid_text));
  EXPECT_NEAR(parse_metric("log loss", get_metrics("--batch 2", make_mpirun_command(3))),
              single_process_result, 1e-5);
}

TEST_F(Ctr, AucCountsTiesAsHalf) {
  write_file(train_path, make_row("1", "", "a") + make_row("0", "", "b"));
  write_file(test_path, make_row("1", "", "a") + make_row("0", "", "a") + make_row("0", "", "b"));
  EXPECT_EQ(parse_metric("AUC", get_metrics()), 0.75);
  EXPECT_EQ(get_metrics("--dim 0 --epochs 0"), "log loss 0.693147  AUC 0.500000");
}

TEST_F(Ctr, KeysDifferForEqualValuesInDifferentFields) {
  const std::string positive_row =
      "1" + std::string(14, '\t') + "a\tb" + std::string(24, '\t') + "\n";
  const std::string negative_row =
      "0" + std::string(14, '\t') + "b\ta" + std::string(24, '\t') + "\n";
  EXPECT_EQ(parse_metric("AUC", get_metrics_for_text(positive_row + negative_row)), 1);
}

TEST_F(Ctr, ReaderAcceptsCommonCsvDialects) {
  const std::string comma_separated = replace_all_copy(valid_text, "\t", ",");
  std::string numbered_header = "0";
  for (int column = 1; column < 40; ++column) numbered_header += fmt::format(",{}", column);
  const std::map<std::string, std::string> variants{
      {"commas", comma_separated},
      {"semicolons", replace_all_copy(valid_text, "\t", ";")},
      {"header", "\n" + make_header() + valid_text},
      {"header of numbers", numbered_header + "\n" + comma_separated},
      {"CRLF", replace_all_copy(valid_text, "\n", "\r\n")},
      {"CR", replace_all_copy(valid_text, "\n", "\r")},
      {"trailing delimiters", replace_all_copy(valid_text, "\n", "\t\n")},
      {"trailing delimiters in rows", make_header() + replace_all_copy(valid_text, "\n", "\t\t\n")},
      {"trailing delimiter in header", replace_all_copy(make_header(), "\n", "\t\n") + valid_text},
      {"blank lines",
       "\n" + replace_all_copy(valid_text, "\n", "\n \n") + make_row("", "", "") + "\n"},
      {"byte order mark", "\ufeff" + valid_text},
      {"no final newline", valid_text.substr(0, valid_text.size() - 1)},
      {"upper case", boost::to_upper_copy(valid_text)},
      {"spaces", replace_all_copy(valid_text, "\t", " \t ")},
      {"quotes",
       '"' +
           replace_all_copy(replace_all_copy(boost::trim_copy(comma_separated), ",", "\",\""), "\n",
                            "\"\n\"") +
           '"'},
      {"pandas and R", make_row("1.0", "30.0", "ab12cd") + make_row("0", "-1.0", "NA") +
                           make_row("0", "NaN", "ffffffff") + make_row("1", "1e+05", "00ab12cd") +
                           make_row("0", "30", "")}};
  const std::string expected = get_metrics_for_text(valid_text);
  for (const auto& [name, text] : variants) EXPECT_EQ(get_metrics_for_text(text), expected) << name;
}

TEST_F(Ctr, ReaderReportsLineNumberOfInvalidRow) {
  const std::map<std::string, std::string> expected_errors{
      {make_row("2", "1", "a"), "label (field 1) must be 0 or 1, but is '2'"},
      {make_row("", "1", "a"), "label (field 1) must be 0 or 1, but is ''"},
      {make_header(), "label (field 1) must be 0 or 1, but is 'label'"},
      {make_row("1", "1.5", "a"), "I1 (field 2) must be an integer"},
      {make_row("1", "1.000", "a"), "I1 (field 2) must be an integer"},
      {make_row("1", "inf", "a"), "I1 (field 2) must be an integer"},
      {make_row("1", "1", "1.23E+71"), "C1 (field 15) must be up to 8 hexadecimal digits"},
      {make_row("1", "1", "123456789"), "C1 (field 15) must be up to 8 hexadecimal digits"},
      {"1\t2\n", "expected 40 fields (a label, 13 integers, 26 categories), but found 2"},
      {"\"1\t2\n", "misplaced or unterminated quote"},
      {"1\t" + make_row("1", "1", ""),
       "expected 40 fields (a label, 13 integers, 26 categories), but found 41"},
      {std::string("1\0\t\0", 4), "not UTF-8 text"},
      {std::string(1 << 20, '1'), "the line must be shorter than 65536 bytes"}};
  write_file(test_path, valid_text);
  for (const auto& [line, expected_error] : expected_errors) {
    write_file(train_path,
               fmt::format("{}\r\n{}{}{}", make_header(), valid_text, line, valid_text));
    EXPECT_THAT(get_error_output(),
                HasSubstr(fmt::format("{}, line 8: {}", train_path, expected_error)));
  }
}

TEST_F(Ctr, ReaderRejectsInvalidFirstLine) {
  write_file(test_path, make_row("yes", "", "a") + valid_text);
  EXPECT_THAT(get_error_output(), HasSubstr(test_path + ", line 1: label"));
  write_file(test_path, replace_all_copy(make_header(), "I2\tI3", "I3\tI3") + valid_text);
  EXPECT_THAT(get_error_output(), testing::ContainsRegex("line 1: .* has 0 columns I2"));
  write_file(test_path, replace_all_copy(make_header(), "label", "sold\tviewed") + valid_text);
  EXPECT_THAT(get_error_output(), HasSubstr("line 1: expected one column named label"));
  write_file(test_path, "7\t" + make_row("1", "1", "a"));
  EXPECT_THAT(get_error_output(), HasSubstr("additional columns require a header"));
}

// The test set keeps Criteo's order, so a column that is misidentified changes the metrics.
TEST_F(Ctr, ReaderIdentifiesColumnsByHeader) {
  write_synthetic_datasets(100);
  const std::string expected = get_metrics();
  const std::string rows = read_file(train_path);
  const auto rename_columns = [&](const std::function<std::string(int)>& get_name) {
    return fmt::format(
        "{}\n{}", fmt::join(std::views::iota(0, 40) | std::views::transform(get_name), "\t"), rows);
  };
  const std::string unknown_names = rename_columns([](int i) { return std::string(i + 1, 'x'); });
  const std::string zero_based_names = rename_columns([](int i) {
    if (i == 0) return std::string("Clicked");
    return i < 14 ? fmt::format("int_{}", i - 1) : fmt::format("cat_{}", i - 14);
  });
  const std::string numbered_names = rename_columns([](int i) { return std::to_string(i); });
  for (const std::string& text :
       {boost::to_lower_copy(make_header()) + rows, zero_based_names, numbered_names}) {
    for (const char* id_name : {"Id", ""}) {
      write_file(train_path, edit_fields(text, [&](Fields& fields, int line_index) {
                   std::ranges::reverse(fields);
                   fields.insert(fields.begin(),
                                 line_index == 0 ? id_name : std::to_string(line_index));
                 }));
      EXPECT_EQ(get_metrics(), expected) << text.substr(0, 20) << id_name;
    }
  }
  write_file(train_path, unknown_names);
  EXPECT_EQ(get_metrics(), expected);
}

TEST_F(Ctr, ReaderRereadsCompressedFileInEachEpoch) {
  write_synthetic_datasets(100);
  const std::string expected = get_metrics("--epochs 2");
  ASSERT_EQ(run_command("xz " + train_path).status, 0);
  train_path += ".xz";
  EXPECT_EQ(get_metrics("--epochs 2"), expected);
}

TEST_F(Ctr, ServiceJobRejectsOtherDataOrSettingsAndStaysResumable) {
  const ShardProcess shard;
  const std::string flags = "--batch 2 --connect " + shard.get_address();
  const std::string expected = get_metrics_for_text(valid_text);
  EXPECT_EQ(get_metrics(flags), expected);
  for (const char* change : {" --batch 1", " --workers 2"})
    EXPECT_THAT(get_error_output(flags + change), HasSubstr("job 'ctr' has different data"));
  for (const char* change : {" --dim 0", " --dim 0 --job other", " --lr 1 --job other"})
    EXPECT_THAT(get_error_output(flags + change), HasSubstr("ctr model has different data"));
  const std::string other_text = replace_all_copy(valid_text, "ffffffff", "eeeeeeee");
  write_file(train_path, other_text);
  EXPECT_THAT(get_error_output(flags), HasSubstr("another --job"));

  write_file(train_path, make_header() + valid_text);
  const CommandResult resumed = run_on_files(flags);
  EXPECT_THAT(resumed.output, HasSubstr("rejoining after step 3\n"));
  EXPECT_EQ(extract_metrics(resumed), expected);

  write_file(train_path, other_text);
  const CommandResult next_job = run_on_files(flags + " --job day-2");
  EXPECT_THAT(next_job.output, HasSubstr("on the service's trained tables"));
  EXPECT_NE(extract_metrics(next_job), expected);
}

TEST_F(Ctr, ReaderRejectsMissingEmptyAndSingleLabelFiles) {
  EXPECT_THAT(get_error_output(), HasSubstr("cannot open " + test_path));
  write_file(test_path, make_header());
  EXPECT_THAT(get_error_output(), HasSubstr(test_path + " has no rows"));
  write_file(test_path, make_row("0", "1", "a") + make_row("0", "2", "b"));
  EXPECT_THAT(get_error_output(), HasSubstr("has the label 0, but AUC requires both labels"));
  write_file(test_path, valid_text);
  write_file(train_path, "");
  EXPECT_THAT(get_error_output("--servers 1"), HasSubstr(train_path + " has no rows"));
  EXPECT_THAT(get_error_output("--train /dev/null"), HasSubstr("must be a regular file"));
}

TEST_F(Ctr, ServiceIsUnchangedWhenLastLineIsInvalid) {
  const ShardProcess shard;
  const std::string flags = "--batch 2 --connect " + shard.get_address();
  const std::string expected = get_metrics_for_text(valid_text);
  for (const std::string& path : {train_path, test_path}) {
    write_file(path, valid_text + "oops\n");
    EXPECT_THAT(get_error_output(flags), HasSubstr(path + ", line 6"));
    write_file(path, valid_text);
  }
  const CommandResult result = run_on_files(flags);
  EXPECT_THAT(result.output, testing::Not(HasSubstr("rejoining")));
  EXPECT_EQ(extract_metrics(result), expected);
}

}  // namespace
}  // namespace gradshard
