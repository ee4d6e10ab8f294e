#include "core/base/dtypes.h"
#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/sum.cuh"

namespace gradshard::detail::gpu {
namespace {

template <class Variant>
__global__ void __launch_bounds__(Variant::kMaxBlockThreadCount,
                                  get_min_block_count(Variant::kIsAligned ? 80 : 128,
                                                      Variant::kMaxBlockThreadCount))
    merge_rows(const __grid_constant__ SumBatch<MergeKernelArgs> batch) {
  const SubGrid grid = batch.locate_block();
  const auto& [args, arrival_counts] = batch.args_list[grid.args_index];
  auto* out = static_cast<Variant::Value*>(args.out);
  for_each_row<Variant>(
      args.input, arrival_counts, grid, [](std::uint32_t row) { return std::int64_t{row}; },
      [&, &input = args.input](const auto& group, std::int64_t row, const TermList& list) {
        if (list.count > 0) Variant::store_sum(input, group, list, out + row * input.dim);
      });
}

template <class T>
auto* choose_function(const MergeKernelArgs& args) {
  using enum InputKind;
  const SegmentSumInput& input = args.input;
  const bool is_block = needs_block_groups(input);
  if constexpr (std::is_same_v<T, float>) {
    const InputKind kind = choose_input_kind(input);
    if (kind != general && has_aligned_quads(args.out, DType::float32, input.dim, input.dim)) {
      if (is_block) return merge_rows<SumVariant<T, aligned, true>>;
      return kind == plain ? merge_rows<SumVariant<T, plain, false>>
                           : merge_rows<SumVariant<T, aligned, false>>;
    }
  }
  return is_block ? merge_rows<SumVariant<T, general, true>>
                  : merge_rows<SumVariant<T, general, false>>;
}

}  // namespace

void launch_merge(std::span<const MergeKernelArgs> args_list, DType dtype,
                  const Tensor& arrival_counts, Stream stream) {
  dispatch_value_type(dtype, [&](auto zero) {
    launch_sums(args_list, choose_function<decltype(zero)>, arrival_counts, stream);
  });
}

}  // namespace gradshard::detail::gpu
