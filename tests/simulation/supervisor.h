#pragma once

#include <functional>
#include <string>

#include "tests/simulation/environment/scheduler.h"

namespace gradshard::simulation {

/// Runs a program in a process, and again in a new one after each crash.
class Supervisor {
 public:
  Supervisor(Scheduler& scheduler, std::string name, std::function<void()> program)
      : scheduler_(scheduler), name_(std::move(name)), program_(std::move(program)) {
    start_process();
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  /// The most recent one.
  Process& get_process() const { return *process_; }
  bool has_finished() const { return !process_->is_running() && !process_->is_killed(); }

  /// Does nothing unless the process is running.
  void kill_and_restart(Duration downtime) {
    if (!process_->is_running()) return;
    process_->kill();
    scheduler_.schedule(downtime, [this] {
      if (!is_stopped_) start_process();
    });
  }

  void stop() {
    is_stopped_ = true;
    process_->kill();
  }

 private:
  void start_process() { process_ = &scheduler_.start_process(name_, program_); }

  Scheduler& scheduler_;
  std::string name_;
  std::function<void()> program_;
  Process* process_ = nullptr;
  bool is_stopped_ = false;
};

}  // namespace gradshard::simulation
