#pragma once

#include <gradshard/checkpoint.h>
#include <gradshard/consistency.h>
#include <gradshard/features.h>
#include <gradshard/gpu_transport.h>
#include <gradshard/rendezvous.h>
#include <gradshard/table.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gradshard {

namespace detail {
class Node;
}

/// An MPI communicator. <gradshard/mpi.h> defines it, and constructs one from an `MPI_Comm`.
struct Communicator;

struct ClusterOptions {
  /// The number of dedicated servers, which have the last ranks. With 0, every rank is a worker and
  /// holds a shard.
  int servers = 0;
  /// With 0, the available cores are divided among the ranks that share them.
  int threads = 0;
  /// How long a rank waits for a peer within an operation.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// Arrays are sent in chunks of about this size. Must be the same on every rank.
  std::int64_t piece_bytes = 1 << 20;
  /// The same on every rank. If automatic, GRADSHARD_GPU_TRANSPORT may name one.
  GpuTransport gpu_transport = GpuTransport::automatic;
  /// Every mode except `sync` requires dedicated servers. The same on every rank.
  Consistency consistency = Consistency::sync;
  /// For `bounded`: how many steps a worker may be ahead of the slowest.
  int staleness = 0;
  /// Polled ten times a second during a long wait for a peer. Returning true throws a PeerError.
  std::function<bool()> is_interrupted = {};
  /// A progress thread finishes a `step_async` while the caller computes, and the caller's next
  /// call waits for it. The same on every rank. See `Cluster::overlaps_steps`.
  bool overlap_steps = false;
};

struct ConnectOptions {
  int worker = 0;
  int workers = 1;
  /// A named job resumes whenever its workers connect, and a restarted worker fences its previous
  /// instance. An unnamed job ends when all its workers have left.
  std::string job = {};
  /// For these two, see ClusterOptions.
  Consistency consistency = Consistency::sync;
  int staleness = 0;
  /// A read-only client belongs to no job, and can only look up rows.
  bool read_only = false;
  /// By default GRADSHARD_TOKEN, or else the token file that this user's service created.
  std::string token = {};
  /// The CA certificates that verify the shards. By default GRADSHARD_CA_FILE, or else the system's
  /// trust store. TLS is used if there is a CA file, and for every non-loopback address.
  std::filesystem::path ca_file = {};
  int threads = 0;
  /// How long an operation waits, including any reconnections.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// See ClusterOptions.
  std::function<bool()> is_interrupted = {};
};

/// How the workers' gradients for a row are combined.
enum class Reduction : std::uint8_t { sum, mean };

struct StepOptions {
  Reduction reduction = Reduction::sum;
  Stream stream = nullptr;
  /// Sets `is_flag_raised` on all workers, for example to agree on when to save.
  bool raise_flag = false;
};

struct NormOptions {
  /// 1, 2 or infinity.
  double order = 2;
  /// That of the next step.
  Reduction reduction = Reduction::sum;
  Stream stream = nullptr;
};

struct StepReport {
  /// How many steps this worker has finished, this one included.
  std::int64_t step = 0;
  /// Rows, over all tables and shards, that were not updated because they would not have been
  /// finite. The worker also logs a rate-limited warning.
  std::int64_t skipped_rows = 0;
  /// Whether any worker raised the flag in this step.
  bool is_flag_raised = false;
};

/// Bytes that this rank has exchanged with one peer, or with itself.
struct Traffic {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
};

/// One table's part of a multi-table lookup.
struct TableIds {
  Table table;
  Tensor ids;
  std::optional<Tensor> out = {};
  DType dtype = DType::float32;
};

/// One table's part of a multi-table pooled lookup.
struct TableBags {
  Table table;
  RaggedTensor bags;
  PoolOptions options = {};
};

/// An argument that is a braced list, or any contiguous range.
template <class T>
struct Several : std::span<const T> {
  using std::span<const T>::span;
  Several(std::initializer_list<T> list) : std::span<const T>(list.begin(), list.size()) {}
};

