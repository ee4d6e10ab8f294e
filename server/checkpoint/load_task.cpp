// If the shard count is that of the checkpoint, each shard reads its own file into its tables.
// Otherwise each reads a range of all files' chunks, and sends the rows to the shards that own
// them. A shard that has no peers reads all chunks, and keeps its own rows.

#include <optional>

#include "core/sparse/arrays.h"
#include "server/checkpoint/checkpoint_task.h"
#include "server/checkpoint/load_capacity.h"
#include "server/checkpoint/shard_file.h"
#include "server/protocol/request.h"
#include "server/storage/weight_range.h"

namespace gradshard::detail {
namespace {

/// Rows of one saved table, on the host.
struct RowBatch {
  RowBatch slice(std::int64_t first, std::int64_t end) const {
    return {saved_index, ids.slice(first, end), arrays.slice(first, end)};
  }

  int saved_index = 0;
  Tensor ids = {};
  SlotArrays arrays = {};
};

class LoadTask final : public CheckpointTask {
 public:
  LoadTask(ShardEngine& engine, CheckpointRequest request, std::optional<ShardPeers> peers,
           OpenFiles* verified_files)
      : context_(engine.get_context()),
        engine_(engine),
        peers_(std::move(peers)),
        request_(std::move(request)),
        verified_files_(verified_files) {
    if (verified_files != nullptr && request_.is_verified)
      files_ = std::exchange(*verified_files, {});
    for (int file = 0; file < manifest_.get_shard_count(); ++file) {
      if (!is_resharding_ && file != shard_index_) continue;
      if (!peers_)
        ShardFile::open(manifest_, file, &files_);  // Its size bounds the number of chunks.
      for (int i = 0; i < std::ssize(manifest_.tables); ++i) {
        if (request_.is_selected(i)) chunks_.append_range(split_into_chunks(manifest_, i, file));
      }
    }
    round_count_ = std::ssize(chunks_);
    if (!is_resharding_ || !peers_) return;
    const auto get_first_chunk = [&](int shard_index) {
      return chunks_.begin() + round_count_ * shard_index / shard_count_;
    };
    chunks_ = std::vector(get_first_chunk(shard_index_), get_first_chunk(shard_index_ + 1));
    round_count_ = (round_count_ + shard_count_ - 1) / shard_count_;
  }

  bool process_chunk() override {
    try {
      if (next_round_ == 0) begin_load();
      const std::int64_t round = next_round_++;
      if (round < round_count_) process_round(round);
    } catch (const Error&) {
      charge_tables();
      throw;
    }
    if (next_round_ < round_count_) return true;
    for_each_restored_table([&](ShardTable& table, const SavedTable& saved) {
      table.get_optimizer().set_step_count(context_, saved.step_count);
      table.get_optimizer().set_learning_rate(context_, saved.learning_rates.front());
    });
    charge_tables();
    if (verified_files_ != nullptr && request_.verify_only) *verified_files_ = std::move(files_);
    return false;
  }

 private:
  void begin_load() {
    if (!request_.is_verified && !request_.target_indices.empty())
      capacity_.emplace(engine_, request_);
    for_each_restored_table([&](ShardTable& table, const SavedTable& saved) {
      SlotIndex& index = table.get_index();
      index.clear_keys(saved.step_count);
      table.release_unused_memory();  // Another table of this load may need it.
      if (!saved.options.hashed) return;
      // Keys arrive in hash order. In an index that grew as they did, they would all collide.
      index.reserve_ids(is_resharding_ ? saved.get_row_count() / shard_count_
                                       : saved.key_counts.at(shard_index_));
      index.clear_keys(saved.step_count);
    });
  }

  void process_round(std::int64_t round) {
    if (is_resharding_)
      return read_and_route(round < std::ssize(chunks_) ? &chunks_[round] : nullptr);
    if (request_.verify_only) return consume_rows(read_rows(chunks_.at(round)));
    read_into_table(chunks_.at(round));
  }

  // A verification keeps its reservation, for shards that share a budget and are still counting.
  void charge_tables() {
    if (request_.verify_only) return;
    capacity_.reset();
    engine_.get_capacity().recount_charges();
  }

  ShardTable& get_target(int saved_index) const {
    return engine_.get_table(request_.target_indices[saved_index]);
  }
  bool restores_state(int saved_index) const {
    return request_.get_extent(saved_index).has_optimizer_state;
  }
  bool is_hashed(int saved_index) const {
    return manifest_.tables[saved_index].options.hashed.has_value();
  }

