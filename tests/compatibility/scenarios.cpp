#include "tests/compatibility/scenarios.h"

#include <fmt/format.h>
#include <gradshard/gradshard.h>

#include <array>
#include <future>

#include "tests/compatibility/inputs.h"

namespace gradshard::compatibility {
namespace {

constexpr std::int64_t kDistinctIdCount = 97;
constexpr std::int64_t kPaddingIndex = 0;
constexpr std::int64_t kHotIndex = 5;

/// 64-bit FNV-1a.
class Digest {
 public:
  void add_bytes(const void* data, std::int64_t byte_count) {
    const auto* bytes = static_cast<const unsigned char*>(data);
    for (std::int64_t i = 0; i < byte_count; ++i) value_ = (value_ ^ bytes[i]) * 0x100000001b3;
  }
  void add_tensor(const Tensor& tensor) {
    const Tensor contiguous = tensor.to(Device::cpu());
    add_bytes(contiguous.raw(), contiguous.bytes());
  }
  void add_integer(std::uint64_t value) { add_bytes(&value, sizeof value); }
  std::uint64_t get_value() const { return value_; }

 private:
  std::uint64_t value_ = 0xcbf29ce484222325;
};

/// Every combination of optimizer, dtype, and dense or hashed. The other options cycle.
std::vector<TableOptions> make_table_options() {
  const std::array<std::pair<const char*, Optimizer>, 5> optimizers{
      {{"sgd", Sgd{.lr = 0.01}},
       {"adagrad", Adagrad{.lr = 0.1, .initial_accumulator_value = 0.2}},
       {"rowwise_adagrad", RowwiseAdagrad{.lr = 0.1}},
       {"adam", Adam{.lr = 0.02}},
       {"ftrl", Ftrl{.lr = 0.1, .l1 = 0.01, .l2 = 0.02, .beta = 0.5}}}};
  const std::array dtypes{DType::float32, DType::float16, DType::bfloat16};
  const std::array<Initializer, 4> initializers{Normal{}, Uniform{-0.3, 0.2}, Normal{0.1, 0.5},
                                                Zeros{}};
  const std::array<std::int64_t, 7> dims{8, 1, 17, 3, 32, 5, 67};
  const std::array hashed_options{Hashed{}, Hashed{.admit_after = 2}, Hashed{.evict_after = 2},
                                  Hashed{.admit_after = 2, .evict_after = 3}};
  std::vector<TableOptions> tables;
  for (std::size_t i = 0; i < 2 * dtypes.size() * optimizers.size(); ++i) {
    const bool is_hashed = i >= dtypes.size() * optimizers.size();
    const auto& [optimizer_name, optimizer] = optimizers[i % optimizers.size()];
    TableOptions table{.dim = dims[i % dims.size()],
                       .optimizer = optimizer,
                       .init = initializers[i / 2 % initializers.size()],
                       .seed = i,
                       .dtype = dtypes[i / optimizers.size() % dtypes.size()]};
    table.name = fmt::format("{}_{}_{}", is_hashed ? "hashed" : "dense", optimizer_name,
                             to_string(table.dtype));
    if (i % 2 == 1) table.weight_decay = 0.1;
    if (i % 3 == 1) table.clip_norm = 1.5;
    if (i % 4 == 2) table.wire = DType::bfloat16;
    if (i % 7 < 3) table.padding_id = kPaddingIndex;
    if (is_hashed) {
      table.hashed = hashed_options[i % hashed_options.size()];
    } else {
      table.rows = kDistinctIdCount * (i % 4 == 1 ? 41 : 1);
    }
    tables.push_back(table);
  }
  return tables;
}

/// One worker's calls on one table. `digest_` covers all their results.
class TableWorkload {
 public:
  TableWorkload(Table table, std::int64_t seed) : table_(std::move(table)), seed_(seed) {}

  const Table& get_table() const { return table_; }
  std::uint64_t get_digest() const { return digest_.get_value(); }

  /// `hot_id_count` of the ids are the same, and are interleaved with the others.
  Tensor generate_ids(std::int64_t id_count, std::int64_t hot_id_count = 0) {
    std::vector<std::int64_t> ids(id_count, get_id(kHotIndex));
    const std::int64_t other_id_count = id_count - hot_id_count;
    ++seed_;
    for (std::int64_t i = 0; i < other_id_count; ++i)
      ids[i * id_count / other_id_count] = get_id(generate_integer(seed_, i, kDistinctIdCount));
    return {std::move(ids)};
  }

