#include "tests/support/checkpoint_fixture.h"

#include <gradshard/mpi.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "server/checkpoint/manifest.h"
#include "tests/support/reference_table.h"

namespace gradshard {

std::vector<Table> CheckpointTest::make_tables(Cluster& cluster, Device device,
                                               std::int64_t row_count) {
  std::vector<Table> tables;
  // The checkpoints in tests/fixtures store these table names.
  for (const Optimizer& optimizer : make_all_optimizers()) {
    tables.push_back(cluster.table({.name = "rule " + std::to_string(optimizer.index()),
                                    .rows = row_count,
                                    .dim = 3,
                                    .optimizer = optimizer,
                                    .weight_decay = 0.01,
                                    .device = device}));
  }
  return tables;
}

void CheckpointTest::run_training_steps(Cluster& cluster, const std::vector<Table>& tables,
                                        int first_step, int end_step) {
  for (int step = first_step; step < end_step; ++step) {
    Random random(100 * step + cluster.rank());
    for (const Table& table : tables) {
      if (step == 2) table.set_learning_rate(0.07);
      // Separate statements, as compilers evaluate arguments in different orders.
      const Floats gradients = random.draw_floats(60L * 3);
      table.push(make_selected_rows(random.draw_uniform_ids(60, 101), gradients, table.rows(), 3));
    }
    EXPECT_EQ(cluster.step().step, step + 1);
  }
}

CheckpointTest::Bits CheckpointTest::read_weight_bits(const std::vector<Table>& tables) {
  Bits bits;
  for (const Table& table : tables) {
    const Bits table_bits = to_bits(read_all_rows(table));
    bits.insert(bits.end(), table_bits.begin(), table_bits.end());
  }
  return bits;
}

CheckpointTest::Bits CheckpointTest::read_expected_weights(const std::string& fixture) {
  const std::string file_path = GRADSHARD_FIXTURES "/" + fixture + ".expected.txt";
  std::ifstream file(file_path);
  const Floats weights(std::istream_iterator<float>(file), {});
  EXPECT_TRUE(file.eof()) << "cannot read " << file_path;
  return to_bits(weights);
}

std::string CheckpointTest::get_shard_file_path(const std::string& checkpoint_directory,
                                                int shard_index) {
  return detail::Manifest::read(checkpoint_directory).get_shard_path(shard_index);
}

std::vector<std::string> CheckpointTest::list_entry_names(const std::string& directory) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(directory))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

void CheckpointTest::run_once(const std::function<void()>& action) {
  run_cluster({1, 0}, [&](Cluster& /*cluster*/) { action(); });
}

std::string CheckpointTest::broadcast_text(std::string text) {
  if (!is_on_mpi()) return text;
  text.resize(4096);
  MPI_Bcast(text.data(), static_cast<int>(text.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  return text.substr(0, text.find('\0'));
}

}  // namespace gradshard