  void for_each_restored_table(FunctionRef<void(ShardTable&, const SavedTable&)> visit) const {
    if (request_.verify_only) return;
    for (int i = 0; i < std::ssize(request_.target_indices); ++i) {
      if (request_.target_indices[i] >= 0 && restores_state(i))
        visit(get_target(i), manifest_.tables[i]);
    }
  }

  const ShardFile& open_file(const Chunk& chunk) {
    if (!file_ || file_->get_shard_index() != chunk.shard_index)
      file_.emplace(ShardFile::open(manifest_, chunk.shard_index, &files_));
    return *file_;
  }

  RowBatch allocate_batch(int saved_index, std::int64_t row_count) const {
    return {saved_index, context_.allocate_tensor({row_count}, DType::int64, Device::cpu()),
            allocate_slot_buffer(context_, manifest_.tables[saved_index], row_count)};
  }

  /// Whether the table's weights may be outside the range of its target's dtype.
  bool checks_range(int saved_index) const {
    return capacity_ && request_.target_indices[saved_index] >= 0 &&
           can_overflow(manifest_.tables[saved_index].options.dtype,
                        get_target(saved_index).get_options().dtype);
  }

  /// Returns an empty batch if a verification needs only the checksums.
  RowBatch read_rows(const Chunk& chunk) {
    RowBatch batch = allocate_batch(chunk.table_index, chunk.size());
    const Tensor& rows = batch.arrays.rows;
    open_file(chunk).read_chunk(chunk, batch.arrays, context_.get_thread_pool());
    const bool has_keys = is_hashed(chunk.table_index);
    const bool has_range_check = checks_range(chunk.table_index);
    const bool needs_rows = !request_.verify_only || (has_keys && capacity_);
    if (!needs_rows && !has_range_check) return {};
    const Placement placement(manifest_.get_shard_count());
    auto* ids = batch.ids.mutable_data<std::int64_t>();
    for (std::int64_t i = 0; i < chunk.size(); ++i)
      ids[i] = has_keys ? get_key_record(rows, i).key
                        : placement.get_row_id(chunk.shard_index, chunk.first_slot + i);
    for (std::int64_t i = 0; has_range_check && i < chunk.size(); ++i)
      check_weight_range(get_target(chunk.table_index).get_options(),
                         rows.data<float>() + i * rows.size(1),
                         manifest_.tables[chunk.table_index].options.dtype, "id", ids[i]);
    return needs_rows ? batch : RowBatch{};
  }

  /// Counts rows of this shard and, unless this is a verification, writes them.
  void consume_rows(const RowBatch& batch) {
    if (batch.ids.numel() == 0) return;
    if (capacity_ && is_hashed(batch.saved_index))
      capacity_->add_keys(batch.saved_index, batch.arrays.rows);
    if (request_.verify_only) return;
    ShardTable& table = get_target(batch.saved_index);
    if (restores_state(batch.saved_index)) {
      table.restore_slots(context_, batch.ids, batch.arrays);
    } else {
      table.restore_weights(context_, batch.ids, batch.arrays.rows,
                            manifest_.tables[batch.saved_index].options.dtype);
    }
  }

  void read_into_table(const Chunk& chunk) {
    const ShardTable& table = get_target(chunk.table_index);
    if (table.get_device().is_cuda() || !table.is_saved_by_slot() ||
        !restores_state(chunk.table_index)) {
      return consume_rows(read_rows(chunk));
    }
    table.overwrite_range(chunk.first_slot, chunk.end_slot, [&](const SlotArrays& slots) {
      open_file(chunk).read_chunk(chunk, slots, context_.get_thread_pool());
    });
  }

  /// Returns one batch for each shard.
  std::vector<RowBatch> split_by_shard(const RowBatch& all) const {
    std::vector<RowBatch> batches(shard_count_);
    if (all.ids.numel() == 0) return batches;
    const PlanInput input = make_plan_input(manifest_.tables[all.saved_index].options, 0, all.ids,
                                            engine_.get_placement());
    const RowPlan plan =
        make_plans(context_, {&input, 1}, Device::cpu(), RowCountMode::on_host).front();
    const auto sort_rows = [&](const Tensor& array) {
      return gather_rows(context_, array, {plan.segments.order, false}, array.size(0));
    };
    const RowBatch sorted{all.saved_index,
                          plan.rows,
                          {sort_rows(all.arrays.rows), sort_rows(all.arrays.accumulators)}};
    const auto* bounds = plan.bounds.data<std::int32_t>();
    for (int i = 0; i < shard_count_; ++i) batches[i] = sorted.slice(bounds[i], bounds[i + 1]);
    return batches;
  }