/// One rank's handle to a cluster: a worker, a server of one shard of every table, or both. A
/// cluster and its tables and tickets are for one thread at a time. Destroying it leaves the
/// cluster. In a forked child, its operations throw and destroying it has no effect.
///
/// Methods marked collective are collective only in `sync` mode. With a service, `table` and
/// lookups are never collective.
class Cluster {
 public:
  /// One worker and one shard, in the caller's thread.
  static Cluster local(const ClusterOptions& options = {});
  /// Collective over `communicator`, of which it uses a duplicate. Requires gradshard::mpi.
  static Cluster mpi(const Communicator& communicator, const ClusterOptions& options = {});
  /// Collective over the ranks of `rendezvous`, which it connects by TCP, and their GPUs by NCCL.
  static Cluster from_rendezvous(const Rendezvous& rendezvous, const ClusterOptions& options = {});
  /// A client of `gradshard serve`, given each shard's "host:port" in order. A restarted worker
  /// resumes from `steps()`.
  static Cluster connect(const std::vector<std::string>& addresses,
                         const ConnectOptions& options = {});
  /// Runs `program` on `ranks` threads as `mpirun` would in as many processes, and rethrows a
  /// failure once all have ended.
  static void run_threads(int ranks, const ClusterOptions& options,
                          const std::function<void(Cluster&)>& program);

  Cluster(Cluster&& other) noexcept;
  Cluster& operator=(Cluster&& other) noexcept;
  ~Cluster();
  /// Leaves the cluster as the destructor does, but throws the error of an operation that was never
  /// waited for, which the destructor can only log.
  void close() &&;
  /// Leaves the cluster as a failed rank, without waiting for the others. The destructor does the
  /// same during stack unwinding.
  void abandon() &&;

  /// Workers have the first ranks, so this is also a worker's index.
  int rank() const;
  int workers() const;
  int shards() const;
  bool is_worker() const { return rank() < workers(); }
  Consistency consistency() const;
  /// Whether it is the result of `connect`.
  bool is_service() const;
  /// How many steps this worker is known to have finished, and one that is being overlapped.
  std::int64_t steps() const;
  Traffic traffic(int peer_rank) const;
  /// Automatic until the first GPU table is created, and then the selected transport.
  GpuTransport gpu_transport() const;
  /// Whether a progress thread finishes `step_async`: with `overlap_steps`, several ranks in `sync`
  /// mode, and no table on a GPU.
  bool overlaps_steps() const;

  /// For a dedicated server: serves until every worker has left. Returns 0, for `main` to return.
  int serve();

  /// Collective. Creates the table, or returns the one that has exactly these options.
  Table table(const TableOptions& options);
  /// The table that has been created under this name.
  Table find_table(std::string_view name) const;
  /// All tables that this worker knows of, oldest first.
  std::vector<Table> tables() const;
  /// Whether `tables()` has one of this name.
  bool has_table(std::string_view name) const;

  /// Collective. Looks up several tables with one plan and one request to each shard.
  Found lookup(Several<TableIds> tables, const StreamOptions& options = {});
  Ticket<Found> lookup_async(Several<TableIds> tables, const StreamOptions& options = {});
  /// Collective. As `lookup`, with one row for each bag.
  Found pool(Several<TableBags> tables, const StreamOptions& options = {});
  Ticket<Found> pool_async(Several<TableBags> tables, const StreamOptions& options = {});

  /// Collective. Pools all features into one matrix, which has a row for each bag of an input and
  /// the features' columns in order. Like one table's result, it has one gradient.
  Found pool_features(Several<Feature> features, const FeatureBatch& batch,
                      const FeatureOptions& options = {});
  /// Collective. As `lookup`, with a result and a gradient for each feature.
  Found lookup_features(Several<Feature> features, const FeatureBatch& batch,
                        const FeatureOptions& options = {});

