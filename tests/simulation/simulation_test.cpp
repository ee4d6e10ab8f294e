#include "tests/simulation/simulation.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <boost/describe/enumerators.hpp>
#include <boost/mp11/algorithm.hpp>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

#if __has_feature(address_sanitizer)
#include <sanitizer/common_interface_defs.h>
#endif

namespace gradshard::simulation {
namespace {

namespace fs = std::filesystem;

/// Includes both ends.
struct SeedRange {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

constexpr SeedRange kDefaultSeeds{1, 300};

/// Parses "FIRST-LAST", or a single seed.
SeedRange parse_seed_range(const std::string& text) {
  return {std::stoull(text), std::stoull(text.substr(text.find('-') + 1))};
}

/// For the seed that is running.
std::string replay_instructions;

void print_replay_instructions() {
  std::ignore = write(STDERR_FILENO, replay_instructions.data(), replay_instructions.size());
}

void print_replay_instructions_on_crash() {
  const auto handle_signal = [](int signal) {
    print_replay_instructions();
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  };
  std::signal(SIGABRT, handle_signal);
#if __has_feature(address_sanitizer)
  __sanitizer_set_death_callback(print_replay_instructions);
#else
  std::signal(SIGSEGV, handle_signal);
#endif
}

class ServiceSimulation : public testing::Test {
 protected:
  void SetUp() override {
    const bool has_ram_directory = access("/dev/shm", W_OK) == 0;
    std::string pattern = (has_ram_directory ? "/dev/shm" : fs::temp_directory_path()) /
                          "gradshard-simulation-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr) << pattern;
    directory_ = fs::canonical(pattern);

    // The shards would otherwise create tokens, outside the simulated volumes.
    fs::create_directory(directory_ / "gradshard");
    for (const char* name : {"token", "read-only-token"}) {
      std::ofstream(directory_ / "gradshard" / name) << "simulation-test-" << name;
      fs::permissions(directory_ / "gradshard" / name, fs::perms::owner_read);
    }
    setenv("XDG_CONFIG_HOME", directory_.c_str(), 1);
    unsetenv("GRADSHARD_TOKEN");
    setenv("GRADSHARD_MEMORY_BUDGET", "1000000000", 1);  // The default depends on the host.
    setenv("GRADSHARD_LOG", is_tracing_ ? "info" : "off", 1);
    print_replay_instructions_on_crash();
  }

  void TearDown() override { fs::remove_all(directory_); }

  EventCounts run_seed(std::uint64_t seed, std::ostream* trace_output) {
    replay_instructions = fmt::format(
        "Seed {0} failed. Replay it with:\n  GRADSHARD_SIMULATION_SEEDS={0} "
        "GRADSHARD_SIMULATION_TRACE=1 {1} --gtest_filter='*Invariants*'\n",
        seed, program_invocation_name);
    const SimulationResult result = run_simulation(seed, directory_ / "run", trace_output);
    if (result.failure) ADD_FAILURE() << *result.failure << '\n' << replay_instructions;
    replay_instructions.clear();
    return result.event_counts;
  }

  /// Returns for each event the number of seeds in which it occurred.
  EventCounts run_seeds(SeedRange seeds) {
    EventCounts seed_counts;
    for (std::uint64_t seed = seeds.first; seed <= seeds.last; ++seed) {
      for (const auto& [event, count] : run_seed(seed, is_tracing_ ? &std::cerr : nullptr))
        ++seed_counts[event];
    }
    return seed_counts;
  }

  std::string record_trace(std::uint64_t seed) {
    std::ostringstream trace;
    run_seed(seed, &trace);
    return trace.str();
  }

 private:
  fs::path directory_;
  bool is_tracing_ = std::getenv("GRADSHARD_SIMULATION_TRACE") != nullptr;
};

// One test checks both, because running the default seeds twice would double the suite's time.
TEST_F(ServiceSimulation, InvariantsHoldAndEveryEventOccurs) {
  if (const char* seeds = std::getenv("GRADSHARD_SIMULATION_SEEDS"))
    return void(run_seeds(parse_seed_range(seeds)));

  constexpr int kMinSeedCount = 3;
  EventCounts seed_counts = run_seeds(kDefaultSeeds);
  boost::mp11::mp_for_each<boost::describe::describe_enumerators<Event>>([&](auto event) {
    EXPECT_GE(seed_counts[event.value], kMinSeedCount) << "seeds with event " << event.name;
    RecordProperty(event.name, seed_counts[event.value]);
  });
}

TEST_F(ServiceSimulation, SameSeedGivesSameTrace) {
  for (std::uint64_t seed = 1; seed <= 10; ++seed) {
    const std::string trace = record_trace(seed);
    EXPECT_TRUE(record_trace(seed + 1) != trace) << "seed " << seed;
    EXPECT_TRUE(record_trace(seed) == trace) << "seed " << seed;
  }
}

}  // namespace
}  // namespace gradshard::simulation
