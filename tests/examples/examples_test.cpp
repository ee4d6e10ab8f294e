#include <algorithm>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <map>
#include <numeric>
#include <sstream>

#include "examples/word2vec/shuffle.h"
#include "tests/support/device_fixture.h"
#include "tests/support/processes.h"

namespace gradshard {
namespace {

TEST(Quickstart, ConvergesInOneProcessAndUnderMpirun) {
  for (const std::string& launcher : {std::string(), make_mpirun_command(3)}) {
    const CommandResult result = run_command(launcher + get_program_path("quickstart"));
    EXPECT_EQ(result.status, 0);
    EXPECT_THAT(result.output, HasSubstr("row 250 is 0.25, row 750 is 0.75"));
  }
}

// The expected orders are those of std::shuffle in GCC 12, with std::mt19937_64(7).
TEST(ShuffleIndices, ReturnsTheOrderThatExistingCheckpointsDependOn) {
  for (const Ids& expected :
       {Ids{}, Ids{0}, Ids{5, 8, 1, 4, 6, 0, 3, 7, 2}, Ids{4, 8, 9, 5, 0, 3, 6, 1, 7, 2}}) {
    Ids indices(expected.size());
    std::ranges::iota(indices, 0);
    word2vec::shuffle_indices(indices, 7);
    EXPECT_EQ(indices, expected);
  }
}

class Word2vec : public DeviceTest {
 protected:
  static constexpr int kTopicCount = 20;
  static constexpr int kWordsPerTopic = 50;

  static std::string make_word(std::int64_t topic, std::int64_t word_index) {
    return "t" + std::to_string(topic) + "w" + std::to_string(word_index);
  }

  /// Each line contains words of a single topic.
  static std::string generate_topic_corpus(int line_count) {
    Random random(1);
    std::string text;
    for (int line = 0; line < line_count; ++line) {
      const std::int64_t topic = random.draw_index(kTopicCount);
      for (int i = 0; i < 100; ++i)
        text += make_word(topic, random.draw_index(kWordsPerTopic)) + " ";
      text.back() = '\n';
    }
    return text;
  }

  CommandResult run_word2vec(const std::string& flags = "",
                             const std::string& launcher = "") const {
    return run_command(launcher + get_program_path("word2vec") + " --corpus " + corpus_path +
                       " --output " + output_path + " --device " + to_string(GetParam().device) +
                       " " + flags);
  }

  std::string train_and_read_output(const std::string& flags = "",
                                    const std::string& launcher = "") const {
    std::filesystem::remove(output_path);
    const CommandResult result = run_word2vec(flags, launcher);
    EXPECT_EQ(result.status, 0) << result.output;
    return read_file(output_path);
  }

  static std::map<std::string, Floats> parse_unit_vectors(const std::string& text) {
    std::istringstream stream(text);
    std::size_t word_count = 0;
    std::size_t dim = 0;
    stream >> word_count >> dim;
    std::map<std::string, Floats> vectors;
    for (std::string name; stream >> name;) {
      Floats& row = vectors[name] = Floats(dim);
      for (float& value : row) stream >> value;
      const float norm = std::sqrt(dot_product(row, row));
      for (float& value : row) value /= norm;
    }
    EXPECT_EQ(vectors.size(), word_count);
    return vectors;
  }

  static float dot_product(const Floats& left, const Floats& right) {
    return std::inner_product(left.begin(), left.end(), right.begin(), 0.F);
  }

  void expect_error(const std::string& expected_message) const {
    const CommandResult result = run_word2vec();
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.output, HasSubstr(expected_message));
  }