  Tensor generate_rows(std::int64_t row_count) {
    return {generate_floats(++seed_, row_count * table_.dim()), {row_count, table_.dim()}};
  }

  /// Includes an empty bag, and a bag with more than 128 occurrences of one id.
  TableBags generate_bags(Pooling pooling, bool has_weights) {
    constexpr std::int32_t kIdCount = 240;
    const Tensor splits(std::vector<std::int32_t>{0, 1, 1, 4, 11, 40, kIdCount});
    TableBags bags{table_, RaggedTensor({splits}, generate_ids(kIdCount, 200)), {pooling}};
    if (has_weights) bags.options.weights = Tensor(generate_floats(++seed_, kIdCount));
    bags.options.weights_need_gradient = has_weights;
    return bags;
  }

  void record_result(const Tensor& result) { digest_.add_tensor(result); }

  void record_weights() {
    std::vector<std::int64_t> ids(kDistinctIdCount);
    for (std::int64_t i = 0; i < kDistinctIdCount; ++i) ids[i] = get_id(i);
    record_result(table_.lookup(ids).values());
  }

 private:
  std::int64_t get_id(std::int64_t index) const {
    return table_.options().hashed ? get_hashed_key(index)
                                   : index * (table_.rows() / kDistinctIdCount);
  }

  Table table_;
  std::int64_t seed_;
  Digest digest_;
};

using Workloads = std::vector<TableWorkload>;

/// Records the result of a lookup in all tables, and returns a gradient for each.
std::vector<Tensor> generate_gradients(Workloads& workloads, const Found& found) {
  std::vector<Tensor> gradients;
  for (int i = 0; i < found.size(); ++i) {
    workloads[i].record_result(found.values(i));
    gradients.push_back(workloads[i].generate_rows(found.values(i).size(0)));
  }
  return gradients;
}

Found look_up_rows(Cluster& cluster, Workloads& workloads, std::int64_t id_count,
                   std::int64_t hot_id_count, DType dtype = DType::float32) {
  std::vector<TableIds> requests;
  for (TableWorkload& workload : workloads) {
    requests.push_back({.table = workload.get_table(),
                        .ids = workload.generate_ids(id_count, hot_id_count),
                        .dtype = dtype});
  }
  return cluster.lookup(requests);
}

void run_fused_step(Cluster& cluster, Workloads& workloads) {
  // A cluster with one rank fuses the merge and the update only if no table has a bfloat16 wire.
  for (const DType wire : {DType::float32, DType::bfloat16}) {
    std::vector<TableIds> requests;
    std::vector<Tensor> gradients;
    for (TableWorkload& workload : workloads) {
      if (workload.get_table().options().wire != wire) continue;
      requests.push_back({workload.get_table(), workload.generate_ids(340, 300)});
      gradients.push_back(workload.generate_rows(340));
    }
    cluster.step(cluster.lookup(requests), gradients);
  }
}

void run_step_with_several_pushes(Cluster& cluster, Workloads& workloads) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    const int hot_id_count = dtype == DType::float32 ? 129 : 0;
    const Found found = look_up_rows(cluster, workloads, 20 + hot_id_count, hot_id_count, dtype);
    std::vector<Tensor> gradients = generate_gradients(workloads, found);
    for (Tensor& gradient : gradients) gradient = gradient.to(dtype);
    cluster.push(found, gradients);
  }
  for (TableWorkload& workload : workloads) {
    const Table& table = workload.get_table();
    if (table.options().hashed) continue;
    const Tensor ids = workload.generate_ids(10);
    table.push(SelectedRows(ids, workload.generate_rows(10), table.rows()));
  }
  cluster.step({.reduction = Reduction::mean});
}

void run_pooled_step(Cluster& cluster, Workloads& workloads, Pooling pooling, bool has_weights) {
  std::vector<TableBags> requests;
  for (TableWorkload& workload : workloads)
    requests.push_back(workload.generate_bags(pooling, has_weights));
  const Found found = cluster.pool(requests);
  const std::vector<Tensor> gradients = generate_gradients(workloads, found);
  for (int i = 0; has_weights && i < found.size(); ++i)
    workloads[i].record_result(cluster.gradient_of_weights(found, i, gradients[i]));
  cluster.step(found, gradients,
               {.reduction = pooling == Pooling::mean ? Reduction::mean : Reduction::sum});
}

