#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/polling.h"

namespace gradshard::detail {

/// Runs one task at a time while its caller computes. A task that the caller waits for before the
/// thread has started it runs on the caller's thread, so a tight loop pays for no handover.
class ProgressThread {
 public:
  /// `is_interrupted` may be empty. It runs only on the caller's thread.
  explicit ProgressThread(std::function<bool()> is_interrupted);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

  /// Requires `!has_task()`.
  void start_task(std::function<void()> task);
  /// True from `start_task` until `finish_task`.
  bool has_task() const { return has_task_; }
  /// Returns once no task is running or waiting to run, or at once within a task.
  void wait_for_task();
  /// Waits for the task, and throws its exception.
  void finish_task();
  /// Makes the task end with an error at its next poll of `is_interrupted`, and waits for that.
  void cancel_task();
  /// For the waits within a task, and those of the caller.
  bool is_interrupted() const;

 private:
  bool is_current_thread() const { return std::this_thread::get_id() == thread_.get_id(); }
  void process_tasks();
  /// Unlocks `lock` meanwhile.
  void run_queued_task(std::unique_lock<std::mutex>& lock);

  std::function<bool()> is_interrupted_;
  std::atomic<bool> is_cancelled_ = false;
  // Only the caller's thread uses these two.
  bool has_task_ = false;
  bool needs_wait_ = false;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable task_queued_;
  std::condition_variable task_ended_;
  std::function<void()> queued_task_;
  Clock::time_point start_time_;
  std::exception_ptr error_;
  bool is_running_ = false;
  bool is_stopping_ = false;

  std::thread thread_;
};

}  // namespace gradshard::detail
