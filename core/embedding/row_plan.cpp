#include "core/embedding/row_plan.h"

#include <algorithm>

#include "core/base/dtypes.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

void check_id_count(std::int64_t id_count) {
  if (id_count > kMaxIdCount)
    throw_error("too many ids in one call: got {}, expected at most {}", id_count, kMaxIdCount);
}

std::uint32_t* get_words(const Tensor& tensor) {
  return static_cast<std::uint32_t*>(tensor.mutable_raw());
}

std::int64_t count_plan_words(const PlanInput& input) {
  return input.ids.numel() *
             (2 + (input.needs_inverse_index ? 1 : 0) + (input.splits.numel() > 0 ? 1 : 0)) +
         1;
}

}  // namespace

Device get_sort_device(std::span<const PlanInput> inputs, Device device) {
  return std::ranges::any_of(inputs, &PlanInput::is_hashed) ? Device::cpu() : device;
}

void check_id_list(const Tensor& ids) {
  if (!is_index_type(ids.dtype()) && ids.numel() > 0) {
    throw_error("ids must be int32 or int64, not {}", to_string(ids.dtype()));
  }
  check_id_count(ids.numel());
}

PooledVector<RowPlan> make_plans(Context& context, std::span<const PlanInput> inputs, Device device,
                                 RowCountMode row_count_mode) {
  std::int64_t total_id_count = 0;
  std::int64_t total_bound_count = 0;
  std::int64_t total_word_count = 0;
  for (const PlanInput& input : inputs) {
    check_id_list(input.ids);
    total_id_count += input.ids.numel();
    total_bound_count += input.placement.get_shard_count() + 1;
    total_word_count += count_plan_words(input);
  }
  check_id_count(total_id_count);

  // The status and all bounds come first, so that one copy transfers them to the host.
  constexpr std::int64_t kStatusWordCount = sizeof(PlanStatus) / 4;
  const std::int64_t header_word_count = kStatusWordCount + total_bound_count;
  const Device sort_device = get_sort_device(inputs, device);
  const Tensor storage =
      context.allocate_tensor({header_word_count + total_word_count}, DType::int32, sort_device);
  const Tensor rows = context.allocate_tensor({total_id_count}, DType::int64, sort_device);
  std::uint32_t* next_bounds = get_words(storage) + kStatusWordCount;
  std::uint32_t* next_word = next_bounds + total_bound_count;
  const auto allocate_words = [&](std::int64_t word_count) {
    return std::exchange(next_word, next_word + word_count);
  };

  auto contiguous_inputs = context.make_vector<Tensor>();
  const auto retain_contiguous = [&](const Tensor& array) {
    return contiguous_inputs.emplace_back(context.make_contiguous(array, sort_device));
  };
  auto args_list = context.make_vector<PlanKernelArgs>();
  auto* next_row = rows.mutable_data<std::int64_t>();
  for (const PlanInput& input : inputs) {
    const auto id_count = static_cast<std::uint32_t>(input.ids.numel());
    const bool has_bags = input.splits.numel() > 0;
    args_list.push_back(
        {.ids = make_index_array(retain_contiguous(input.ids)),
         .id_count = id_count,
         .row_count = input.row_count,
         .placement = input.placement,
         .table_index = input.table_index,
         .skips_no_row = input.skips_no_row,
         .is_hashed = input.is_hashed,
         .splits = has_bags ? retain_contiguous(input.splits).data<std::int32_t>() : nullptr,
         .bag_count = static_cast<std::uint32_t>(has_bags ? input.splits.numel() - 1 : 0),
         .rows = std::exchange(next_row, next_row + id_count),
         .order = allocate_words(id_count),
         .starts = allocate_words(id_count + 1),
         .bounds = std::exchange(next_bounds, next_bounds + input.placement.get_shard_count() + 1),
         .inverse =
             input.needs_inverse_index ? reinterpret_cast<int*>(allocate_words(id_count)) : nullptr,
         .bags = has_bags ? allocate_words(id_count) : nullptr});
  }
  context.get_backend(sort_device)
      .build_plans(args_list, static_cast<PlanStatus*>(storage.mutable_raw()));

  const Tensor device_storage = context.make_contiguous(storage, device);
  const Tensor device_rows = context.make_contiguous(rows, device);
  const auto to_device_address = [&](const void* words) -> const std::uint32_t* {
    if (words == nullptr) return nullptr;
    return get_words(device_storage) +
           (static_cast<const std::uint32_t*>(words) - get_words(storage));
  };
  const bool is_counted = row_count_mode == RowCountMode::on_host;
  const Tensor header =
      is_counted ? context.make_contiguous(storage.slice(0, header_word_count), Device::cpu())
                 : Tensor();
  auto plans = context.make_vector<RowPlan>();
  for (const PlanKernelArgs& args : args_list) {
    const int shard_count = args.placement.get_shard_count();
    RowPlan& plan = plans.emplace_back();
    std::int64_t row_count = args.id_count;
    if (is_counted) {
      const std::int64_t first = args.bounds - get_words(storage);
      plan.bounds = header.slice(first, first + shard_count + 1);
      plan.has_invalid_id = static_cast<const PlanStatus*>(header.raw())->invalid_id.exists();
      row_count = plan.bounds.data<std::int32_t>()[shard_count];
    } else {
      plan.status = static_cast<const PlanStatus*>(device_storage.raw());
    }
    const std::int64_t first_row = args.rows - rows.data<std::int64_t>();
    plan.rows = device_rows.slice(first_row, first_row + row_count);
    plan.segments = {device_rows.data<std::int64_t>() + first_row, to_device_address(args.order),
                     to_device_address(args.starts), to_device_address(args.bounds + shard_count),
                     args.id_count};
    if (!args.is_hashed)
      plan.segments.capacity = std::min<std::int64_t>(args.id_count, args.row_count);
    plan.inverse = {to_device_address(args.inverse), false};
    plan.bags = to_device_address(args.bags);
    plan.storage = device_storage;
  }
  return plans;
}