  /// Runs the local part of `pool` in advance; the bags and weights are not read afterwards. For a
  /// GPU, pass a dedicated stream. On the host, another thread may call it with a separate
  /// workspace, unless this cluster is creating, finding or loading tables.
  Plan plan(Several<TableBags> tables, const RunOptions& options = {}) const;
  Found pool(const Plan& plan, const StreamOptions& options = {});
  Ticket<Found> pool_async(const Plan& plan, const StreamOptions& options = {});

  /// Returns the gradient of each weight of part `index` of a pooled lookup, given the `gradient`
  /// of that part's result.
  Tensor gradient_of_weights(const Found& found, int index, const Tensor& gradient,
                             const StreamOptions& options = {});

  /// `Table::push` for each table of a multi-table lookup: all are accepted, or none.
  void push(const Found& found, Several<Tensor> gradients, const StreamOptions& options = {});

  /// The tables that this worker has pushed to since their last step, oldest first.
  std::vector<Table> get_pushed_tables() const;
  /// Discards the gradients that this worker has pushed since its last step.
  void discard_pushes(const StreamOptions& options = {});
  /// Collective. Returns, for each table, the norm of the gradient that the next step would apply:
  /// combined over the workers, and without the padding row. It waits for a GPU.
  std::vector<double> compute_push_norms(Several<Table> tables, const NormOptions& options = {});

  /// Collective. Combines what the workers have pushed, and updates each touched row once.
  StepReport step(const StepOptions& options = {});
  /// Bitwise identical to `push` and then `step`, and faster. If the push is rejected, no step
  /// runs.
  StepReport step(const Found& found, const Tensor& gradients, const StepOptions& options = {});
  StepReport step(const Found& found, Several<Tensor> gradients, const StepOptions& options = {});

  Ticket<StepReport> step_async(const StepOptions& options = {});
  Ticket<StepReport> step_async(const Found& found, const Tensor& gradients,
                                const StepOptions& options = {});
  Ticket<StepReport> step_async(const Found& found, Several<Tensor> gradients,
                                const StepOptions& options = {});

  /// As `step`, but only with this worker's pushes to `tables`. The others stay pending.
  StepReport step_tables(Several<Table> tables, const StepOptions& options = {});
  Ticket<StepReport> step_tables_async(Several<Table> tables, const StepOptions& options = {});

  /// Waits until every worker has called it, in any consistency mode.
  void barrier();

  // Collective. The path is a directory that the first worker and all shards can access, or for a
  // service a checkpoint name. A failure is thrown on every worker.

  /// Saves all tables as of the last step. Replaces an existing checkpoint atomically.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// Adds a checkpoint to a series, then removes all but the newest `keep`. Returns its directory.
  std::filesystem::path save_next(const std::filesystem::path& series, int keep,
                                  const SaveOptions& options = {});
  /// Loads onto any number of shards, and creates missing tables. If it fails partway, the tables
  /// reject every operation until they are loaded again.
  Loaded load(const std::filesystem::path& folder, const LoadOptions& options = {});
  /// Loads the newest valid checkpoint of a series. Returns nullopt if the series has no
  /// checkpoint, but throws if all are corrupt.
  std::optional<Loaded> load_newest(const std::filesystem::path& series,
                                    const LoadOptions& options = {});

 private:
  explicit Cluster(std::shared_ptr<detail::Node> node);

  void leave_cluster(bool has_failed) noexcept;
  Found find_features(Several<Feature> features, const FeatureBatch& batch,
                      const FeatureOptions& options, bool is_pooled);
  /// Throws unless `table` belongs to this cluster.
  int get_table_index(const Table& table) const;
  std::vector<int> get_table_indices(Several<Table> tables) const;
  detail::Node& get_node() const;
  const std::shared_ptr<detail::Worker>& get_worker() const;

  std::shared_ptr<detail::Node> node_;
  std::shared_ptr<detail::Worker> worker_;
  int owner_process_id_ = 0;
};

}  // namespace gradshard