  TemporaryDirectory directory;
  std::string corpus_path = directory / "corpus.txt";
  std::string output_path = directory / "vectors.txt";
};
INSTANTIATE_ON_DEVICES(Word2vec, kCpuAndGpu);

TEST_P(Word2vec, VectorsAreSimilarWithinATopic) {
  write_file(corpus_path, generate_topic_corpus(1500));
  for (const auto& [flags, launcher] :
       std::map<std::string, std::string>{{"--dim 72", ""}, {"--dim 13", make_mpirun_command(2)}}) {
    const auto vectors = parse_unit_vectors(train_and_read_output(flags, launcher));
    ASSERT_EQ(vectors.size(), kTopicCount * kWordsPerTopic);
    for (int topic = 0; topic < kTopicCount; ++topic) {
      const Floats& first = vectors.at(make_word(topic, 0));
      EXPECT_GT(dot_product(first, vectors.at(make_word(topic, 1))), 0.85) << flags;
      EXPECT_LT(dot_product(first, vectors.at(make_word((topic + 1) % kTopicCount, 1))), 0.7)
          << flags;
    }
  }
}

using Word2vecOverNccl = Word2vec;
INSTANTIATE_ON_DEVICES(Word2vecOverNccl, kGpuOnly);

TEST_P(Word2vecOverNccl, FinalLossMatchesCpu) {
  write_file(corpus_path, generate_topic_corpus(20));
  const auto get_final_loss = [&](const std::string& device_name) {
    // NCCL accepts two ranks on one GPU only as different hosts.
    const CommandResult result =
        run_command("env GRADSHARD_GPU_TRANSPORT=nccl GRADSHARD_LOG=info " +
                    make_mpirun_command(2) + R"(sh -c 'NCCL_HOSTID=$$ exec "$0" "$@"' )" +
                    get_program_path("word2vec") + " --corpus " + corpus_path + " --output " +
                    output_path + " --min-count 1 --epochs 2 --dim 16 --device " + device_name);
    EXPECT_EQ(result.status, 0) << result.output;
    EXPECT_EQ(result.output.contains("the GPU transport is nccl"), device_name == "cuda");
    return std::stod(result.output.substr(result.output.rfind("loss ") + 5));
  };
  const double expected_loss = get_final_loss("cpu");
  EXPECT_NEAR(get_final_loss("cuda"), expected_loss, 0.01 * expected_loss);
}

TEST_P(Word2vec, OutputIsIdenticalForAnyShardPlacement) {
  write_file(corpus_path, generate_topic_corpus(200));
  const std::string single_process_output = train_and_read_output();
  EXPECT_TRUE(train_and_read_output("--servers 2") == single_process_output);
  EXPECT_TRUE(train_and_read_output("--servers 3", make_mpirun_command(4)) ==
              single_process_output);
  EXPECT_TRUE(train_and_read_output("--servers 1", make_mpirun_command(3)) ==
              train_and_read_output("", make_mpirun_command(2)));
  EXPECT_FALSE(train_and_read_output("--seed 2") == single_process_output);
}

TEST_P(Word2vec, OutputMatchesMpiJobOnService) {
  write_file(corpus_path, generate_topic_corpus(300));
  const std::string expected = train_and_read_output("", make_mpirun_command(2));
  const std::string device_flag = " --device " + to_string(GetParam().device);
  const ShardProcess first_shard("--shard 0/2" + device_flag);
  const ShardProcess second_shard("--shard 1/2" + device_flag);
  const std::string connect_flags =
      "--connect " + first_shard.get_address() + "," + second_shard.get_address();
  EXPECT_TRUE(train_and_read_output(connect_flags, make_mpirun_command(2)) == expected);
  EXPECT_THAT(run_word2vec(connect_flags + " --workers 2").output,
              HasSubstr("rejoining after step"));
  EXPECT_TRUE(read_file(output_path) == expected);
}

TEST_P(Word2vec, ServiceJobRejectsOtherCorpusAndStaysResumable) {
  const ShardProcess shard("--device " + to_string(GetParam().device));
  const std::string flags = "--min-count 1 --connect " + shard.get_address();
  write_file(corpus_path, "a b c a b a");
  const std::string expected = train_and_read_output(flags);
  write_file(corpus_path, "a a a b b c");
  EXPECT_THAT(run_word2vec(flags).output, HasSubstr("job 'word2vec' has different data"));
  write_file(corpus_path, "x y z x y x");
  EXPECT_THAT(run_word2vec(flags + " --job other").output,
              HasSubstr("word2vec model has different data"));
  write_file(corpus_path, "a b c a b a");
  EXPECT_EQ(train_and_read_output(flags), expected);
}

TEST_P(Word2vec, OutputIsIdenticalAfterRepeatedKillAndResume) {
  write_file(corpus_path, generate_topic_corpus(100));
  const std::string expected = train_and_read_output("--epochs 4");
  std::filesystem::remove(output_path);

  // The job saves after every step, so most kills interrupt a save. Each run has a longer timeout.
  const std::string flags =
      "--epochs 4 --checkpoint-every 0 --checkpoint " + (directory / "series");
  int resume_count = 0;
  for (int run_index = 0, status = 1; status != 0; ++run_index) {
    ASSERT_LT(run_index, 60);
    const CommandResult result =
        run_word2vec(flags + " --servers " + std::to_string(run_index % 3),
                     "timeout -s KILL " + std::to_string(0.02 * std::pow(1.2, run_index)) + " ");
    ASSERT_THAT(status = result.status, testing::AnyOf(0, 128 + SIGKILL)) << result.output;
    resume_count += result.output.contains("resuming") ? 1 : 0;
  }
  EXPECT_TRUE(read_file(output_path) == expected);
  if (get_device().is_cpu()) EXPECT_GT(resume_count, 0);

  EXPECT_TRUE(train_and_read_output(flags + " --epochs 5 --checkpoint-every 99") ==
              train_and_read_output("--epochs 5"));
  EXPECT_THAT(run_word2vec(flags).output, HasSubstr("more epochs"));
  EXPECT_THAT(run_word2vec(flags + " --seed 2").output, HasSubstr("another job"));
  EXPECT_THAT(run_word2vec("--checkpoint " + corpus_path + "/series").output,
              testing::Not(HasSubstr("epoch 1")));
}

TEST_P(Word2vec, SavesCheckpointWhenMpirunReceivesSigusr1) {
  write_file(corpus_path, generate_topic_corpus(100));
  const std::string log_path = directory / "log";
  write_file(
      directory / "job.sh",
      make_mpirun_command(3) + get_program_path("word2vec") +
          " --servers 1 --epochs 100000 --corpus " + corpus_path + " --output " + output_path +
          " --device " + to_string(GetParam().device) + " --checkpoint " + (directory / "series") +
          " >" + log_path + " 2>&1 &\n" + "wait_for() { until grep -qs \"$1\" " + log_path +
          "; do kill -0 $! || exit 1; sleep 0.1; done; }\n" +
          "wait_for 'epoch 1/'; kill -USR1 $!; wait_for 'saved step [1-9]'; kill $!; wait\n");
  EXPECT_EQ(run_command("sh " + (directory / "job.sh")).status, 0) << read_file(log_path);
  EXPECT_GT(Cluster::local().load_newest(directory / "series").value().step, 0);
}

TEST_P(Word2vec, PrintsProgressAndNearestNeighbors) {
  write_file(corpus_path, "The king and the queen.");
  const CommandResult result = run_word2vec("--min-count 1 --epochs 2");
  EXPECT_THAT(result.output, testing::ContainsRegex("epoch 2/2 100%  loss .*words/s"));
  EXPECT_THAT(result.output, testing::ContainsRegex("king: .*queen"));
}

TEST_P(Word2vec, ReaderNormalizesUnicodeAndAcceptsGzip) {
  write_file(corpus_path, "caf\u00e9 au lait\nna\u00efve caf\u00e9\n");
  const std::string expected = train_and_read_output("--min-count 1");
  EXPECT_THAT(expected, testing::StartsWith("4 64\ncaf\u00e9 "));
  write_file(corpus_path,
             "\ufeffCAF\u00c9\tau\u00a0lait.\r\n\r\n\u201cNai\u0308ve\u201d cafe\u0301");
  EXPECT_EQ(train_and_read_output("--min-count 1"), expected);
  ASSERT_EQ(run_command("gzip " + corpus_path).status, 0);
  corpus_path += ".gz";
  EXPECT_EQ(train_and_read_output("--min-count 1"), expected);
}

TEST_P(Word2vec, ReaderMergesSpellingsAndKeepsWordsWithJoiners) {
  const std::string persian = "\u0645\u06cc\u200c\u0631\u0648\u0645";
  const std::string greek = "\u03bf\u03b4\u03bf\u03c2";
  write_file(corpus_path,
             "stra\u00dfe stra\u00dfe stra\u00dfe wasserwerk auflage istanbul istanbul fish ok " +
                 greek + " " + persian + " " + persian + " " + persian);
  const std::string expected = train_and_read_output("--min-count 1");
  EXPECT_THAT(parse_unit_vectors(expected),
              testing::AllOf(testing::SizeIs(8), testing::Contains(testing::Key(persian)),
                             testing::Contains(testing::Key(greek)),
                             testing::Contains(testing::Key("stra\u00dfe"))));
  write_file(corpus_path,
             "STRASSE Stra\u00dfe stra\u00dfe was\u00adser\u2060werk Auf\u200clage \u0130STANBUL "
             "I\u0307stanbul \ufb01sh\u200b\uff2f\uff2b \u2764\ufe0f\u200d\u2764 "
             "\u039f\u0394\u039f\u03a3 " +
                 persian + " \u0645\u06cc\u0631\u0648\u0645 \u200f" + persian);
  EXPECT_EQ(train_and_read_output("--min-count 1"), expected);
}

TEST_P(Word2vec, ReportsErrorAndPreservesOutputWhenInputIsInvalid) {
  write_file(output_path, "earlier vectors");
  expect_error("cannot open " + corpus_path);
  write_file(corpus_path, "");
  expect_error("fewer than two words");
  write_file(corpus_path, "caf\xe9 au lait");
  expect_error("not UTF-8");
  write_file(corpus_path, std::string("\xff\xfe"
                                      "a\0 \0b\0",
                                      8));
  expect_error("not UTF-8");
  write_file(corpus_path, std::string(3 << 20, 'a'));
  expect_error("without a space");

  write_file(corpus_path, generate_topic_corpus(50));
  ASSERT_EQ(run_command("gzip " + corpus_path).status, 0);
  write_file(corpus_path, read_file(corpus_path + ".gz").substr(0, 2000));
  expect_error("unexpected end of file");
  EXPECT_EQ(read_file(output_path), "earlier vectors");

  output_path = corpus_path;
  expect_error("overwrite the corpus");
  output_path = directory / "absent/vectors.txt";
  expect_error("cannot write " + output_path);
}

}  // namespace
}  // namespace gradshard
