#pragma once

#include <filesystem>
#include <string>

// For tests that run the project's programs.

namespace gradshard {

struct CommandResult {
  int status = 0;
  std::string output;  ///< Standard output and error.
  double seconds = 0;
};

/// Runs a shell command, with a timeout of two minutes.
CommandResult run_command(const std::string& command);

/// Returns the quoted path of a program in this executable's directory.
std::string get_program_path(const std::string& name);
/// Returns the command prefix, with a trailing space, that starts `rank_count` ranks.
std::string make_mpirun_command(int rank_count);

/// A new directory, which the destructor removes recursively.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);

}  // namespace gradshard
