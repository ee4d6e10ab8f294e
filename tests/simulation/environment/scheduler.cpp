#include "tests/simulation/environment/scheduler.h"

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <typeinfo>

#include "tests/simulation/environment/failure.h"

namespace gradshard::simulation {

Process::Process(Scheduler& scheduler, std::string name, std::function<void()> body)
    : scheduler_(scheduler),
      name_(std::move(name)),
      fiber_(std::in_place, [this, body = std::move(body)] { run_body(body); }) {
  schedule_resumption(Duration::zero());
}

void Process::run_body(const std::function<void()>& body) {
  try {
    throw_if_killed();
    body();
  } catch (const std::exception& error) {
    if (!is_killed_) {
      scheduler_.process_error_ = fmt::format(
          "{}: {}: {}", name_, boost::core::demangle(typeid(error).name()), error.what());
    }
  }
  has_returned_ = true;
}

void Process::sleep(Duration duration) {
  if (is_killed_) return;
  schedule_resumption(duration);
  fiber_->suspend();
}

bool Process::wait(Duration timeout) {
  is_waiting_ = true;
  sleep(is_notified_ ? Duration::zero() : timeout);
  is_waiting_ = false;
  return std::exchange(is_notified_, false);
}

void Process::throw_if_killed() const {
  if (is_killed_) throw ProcessKilled();
}

void Process::notify() {
  is_notified_ = true;
  if (std::exchange(is_waiting_, false)) schedule_resumption(Duration::zero());
}

void Process::send_termination_signal() {
  has_termination_signal_ = true;
  notify();
}

void Process::kill() {
  if (!is_running()) return;
  is_killed_ = true;
  resume();
}

void Process::schedule_resumption(Duration delay) {
  scheduler_.schedule(delay, [this, id = ++resumption_id_] {
    if (id == resumption_id_ && is_running()) resume();
  });
}

void Process::resume() {
  scheduler_.current_process_ = this;
  fiber_->resume();
  scheduler_.current_process_ = nullptr;
  if (has_returned_) fiber_.reset();
}

void Scheduler::schedule(Duration delay, std::function<void()> action) {
  timer_heap_.push_back({time_ + delay, timer_count_++, std::move(action)});
  std::ranges::push_heap(timer_heap_, std::greater(), &Timer::get_order);
}

Process& Scheduler::start_process(std::string name, std::function<void()> body) {
  return processes_.emplace_back(*this, std::move(name), std::move(body));
}

void Scheduler::kill_all_processes() {
  for (Process& process : processes_) process.kill();
}

void Scheduler::run_until(const std::function<bool()>& is_done) {
  constexpr std::chrono::seconds kTimeLimit{60};
  while (!is_done()) {
    if (timer_heap_.empty() || time_ > kTimeLimit)
      throw_violation("the run did not finish within {} s of simulated time", kTimeLimit.count());
    std::ranges::pop_heap(timer_heap_, std::greater(), &Timer::get_order);
    const Timer timer = std::move(timer_heap_.back());
    timer_heap_.pop_back();
    time_ = timer.time;
    timer.action();
    if (process_error_) throw InvariantViolation(*process_error_);
  }
}

void Scheduler::run_for(Duration duration) {
  schedule(duration, [] {});
  run_until([this, end_time = time_ + duration] { return time_ >= end_time; });
}

}  // namespace gradshard::simulation
