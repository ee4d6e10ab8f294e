#include "worker/client/progress_thread.h"

#include <gradshard/error.h>

#include <utility>

namespace gradshard::detail {

ProgressThread::ProgressThread(std::function<bool()> is_interrupted)
    : is_interrupted_(std::move(is_interrupted)), thread_([this] { process_tasks(); }) {}

ProgressThread::~ProgressThread() {
  is_cancelled_ = true;
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  task_queued_.notify_one();
  thread_.join();
}

void ProgressThread::start_task(std::function<void()> task) {
  // A caller that returns sooner has too little work to hide the handover and the cold caches.
  constexpr std::chrono::microseconds kStartDelay{500};
  has_task_ = needs_wait_ = true;
  {
    const std::scoped_lock lock(mutex_);
    queued_task_ = std::move(task);
    start_time_ = Clock::now() + kStartDelay;
  }
  task_queued_.notify_one();
}

void ProgressThread::process_tasks() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    if (!queued_task_) {
      task_queued_.wait(lock);
    } else if (const Clock::time_point start_time = start_time_; Clock::now() < start_time) {
      task_queued_.wait_until(lock, start_time);
    } else {
      run_queued_task(lock);
      task_ended_.notify_one();
    }
  }
}

void ProgressThread::run_queued_task(std::unique_lock<std::mutex>& lock) {
  const std::function<void()> task = std::exchange(queued_task_, nullptr);
  is_running_ = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    if (!is_cancelled_) task();
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  error_ = std::move(error);
  is_running_ = false;
}

void ProgressThread::wait_for_task() {
  if (is_current_thread() || !needs_wait_) return;
  needs_wait_ = false;
  std::unique_lock lock(mutex_);
  if (queued_task_) run_queued_task(lock);
  while (!task_ended_.wait_for(lock, kInterruptPollInterval, [this] { return !is_running_; })) {
    lock.unlock();
    if (is_interrupted()) is_cancelled_ = true;
    lock.lock();
  }
  if (is_cancelled_ && !error_) error_ = std::make_exception_ptr(PeerError(kInterruptedMessage));
}

void ProgressThread::finish_task() {
  wait_for_task();
  has_task_ = false;
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ProgressThread::cancel_task() {
  is_cancelled_ = true;
  wait_for_task();
}

bool ProgressThread::is_interrupted() const {
  return is_current_thread() ? is_cancelled_.load() : is_interrupted_ && is_interrupted_();
}

}  // namespace gradshard::detail
