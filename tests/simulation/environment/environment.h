#pragma once

#include "tests/simulation/environment/disk.h"
#include "tests/simulation/environment/network.h"

namespace gradshard::simulation {

/// All that a simulated process can observe, as a function of a seed. One exists at a time, which
/// libc.cpp and replacements.cpp reach through `get_instance`.
class Environment {
 public:
  Environment(std::uint64_t seed, std::ostream* trace_output)
      : random(seed), trace(scheduler, trace_output) {
    instance_ = this;
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() { instance_ = nullptr; }

  static Environment& get_instance() { return *instance_; }
  /// Null outside a simulated process.
  static Process* get_current_process() {
    return instance_ != nullptr ? instance_->scheduler.get_current_process() : nullptr;
  }

  Random random;
  Scheduler scheduler;
  Trace trace;
  Network network{scheduler, random, trace};
  Disk disk{random, trace};
  /// It can neither create files nor allocate space in them.
  const Process* process_with_full_disk = nullptr;

 private:
  static inline thread_local Environment* instance_ = nullptr;
};

}  // namespace gradshard::simulation
