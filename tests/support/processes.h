#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/programs.h"

// For tests and benchmarks that run a service's programs in the background.

namespace gradshard {

/// Redirects tokens and data from the user's directories, for this process and its children.
void set_xdg_directories(const TemporaryDirectory& directory);

/// Polls `condition`, and throws if it is still false after one minute.
void wait_until(const std::function<bool()>& condition);

/// Returns the field `name` of /proc/`process`/status.
std::int64_t read_process_status_bytes(const std::string& name,
                                       const std::string& process = "self");

/// Writes a certificate for `host` to `path`, and its key to `path`.key.
void create_self_signed_certificate(const std::string& path,
                                    const std::string& host = "IP:127.0.0.1");

/// A background shell command, which the destructor kills. Its output is appended to `log_path`.
class Process {
 public:
  Process(const std::string& command, const std::string& log_path);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t get_pid() const { return pid_; }
  void send_signal(int signal_number) const;
  bool has_exited();
  /// Returns the exit status, or 128 plus the signal number.
  int wait_for_exit();
  double get_cpu_seconds() const;

 private:
  pid_t pid_ = 0;
  std::optional<int> exit_status_;
};

/// A loopback port that a server can listen on, and that the kernel assigns to no other socket.
class ReservedPort {
 public:
  ReservedPort();
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort();

  std::uint16_t get_port() const { return port_; }

 private:
  int socket_;
  std::uint16_t port_ = 0;
};

/// A `gradshard serve` process whose data directory and address persist across restarts.
class ShardProcess {
 public:
  /// Returns when the shard accepts connections.
  explicit ShardProcess(std::string options = "");

  std::string get_address() const { return "127.0.0.1:" + std::to_string(port_.get_port()); }
  std::string get_data_directory() const { return directory_ / "data"; }
  std::string read_output() const { return read_file(directory_ / "output"); }
  Process& get_process() { return *process_; }

  /// Sends SIGKILL.
  void kill() { process_.reset(); }
  /// Kills and restarts the process without waiting. `prefix` is prepended to the command.
  void start(const std::string& prefix = "");
  /// Calls `start`, and returns when the shard accepts connections.
  void restart(const std::string& prefix = "");

 private:
  TemporaryDirectory directory_;
  ReservedPort port_;
  std::string options_;
  std::optional<Process> process_;
};

}  // namespace gradshard