SegmentSumInput make_segment_sum_input(Segments segments, const SumInput& input,
                                       const std::uint32_t* bags) {
  const auto get_factors = [](const Tensor& factors) {
    return factors.numel() > 0 ? factors.data<float>() : nullptr;
  };
  const std::uint32_t* positions = bags != nullptr ? std::exchange(segments.order, bags) : nullptr;
  return {.segments = segments,
          .values = input.matrix.raw(),
          .stride = input.matrix.strides()[0],
          .dim = input.matrix.size(1),
          .positions = positions,
          .weights = get_factors(input.weights),
          .divisors = get_factors(input.divisors),
          .dtype = input.matrix.dtype(),
          .row_count = input.matrix.size(0)};
}

Tensor ensure_contiguous_rows(Context& context, const Tensor& matrix, Device device) {
  const bool is_readable = matrix.size(1) <= 1 || matrix.strides()[1] == 1;
  return matrix.device() == device && is_readable ? matrix
                                                  : context.make_contiguous(matrix, device);
}

GatherKernelArgs make_gather_args(IndexArray positions, const Tensor& matrix, const Tensor& out) {
  return {.ids = positions,
          .id_count = static_cast<std::uint32_t>(out.numel() / matrix.size(1)),
          .row_count = matrix.size(0),
          .placement = {},
          .matrix = matrix.data<float>(),
          .stride = matrix.size(1),
          .dim = matrix.size(1),
          .out = out.mutable_data<float>()};
}

PooledVector<Tensor> sum_segments(Context& context, std::span<const RowPlan> plans,
                                  std::span<const SumInput> inputs) {
  auto sums = context.make_vector<Tensor>();
  if (plans.empty()) return sums;
  const Device device = plans.front().get_device();
  const DType input_dtype = inputs.front().matrix.dtype();
  const DType dtype = is_half_type(input_dtype) ? DType::float32 : input_dtype;
  auto matrices = context.make_vector<Tensor>();
  auto args_list = context.make_vector<MergeKernelArgs>();
  for (std::size_t i = 0; i < plans.size(); ++i) {
    SumInput input = inputs[i];
    input.matrix = matrices.emplace_back(ensure_contiguous_rows(context, input.matrix, device));
    sums.push_back(
        context.allocate_tensor({plans[i].rows.numel(), input.matrix.size(1)}, dtype, device));
    const bool is_unchecked_push = input.step_state != nullptr;
    if (sums.back().numel() == 0 && !is_unchecked_push) continue;
    args_list.push_back({make_segment_sum_input(plans[i].segments, input, plans[i].bags),
                         sums.back().mutable_raw()});
    if (is_unchecked_push) args_list.back().push = {plans[i].status, input.step_state};
  }
  context.get_backend(device).merge_rows(args_list, dtype);
  return sums;
}

}  // namespace gradshard::detail
