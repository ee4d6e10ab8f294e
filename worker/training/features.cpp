#include "worker/training/features.h"

#include <algorithm>

#include "core/base/dtypes.h"
#include "worker/training/input_checks.h"
#include "worker/training/pooling.h"

namespace gradshard::detail {
namespace {

/// Validates a batch, and finds each input's ids and splits. It waits for a GPU only if the id
/// counts are unknown, or if the tables are not local to that GPU.
class BatchSplitter {
 public:
  BatchSplitter(const TrainingContext& worker, const FeatureLookup& request)
      : worker_(worker),
        request_(request),
        batch_(request.batch),
        device_(batch_.ids.device()),
        id_count_(batch_.ids.numel()),
        first_ids_(worker.context.make_vector<std::int64_t>()) {
    check_batch();
    ids_ = worker.context.make_contiguous(batch_.ids, device_).reshape({id_count_});
    check_weights(batch_.weights, ids_, request.options.weights_need_gradient);
    const bool has_id_counts = batch_.input_count == 1 || !batch_.id_counts.empty();
    if (has_id_counts) find_first_ids();
    if (request.is_pooled || !has_id_counts) compute_bag_starts();
    if (!has_id_counts) find_first_ids();
    if (request.is_pooled) compute_splits();
  }

  std::int64_t get_bag_count() const { return bag_count_; }
  std::int64_t get_first_id(std::size_t feature) const { return first_ids_[get_input(feature)]; }

  LookupPart make_part(std::size_t feature) const {
    const int input = get_input(feature);
    const std::int64_t first = first_ids_[input];
    const std::int64_t end = first_ids_[input + 1];
    LookupPart part{request_.table_indices[feature], ids_.slice(first, end), std::nullopt,
                    request_.options.dtype};
    if (!request_.is_pooled) return part;
    part.bags = {splits_.slice(input * (bag_count_ + 1), (input + 1) * (bag_count_ + 1)),
                 request_.features[feature].pooling,
                 batch_.weights ? batch_.weights->slice(first, end) : Tensor(),
                 request_.options.weights_need_gradient};
    return part;
  }

 private:
  int get_input(std::size_t feature) const {
    return batch_.input_indices.empty() ? static_cast<int>(feature) : batch_.input_indices[feature];
  }

  void check_batch() const {
    const std::size_t feature_count = request_.features.size();
    if (batch_.input_count < 1)
      throw_error("input_count must be positive, not {}", batch_.input_count);
    if (!batch_.input_indices.empty() && batch_.input_indices.size() != feature_count)
      throw_error("{} features require as many input_indices, not {}", feature_count,
                  batch_.input_indices.size());
    for (std::size_t feature = 0; feature < feature_count; ++feature) {
      if (!is_index_in_range(get_input(feature), batch_.input_count))
        throw_error("feature {} reads input {}, but the batch has {} inputs", feature,
                    get_input(feature), batch_.input_count);
    }
    check_id_list(batch_.ids);
  }

  const char* get_layout_name() const {
    return batch_.layout == BagLayout::lengths ? "lengths" : "offsets";
  }

  /// Returns the number of bags of all inputs.
  std::int64_t count_all_bags() const {
    if (batch_.ids.rank() != (batch_.boundaries ? 1 : 2))
      throw_error("ids must be 1-D with {0}, or 2-D without {0}, not of shape {1}",
                  get_layout_name(), to_string(batch_.ids.shape()));
    if (!batch_.boundaries) return batch_.ids.size(0);
    const Tensor& boundaries = *batch_.boundaries;
    if (boundaries.rank() != 1 || !is_index_type(boundaries.dtype()))
      throw_error("{} must be a vector of int32 or int64, not {} {}", get_layout_name(),
                  to_string(boundaries.dtype()), to_string(boundaries.shape()));
    if (batch_.layout != BagLayout::splits) return boundaries.numel();
    if (boundaries.numel() == 0) throw_error("offsets must end with the id count, but are empty");
    return boundaries.numel() - 1;
  }

  void compute_bag_starts() {
    const std::int64_t total = count_all_bags();
    if (total % batch_.input_count != 0 || total > kMaxIdCount)
      throw_error("{} inputs must have equally many bags, at most {} in all, but have {}",
                  batch_.input_count, kMaxIdCount, total);
    if (total == 0 && id_count_ > 0) throw_error("the batch has {} ids, but no bags", id_count_);
    bag_count_ = total / batch_.input_count;
    Context& context = worker_.context;
    Backend& backend = context.get_backend(device_);
    const Tensor boundaries =
        batch_.boundaries ? context.make_contiguous(*batch_.boundaries, device_) : Tensor();
    bag_starts_ = context.allocate_tensor({total + 1}, DType::int64, device_);
    auto* starts = bag_starts_.mutable_data<std::int64_t>();
    backend.for_each_element(
        ComputeBagLengths{.boundaries = make_index_array(boundaries),
                          .boundary_count = boundaries.numel(),
                          .has_offsets = batch_.layout != BagLayout::lengths,
                          .fixed_length = batch_.boundaries ? 0 : batch_.ids.size(1),
                          .id_count = id_count_,
                          .lengths = starts,
                          .invalid_index = backend.get_invalid_index()},
        total + 1, 1);
    backend.compute_prefix_sums(starts, total + 1);
  }

