#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>

#include "input/line_reader.h"
#include "tests/support/device_fixture.h"
#include "tests/support/programs.h"

namespace gradshard {
namespace {

class InputFileTest : public testing::Test {
 protected:
  using Lines = std::vector<std::string>;

  InputFileTest() {
    for (int i = 0; i < 40'000; ++i) lines.push_back(std::to_string(i * i));
    write_file(directory / "text", fmt::format("{}\n", fmt::join(lines, "\n")));
  }

  Lines read_lines() const {
    input::LineReader reader(path, 100);
    Lines result;
    while (const auto line = reader.read_line()) result.emplace_back(*line);
    return result;
  }

  /// Writes the output of `command`, run in `directory`, to `path`.
  void create_input(const std::string& command) const {
    const CommandResult result =
        run_command(fmt::format("sh -c 'cd {} && ({}) >{}'", directory / "", command, path));
    ASSERT_EQ(result.status, 0) << result.output;
  }

  void expect_read_error(const std::string& expected_message) const {
    EXPECT_THAT([&] { read_lines(); }, testing::ThrowsMessage<std::runtime_error>(testing::AllOf(
                                           HasSubstr(path), HasSubstr(expected_message))));
  }

  TemporaryDirectory directory;
  std::string path = directory / "input";
  Lines lines;
};

TEST_F(InputFileTest, LineEndsAreRecognizedAtAnyBlockOffset) {
  for (const char* line_end : {"\n", "\r\n", "\r"}) {
    for (const char* first_line : {"", "a", "aa"}) {
      Lines expected(100'000, "b");
      expected.front() = first_line;
      write_file(path, fmt::format("\ufeff{}", fmt::join(expected, line_end)));
      EXPECT_TRUE(read_lines() == expected) << first_line << line_end;
    }
  }
}

TEST_F(InputFileTest, CompressedFileIsReadUnlessCorruptOrTruncated) {
  for (const char* command : {"gzip -c text", "bzip2 -c text", "xz -0 -c text", "zstd -c text",
                              "zip -q - text", "tar -cz text"}) {
    SCOPED_TRACE(command);
    create_input(command);
    EXPECT_TRUE(read_lines() == lines);
    std::string bytes = read_file(path);
    write_file(path, bytes.substr(0, bytes.size() * 3 / 4));
    expect_read_error("");
    bytes[bytes.size() * 3 / 4] ^= 1;
    write_file(path, bytes);
    expect_read_error("");
  }
}

TEST_F(InputFileTest, GzipChecksumIsVerified) {
  for (const char* command : {"gzip -c text", "tar -cz text"}) {
    create_input(command);
    std::string bytes = read_file(path);
    bytes[bytes.size() - 8] ^= 1;
    write_file(path, bytes);
    expect_read_error("incorrect data check");
  }
}

TEST_F(InputFileTest, ConcatenatedStreamsAreReadCompletely) {
  for (const char* program : {"gzip", "bzip2", "xz -0", "zstd"}) {
    create_input(fmt::format("head -n 9 text | {0}; tail -n +10 text | {0}", program));
    EXPECT_TRUE(read_lines() == lines) << program;
  }
}

TEST_F(InputFileTest, ArchiveMustContainOneFile) {
  create_input("mkdir __MACOSX && echo 1 >__MACOSX/._text && zip -qr - __MACOSX text");
  EXPECT_TRUE(read_lines() == lines);
  create_input("echo 1 >notes && zip -q - text notes");
  expect_read_error("expected an archive of one file, but it has 'text' and 'notes'");
}

}  // namespace
}  // namespace gradshard
