#pragma once

#include <string>
#include <vector>

#include "tests/support/cluster_fixture.h"
#include "tests/support/programs.h"

namespace gradshard {

class CheckpointTest : public ClusterTest {
 protected:
  using Bits = std::vector<std::uint32_t>;

  /// Creates one table per optimizer.
  static std::vector<Table> make_tables(Cluster& cluster, Device device = get_device(),
                                        std::int64_t row_count = 101);
  /// Runs steps [first_step, end_step). Gradients and learning rates depend only on step and rank.
  static void run_training_steps(Cluster& cluster, const std::vector<Table>& tables, int first_step,
                                 int end_step);
  static Bits read_weight_bits(const std::vector<Table>& tables);
  /// Reads tests/fixtures/`fixture`.expected.txt, which has the order of `read_weight_bits`.
  static Bits read_expected_weights(const std::string& fixture);

  static std::string get_shard_file_path(const std::string& checkpoint_directory, int shard_index);
  static std::vector<std::string> list_entry_names(const std::string& directory);

  /// Returns a path in a temporary directory. On MPI, all ranks use the directory of rank 0.
  std::string get_path(const std::string& name) const { return root_ + name; }
  /// Returns the argument for `save` and `load`: a name on a service, and otherwise a path.
  std::string get_checkpoint_name(const std::string& name) const {
    return is_on_service() ? name : get_path(name);
  }
  /// Runs `action` once, on rank 0, between clusters.
  static void run_once(const std::function<void()>& action);

  void TearDown() override {
    run_once([] {});
  }

 private:
  static std::string broadcast_text(std::string text);

  TemporaryDirectory directory_;
  std::string root_ = broadcast_text(directory_ / "");
};

}  // namespace gradshard
