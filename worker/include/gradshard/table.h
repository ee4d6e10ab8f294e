#pragma once

#include <gradshard/bags.h>
#include <gradshard/compressed_tensor.h>
#include <gradshard/coo_tensor.h>
#include <gradshard/ragged_tensor.h>
#include <gradshard/selected_rows.h>
#include <gradshard/table_options.h>
#include <gradshard/tensor.h>
#include <gradshard/ticket.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace gradshard {

namespace detail {
class Worker;
struct LookupState;
}  // namespace detail

/// The result of a lookup: its rows, and the plan that routes their gradients. It stays valid until
/// it is destroyed, and can be pushed any number of times.
class Found {
 public:
  explicit Found(std::shared_ptr<const detail::LookupState> state) : state_(std::move(state)) {}

  /// One row for each id, in a tensor of the ids' shape followed by `dim`, or one for each bag.
  /// `index` selects the table of a multi-table lookup.
  const Tensor& values(int index = 0) const;
  /// How many tables were looked up.
  int size() const;

  const detail::LookupState& lookups() const { return *state_; }

 private:
  std::shared_ptr<const detail::LookupState> state_;
};

struct StreamOptions {
  /// GPU memory is read and written in stream order.
  Stream stream = nullptr;
};

struct LookupOptions {
  /// An output buffer for the rows. By default they are allocated on the device of the ids.
  std::optional<Tensor> out = {};
  Stream stream = nullptr;
  /// The rows' dtype, unless `out` is set.
  DType dtype = DType::float32;
};

/// A pending gradient, on the host.
struct PushedRows {
  Tensor ids;     ///< Int64 and distinct.
  Tensor values;  ///< Float32, with a row for each id.
};

/// What decides the admission and eviction of a hashed table's keys.
struct KeyCounters {
  /// Int64 and ascending. It includes the keys that have no row yet.
  Tensor keys;
  /// Int32, two for each key: the steps since its last occurrence; and its occurrence count, which
  /// is 0 once it has a row.
  Tensor counters;
};

/// A worker's handle to a sharded table. Ids are int32 or int64, and rows float32, float16 or
/// bfloat16, of any shape and strides, on the host or the GPU. Rejected input changes nothing.
///
/// Calls that read or write the shards are collective: every worker calls them in the same order,
/// with no ids if it has none. `push`, the calls on pushes and `set_learning_rate` are local.
class Table {
 public:
  const TableOptions& options() const;
  std::int64_t rows() const { return options().rows; }
  std::int64_t dim() const { return options().dim; }
  /// The same for all handles of a table, and never reused in this process.
  std::uint64_t uid() const;

  Found lookup(const Tensor& ids, const LookupOptions& options = {}) const;
  /// Has read `ids` when it returns, and has written `out` once the ticket has been waited for.
  Ticket<Found> lookup_async(const Tensor& ids, const LookupOptions& options = {}) const;

  /// One row for each bag of a ragged tensor of ids with two axes.
  Found pool(const RaggedTensor& bags, const PoolOptions& options = {},
             Stream stream = nullptr) const;

  /// Returns the table's values at the indices of `mask`, keeping duplicates and order.
  SelectedRows sparse_mask(const SelectedRows& mask, const StreamOptions& options = {}) const;
  CooTensor sparse_mask(const CooTensor& mask, const StreamOptions& options = {}) const;
  CompressedTensor sparse_mask(const CompressedTensor& mask,
                               const StreamOptions& options = {}) const;
  Ticket<SelectedRows> sparse_mask_async(const SelectedRows& mask,
                                         const StreamOptions& options = {}) const;
  Ticket<CooTensor> sparse_mask_async(const CooTensor& mask,
                                      const StreamOptions& options = {}) const;
  Ticket<CompressedTensor> sparse_mask_async(const CompressedTensor& mask,
                                             const StreamOptions& options = {}) const;

