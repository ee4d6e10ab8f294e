#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulation/environment/fiber.h"
#include "tests/simulation/environment/random.h"

namespace gradshard::simulation {

class Scheduler;

/// Unwinds the stack of a killed process, which frees its memory and closes its descriptors.
class ProcessKilled : public std::exception {};

/// A simulated operating system process. It runs until it sleeps or waits.
class Process {
 public:
  Process(Scheduler& scheduler, std::string name, std::function<void()> body);

  const std::string& get_name() const { return name_; }
  bool is_running() const { return fiber_.has_value(); }
  bool is_killed() const { return is_killed_; }

  // For the process itself. Once it is killed, neither `sleep` nor `wait` blocks.

  void sleep(Duration duration);
  /// Returns true once `notify` has been called since the last wait, or false after `timeout`.
  bool wait(Duration timeout);
  void throw_if_killed() const;
  bool consume_termination_signal() { return std::exchange(has_termination_signal_, false); }

  void notify();
  /// Like SIGTERM.
  void send_termination_signal();
  /// Like SIGKILL. The stack is unwound before this returns, but the destructors can change neither
  /// files nor what peers receive. Must not be called from a process.
  void kill();

 private:
  void run_body(const std::function<void()>& body);
  /// Cancels the resumption that was scheduled before.
  void schedule_resumption(Duration delay);
  void resume();

  Scheduler& scheduler_;
  std::string name_;
  std::optional<Fiber> fiber_;
  std::uint64_t resumption_id_ = 0;
  bool has_returned_ = false;
  bool is_killed_ = false;
  bool is_waiting_ = false;
  bool is_notified_ = false;
  bool has_termination_signal_ = false;
};

/// Simulated time, and the actions and processes that run in it.
class Scheduler {
 public:
  Duration get_time() const { return time_; }
  /// Null outside a process.
  Process* get_current_process() const { return current_process_; }

  /// Actions that are due at the same time run in the order in which they were scheduled.
  void schedule(Duration delay, std::function<void()> action);
  /// The result is valid for as long as the scheduler.
  Process& start_process(std::string name, std::function<void()> body);
  void kill_all_processes();

  /// Throws InvariantViolation if a process ends with an exception or the time limit is reached.
  void run_until(const std::function<bool()>& is_done);
  void run_for(Duration duration);

 private:
  friend class Process;

  struct Timer {
    Duration time;
    std::uint64_t sequence_number;
    std::function<void()> action;

    std::pair<Duration, std::uint64_t> get_order() const { return {time, sequence_number}; }
  };

  Duration time_{0};
  std::uint64_t timer_count_ = 0;
  std::vector<Timer> timer_heap_;
  std::deque<Process> processes_;
  Process* current_process_ = nullptr;
  std::optional<std::string> process_error_;
};

}  // namespace gradshard::simulation