  void find_first_ids() {
    const int input_count = batch_.input_count;
    if (!batch_.id_counts.empty()) {
      if (std::ssize(batch_.id_counts) != input_count)
        throw_error("{} inputs require as many id counts, not {}", input_count,
                    batch_.id_counts.size());
      first_ids_.push_back(0);
      for (const std::int64_t count : batch_.id_counts) {
        if (!is_index_in_range(count, id_count_ + 1))
          throw_error("an input's id count must be from 0 to {}, not {}", id_count_, count);
        first_ids_.push_back(first_ids_.back() + count);
      }
    } else if (input_count == 1) {
      first_ids_ = {0, id_count_};
    } else {
      worker_.planner.throw_if_invalid_id(worker_.context, device_);
      first_ids_.resize(input_count + 1);
      worker_.context.copy_tensor(bag_starts_.strided({input_count + 1}, {bag_count_}),
                                  Tensor(first_ids_));
    }
    if (first_ids_.back() != id_count_)
      throw_error("the bags have {} ids in all, but the batch has {}", first_ids_.back(),
                  id_count_);
  }

  void compute_splits() {
    Backend& backend = worker_.context.get_backend(device_);
    splits_ = worker_.context.allocate_tensor({batch_.input_count * (bag_count_ + 1)}, DType::int32,
                                              device_);
    ComputeInputSplits op{.bag_starts = bag_starts_.data<std::int64_t>(),
                          .bag_count = bag_count_,
                          .splits = splits_.mutable_data<std::int32_t>(),
                          .invalid_index = backend.get_invalid_index()};
    for (; op.first_input < batch_.input_count;
         op.first_input += ComputeInputSplits::kMaxInputCount) {
      const int input_count =
          std::min(ComputeInputSplits::kMaxInputCount, batch_.input_count - op.first_input);
      const std::int64_t* first_ids = &first_ids_[op.first_input];
      for (int i = 0; i < input_count; ++i)
        op.id_counts[i] = static_cast<std::int32_t>(first_ids[i + 1] - first_ids[i]);
      backend.for_each_element(op, input_count, bag_count_ + 1);
    }
    if (device_.is_cuda() && worker_.get_direct_engine(request_.table_indices, device_) != nullptr)
      return worker_.planner.defer_gpu_check();
    worker_.planner.throw_if_invalid_id(worker_.context, device_);
  }

  const TrainingContext& worker_;
  const FeatureLookup& request_;
  const FeatureBatch& batch_;
  Device device_;
  std::int64_t id_count_;
  std::int64_t bag_count_ = 0;            // Of each input.
  PooledVector<std::int64_t> first_ids_;  // Of each input, followed by `id_count_`.
  Tensor ids_;
  Tensor bag_starts_;
  Tensor splits_;
};

/// Directs the results of `parts` to adjacent columns of one matrix.
JoinedResult join_results(const TrainingContext& worker, const FeatureLookup& request,
                          const BatchSplitter& splitter, std::span<LookupPart> parts) {
  JoinedResult result{.id_count = request.batch.ids.numel(),
                      .offsets = worker.context.make_vector<JoinedResult::PartOffsets>()};
  const auto get_dim = [&](std::size_t i) {
    return worker.catalog.get_options(parts[i].table_index).dim;
  };
  std::int64_t column_count = 0;
  result.offsets.reserve(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    result.offsets.push_back({column_count, splitter.get_first_id(i)});
    column_count += get_dim(i);
  }
  result.matrix = worker.context.allocate_tensor({splitter.get_bag_count(), column_count},
                                                 request.options.dtype, request.batch.ids.device());
  for (std::size_t i = 0; i < parts.size(); ++i)
    parts[i].output = slice_columns(result.matrix, result.offsets[i].first_column, get_dim(i));
  return result;
}

}  // namespace

std::shared_ptr<LookupState> start_feature_lookup(const TrainingContext& worker,
                                                  LookupExecutor& executor,
                                                  const FeatureLookup& request) {
  if (request.features.empty()) throw_error("a lookup of features requires at least one feature");
  auto parts = worker.context.make_vector<LookupPart>();
  std::optional<JoinedResult> joined;
  try {
    const BatchSplitter splitter(worker, request);
    parts.reserve(request.features.size());
    for (std::size_t i = 0; i < request.features.size(); ++i)
      parts.push_back(splitter.make_part(i));
    if (request.is_pooled) joined.emplace(join_results(worker, request, splitter, parts));
  } catch (const Error&) {
    return executor.start_rejected_lookup(request.table_indices);
  }
  auto lookup = executor.start_lookup(parts);
  lookup->joined = std::move(joined);
  return lookup;
}

}  // namespace gradshard::detail