  /// Adds gradients to this worker's next step, after which their memory may be reused.
  void push(const Found& found, const Tensor& gradients, const StreamOptions& options = {}) const;
  void push(const SelectedRows& gradient, const StreamOptions& options = {}) const;
  /// With two sparse dimensions, each entry updates its entire row, with zeros in the other
  /// columns.
  void push(const CooTensor& gradient, const StreamOptions& options = {}) const;
  void push(const CompressedTensor& gradient, const StreamOptions& options = {}) const;

  // These concern the gradients that this worker has pushed to the table since its last step.
  bool has_pushes() const;
  void discard_pushes(const StreamOptions& options = {}) const;
  void scale_pushes(double factor, const StreamOptions& options = {}) const;
  /// `factor` has one element. It does not wait for a GPU that also has the gradients.
  void scale_pushes(const Tensor& factor, const StreamOptions& options = {}) const;
  /// Returns a copy of their sum, without the padding row. It waits for a GPU.
  PushedRows read_pushes(const StreamOptions& options = {}) const;

  /// Overwrites weights immediately, and keeps the optimizer state. For a duplicate id, the last
  /// row is used.
  void assign(const Tensor& ids, const Tensor& weights, const StreamOptions& options = {}) const;
  /// Overwrites all `rows` x `dim` weights. One worker is enough: the others pass an empty tensor.
  void assign_all(const Tensor& weights, const StreamOptions& options = {}) const;

  /// The values of optimizer state in a row: 0 for Sgd, 1 for RowwiseAdagrad, `dim` for Adagrad,
  /// and `2 * dim` for Adam (m, then v) and Ftrl (n, then z).
  std::int64_t optimizer_state_dim() const;
  /// Returns a float32 matrix on the host, with `optimizer_state_dim()` values for each id.
  Tensor read_optimizer_state(const Tensor& ids, const StreamOptions& options = {}) const;
  /// As `assign`, but overwrites the optimizer state, and keeps the weights.
  void assign_optimizer_state(const Tensor& ids, const Tensor& state,
                              const StreamOptions& options = {}) const;
  /// The number of steps that have pushed to the table, which Adam's bias correction uses.
  std::int64_t read_step_count(const StreamOptions& options = {}) const;
  /// All workers must pass the same `step_count`.
  void set_step_count(std::int64_t step_count, const StreamOptions& options = {}) const;

  // For a hashed table. Results are on the host.

  /// Returns the keys that have a row, as ascending int64.
  Tensor list_keys() const;
  /// Removes the keys' rows and counters. Unknown keys are ignored.
  void erase_keys(const Tensor& keys, const StreamOptions& options = {}) const;
  KeyCounters read_key_counters() const;
  /// Restores what `read_key_counters` has returned. It neither creates nor removes a row.
  void assign_key_counters(const Tensor& keys, const Tensor& counters,
                           const StreamOptions& options = {}) const;

  /// Whether a service had already updated this table when this worker connected.
  bool was_found_trained() const;
  /// Whether a service had this table without any step or complete assignment when this worker
  /// connected. This worker's next assignment resets it.
  bool was_found_unassigned() const;
  /// The step of the checkpoint that this worker last loaded into the table.
  std::optional<std::int64_t> loaded_step() const;

  double learning_rate() const;
  /// The last argument of `set_learning_rate`, or else the optimizer's `lr`. Unlike
  /// `learning_rate`, it is not restored by a load or by rejoining a job, so a schedule can start
  /// from it.
  double configured_learning_rate() const;
  /// Takes effect at the next step. Workers that push to the table in one step must agree on it.
  void set_learning_rate(double lr, const StreamOptions& options = {}) const;
  /// For Adam: the last argument of `set_beta1`, or else the optimizer's `beta1`.
  double beta1() const;
  /// As `set_learning_rate`, but neither a checkpoint nor a service keeps it for later workers.
  void set_beta1(double beta1, const StreamOptions& options = {}) const;

 private:
  friend class Cluster;

  Table(std::shared_ptr<detail::Worker> worker, int index)
      : worker_(std::move(worker)), index_(index) {}

  std::shared_ptr<detail::Worker> worker_;
  int index_;
};

}  // namespace gradshard