  void read_and_route(const Chunk* chunk) {
    if (chunk != nullptr && shard_count_ == 1) return consume_rows(read_rows(*chunk));
    if (chunk != nullptr && !peers_)
      return consume_rows(split_by_shard(read_rows(*chunk))[shard_index_]);
    std::vector<RowBatch> batches(shard_count_);
    try {
      if (chunk != nullptr) batches = split_by_shard(read_rows(*chunk));
    } catch (const Error&) {
      exchange_rows(batches);  // The peers are waiting.
      throw;
    }
    exchange_rows(batches);
  }

  /// Sends each peer its batch, and consumes the batches of all shards.
  void exchange_rows(std::vector<RowBatch>& batches) {
    constexpr Channel kChannel = Channel::between_shards;
    const std::string call = "loading " + manifest_.directory.string();
    Messenger& messenger = peers_->messenger;
    const auto for_each_peer = [&](FunctionRef<void(int rank, int shard_index)> visit) {
      for (int i = 0; i < shard_count_; ++i) {
        if (i != shard_index_) visit(peers_->topology.get_shard_rank(i), i);
      }
    };
    const Tensor headers = allocate_records<TableRequestHeader>(context_, shard_count_);
    for_each_peer([&](int rank, int i) {
      const auto& [saved_index, ids, arrays] = batches[i];
      const TableRequestHeader header{saved_index, static_cast<std::int32_t>(ids.numel())};
      for (const Tensor& part :
           {encode_record(context_, header), ids, arrays.rows, arrays.accumulators}) {
        messenger.send(rank, kChannel, part);
      }
      messenger.receive(rank, kChannel, headers.slice(i, i + 1));
    });
    if (!messenger.wait_for_receives(kChannel, peers_->timeout)) peers_->throw_timeout_error(call);
    for_each_peer([&](int rank, int i) {
      const TableRequestHeader& header = get_records<TableRequestHeader>(headers)[i];
      batches[i] = allocate_batch(header.table_index, header.row_count);
      const auto& [saved_index, ids, arrays] = batches[i];
      for (const Tensor& part : {ids, arrays.rows, arrays.accumulators})
        messenger.receive(rank, kChannel, part);
    });
    if (!messenger.wait_until([&] { return messenger.is_idle(kChannel); }, peers_->timeout))
      peers_->throw_timeout_error(call);
    for (const RowBatch& batch : batches) consume_rows(batch);
  }

  Context& context_;
  ShardEngine& engine_;
  std::optional<ShardPeers> peers_;
  CheckpointRequest request_;
  OpenFiles* verified_files_;
  OpenFiles files_;
  const Manifest& manifest_ = request_.manifest;
  int shard_index_ = engine_.get_shard_index();
  int shard_count_ = engine_.get_placement().get_shard_count();
  bool is_resharding_ = manifest_.get_shard_count() != shard_count_;
  std::vector<Chunk> chunks_;
  std::int64_t round_count_ = 0;
  std::int64_t next_round_ = 0;
  std::optional<ShardFile> file_;
  std::optional<LoadCapacity> capacity_;  // Unless the load is verified, or has no targets.
};

}  // namespace

std::unique_ptr<CheckpointTask> create_load_task(ShardEngine& engine, CheckpointRequest request,
                                                 std::optional<ShardPeers> peers,
                                                 OpenFiles* verified_files) {
  return std::make_unique<LoadTask>(engine, std::move(request), std::move(peers), verified_files);
}

void validate_load_request(ShardEngine& engine, const CheckpointRequest& request) {
  const std::vector<int>& targets = request.target_indices;
  const std::size_t expected_count = request.manifest.tables.size();
  if (targets.size() != expected_count && !(request.verify_only && targets.empty()))
    throw_error("invalid load request: it has {} target_indices, expected {}", targets.size(),
                expected_count);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const bool is_new = request.verify_only && targets[i] == CheckpointRequest::kNewTable;
    if (request.is_selected(i) && !is_new)
      request.check_compatibility(i, engine.get_table(targets[i]).get_options());
  }
}

}  // namespace gradshard::detail
