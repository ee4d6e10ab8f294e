#include "tests/support/processes.h"

#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <stdexcept>
#include <thread>

namespace gradshard {

void set_xdg_directories(const TemporaryDirectory& directory) {
  setenv("XDG_CONFIG_HOME", (directory / "config").c_str(), 1);
  setenv("XDG_DATA_HOME", (directory / "data").c_str(), 1);
  unsetenv("GRADSHARD_TOKEN");
  unsetenv("GRADSHARD_CA_FILE");
}

void wait_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("wait_until timed out after 60 s");
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

std::int64_t read_process_status_bytes(const std::string& name, const std::string& process) {
  std::ifstream status("/proc/" + process + "/status");
  for (std::string word; status >> word && word != name + ":";) continue;
  std::int64_t kilobytes = 0;
  status >> kilobytes;
  return kilobytes << 10;
}

void create_self_signed_certificate(const std::string& path, const std::string& host) {
  const CommandResult result = run_command(
      "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shard "
      "-addext subjectAltName=" +
      host + " -out " + path + " -keyout " + path + ".key");
  if (result.status != 0) throw std::runtime_error(result.output);
}

Process::Process(const std::string& command, const std::string& log_path) {
  std::string command_line = "exec " + command + " >>'" + log_path + "' 2>&1 </dev/null";
  std::string shell = "sh";
  std::string flag = "-c";
  std::array<char*, 4> arguments{shell.data(), flag.data(), command_line.data(), nullptr};
  if (posix_spawnp(&pid_, "sh", nullptr, nullptr, arguments.data(), environ) != 0)
    throw std::runtime_error("cannot start " + command);
}

Process::~Process() {
  send_signal(SIGKILL);
  if (!exit_status_) waitpid(pid_, nullptr, 0);
}

void Process::send_signal(int signal_number) const {
  if (!exit_status_) kill(pid_, signal_number);
}

bool Process::has_exited() {
  if (int status = 0; !exit_status_ && waitpid(pid_, &status, WNOHANG) == pid_)
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return exit_status_.has_value();
}

int Process::wait_for_exit() {
  wait_until([&] { return has_exited(); });
  return *exit_status_;
}

double Process::get_cpu_seconds() const {
  clockid_t clock = 0;
  timespec cpu_time{};
  clock_getcpuclockid(pid_, &clock);
  clock_gettime(clock, &cpu_time);
  return static_cast<double>(cpu_time.tv_sec) + static_cast<double>(cpu_time.tv_nsec) / 1e9;
}

ReservedPort::ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof address;
  auto* generic_address = reinterpret_cast<sockaddr*>(&address);
  const int enable = 1;
  if (bind(socket_, generic_address, size) != 0 ||
      getsockname(socket_, generic_address, &size) != 0 ||
      setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &enable, sizeof enable) != 0) {
    throw std::runtime_error("cannot reserve a port");
  }
  port_ = ntohs(address.sin_port);
}

ReservedPort::~ReservedPort() { close(socket_); }

ShardProcess::ShardProcess(std::string options) : options_(std::move(options)) { restart(); }

void ShardProcess::start(const std::string& prefix) {
  kill();
  const bool has_data = !options_.contains("--read-only");
  process_.emplace(prefix + get_program_path("gradshard") + " serve --listen " + get_address() +
                       (has_data ? " --data " + get_data_directory() : "") + " " + options_,
                   directory_ / "output");
}

void ShardProcess::restart(const std::string& prefix) {
  kill();
  const std::size_t previous_output_size = read_output().size();
  start(prefix);
  wait_until([&] {
    if (process_->has_exited())
      throw std::runtime_error(read_output().substr(previous_output_size));
    return read_output().find("Serving", previous_output_size) != std::string::npos;
  });
}

}  // namespace gradshard
