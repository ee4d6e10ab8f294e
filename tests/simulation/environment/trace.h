#pragma once

#include <fmt/format.h>

#include <boost/describe/enum.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <ostream>

#include "tests/simulation/environment/scheduler.h"

namespace gradshard::simulation {

// clang-format off
BOOST_DEFINE_FIXED_ENUM_CLASS(Event, std::uint8_t,
  // The network and the disks.
  connect, connection_refused, send, split_send, delayed_segment,
  file_write, file_sync, directory_change, log_rotation,
  // Faults.
  connection_reset, shard_kill, shard_termination, worker_kill, host_power_failure,
  site_power_failure, lost_write, torn_write, lost_directory_change,
  crash_in_file_operation, crash_in_save, crash_in_load, job_abandonment, job_kill, long_outage,
  full_disk, file_error,
  // The workload.
  sync_job, bounded_job, async_job, job_replacement, rejoin, unacknowledged_step_applied,
  step, pipelined_step, barrier, assign, save, load, read_only_lookup, checkpoint_verification,
  table_full, oversized_request, mismatched_call, retry, repeated_barrier, job_suspension)
// clang-format on

using EventCounts = std::map<Event, std::int64_t>;

/// Counts what happens in a run, and optionally prints it.
class Trace {
 public:
  /// `output` may be null.
  Trace(const Scheduler& scheduler, std::ostream* output)
      : scheduler_(scheduler), output_(output) {}

  template <class... Args>
  void record(Event event, fmt::format_string<Args...> format, Args&&... args) {
    ++event_counts_[event];
    if (output_ != nullptr) print_event(event, fmt::format(format, std::forward<Args>(args)...));
    if (listener_) listener_(event);
  }
  void record(Event event) { record(event, ""); }

  void set_listener(std::function<void(Event)> listener) { listener_ = std::move(listener); }
  const EventCounts& get_event_counts() const { return event_counts_; }

 private:
  void print_event(Event event, const std::string& details);

  const Scheduler& scheduler_;
  std::ostream* output_;
  EventCounts event_counts_;
  std::function<void(Event)> listener_;
};

}  // namespace gradshard::simulation