/// Returns this worker's digest of each table.
std::vector<std::uint64_t> train_tables(Cluster& cluster) {
  Workloads workloads;
  std::int64_t seed = 100'000 * cluster.steps() + 10'000 * std::int64_t{cluster.rank()};
  for (const TableOptions& options : make_table_options())
    workloads.emplace_back(cluster.table(options), seed += 100);

  for (TableWorkload& workload : workloads) workload.record_weights();
  run_fused_step(cluster, workloads);
  run_step_with_several_pushes(cluster, workloads);
  run_pooled_step(cluster, workloads, Pooling::sum, true);
  for (TableWorkload& workload : workloads) {
    const Table& table = workload.get_table();
    const Tensor ids = workload.generate_ids(12, 2);
    table.assign(ids, workload.generate_rows(12));
    table.set_learning_rate(0.7 * table.learning_rate());
  }
  run_pooled_step(cluster, workloads, Pooling::mean, false);
  run_pooled_step(cluster, workloads, Pooling::mean, true);
  run_pooled_step(cluster, workloads, Pooling::sum, false);

  std::vector<std::uint64_t> digests;
  for (TableWorkload& workload : workloads) {
    workload.record_weights();
    digests.push_back(workload.get_digest());
  }
  return digests;
}

void run_service_workers(int worker_count, const std::vector<std::string>& addresses,
                         const std::function<void(Cluster&)>& worker_function) {
  std::vector<std::future<void>> workers(worker_count);
  for (int worker = 0; worker < worker_count; ++worker) {
    workers[worker] = std::async(std::launch::async, [&, worker] {
      Cluster cluster =
          Cluster::connect(addresses, {.worker = worker, .workers = worker_count, .threads = 1});
      worker_function(cluster);
    });
  }
  for (auto& worker : workers) worker.get();
}

void run_on_topology(const Topology& topology, const ServiceStarter& start_service,
                     const std::function<void(Cluster&)>& worker_function) {
  if (topology.kind == ClusterKind::local) {
    Cluster cluster = Cluster::local({.threads = 2});
    worker_function(cluster);
  } else if (topology.kind == ClusterKind::service) {
    run_service_workers(topology.worker_count, start_service(topology.shard_count),
                        worker_function);
  } else {
    const int server_count = topology.kind == ClusterKind::dedicated ? topology.shard_count : 0;
    Cluster::run_threads(topology.worker_count + server_count,
                         {.servers = server_count, .threads = 1}, [&](Cluster& cluster) {
                           if (cluster.is_worker()) return worker_function(cluster);
                           cluster.serve();
                         });
  }
}

std::uint64_t combine_digests(const std::vector<std::vector<std::uint64_t>>& worker_digests,
                              std::size_t table_index) {
  Digest combined;
  for (const auto& digests : worker_digests) combined.add_integer(digests.at(table_index));
  return combined.get_value();
}

}  // namespace

std::vector<Scenario> get_scenarios() {
  using enum ClusterKind;
  return {{"local_to_colocated", {local, 1, 1}, {colocated, 2, 2}},
          {"colocated_to_dedicated", {colocated, 3, 3}, {dedicated, 1, 2}},
          {"dedicated_to_local", {dedicated, 3, 2}, {local, 1, 1}},
          {"service_to_service", {service, 3, 2}, {service, 1, 1}}};
}

std::vector<std::string> run_scenario(const Scenario& scenario,
                                      const std::filesystem::path& checkpoint_directory,
                                      const ServiceStarter& start_service) {
  const std::filesystem::path checkpoint = scenario.saving_topology.kind == ClusterKind::service
                                               ? std::filesystem::path(scenario.name)
                                               : checkpoint_directory / scenario.name;
  std::vector<std::vector<std::uint64_t>> before_save(scenario.saving_topology.worker_count);
  run_on_topology(scenario.saving_topology, start_service, [&](Cluster& cluster) {
    before_save[cluster.rank()] = train_tables(cluster);
    cluster.save(checkpoint);
  });
  std::vector<std::vector<std::uint64_t>> after_load(scenario.loading_topology.worker_count);
  run_on_topology(scenario.loading_topology, start_service, [&](Cluster& cluster) {
    cluster.load(checkpoint);
    after_load[cluster.rank()] = train_tables(cluster);
  });

  std::vector<std::string> lines;
  for (const TableOptions& table : make_table_options()) {
    const std::size_t table_index = lines.size();
    lines.push_back(fmt::format("{} {} {:016x} {:016x}", scenario.name, table.name,
                                combine_digests(before_save, table_index),
                                combine_digests(after_load, table_index)));
  }
  return lines;
}

}  // namespace gradshard::compatibility
