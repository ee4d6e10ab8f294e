#include "tests/support/programs.h"

#include <sys/wait.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

namespace gradshard {

namespace fs = std::filesystem;

CommandResult run_command(const std::string& command) {
  const auto start = std::chrono::steady_clock::now();
  FILE* pipe = popen(("timeout -k 5 120 " + command + " 2>&1 </dev/null").c_str(), "r");
  if (pipe == nullptr) throw std::system_error(errno, std::generic_category(), command);
  CommandResult result;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) result.output.push_back(static_cast<char>(c));
  const int status = pclose(pipe);
  result.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

std::string get_program_path(const std::string& name) {
  return '\'' + fs::read_symlink("/proc/self/exe").replace_filename(name).string() + '\'';
}

std::string make_mpirun_command(int rank_count) {
  return "mpirun --allow-run-as-root --oversubscribe -np " + std::to_string(rank_count) + " ";
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name = fs::temp_directory_path() / "gradshard-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), name);
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace gradshard
