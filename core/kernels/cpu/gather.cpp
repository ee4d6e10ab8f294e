#include "core/kernels/cpu/half_rows.h"
#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/rows.h"

namespace gradshard::detail::cpu {
namespace {

template <class T, class Dim>
void gather_range(InstructionSet isa, const GatherKernelArgs args, Dim dim, std::int64_t begin,
                  std::int64_t end, InvalidIndex& invalid_index) {
  const auto row_bytes = static_cast<std::int64_t>(dim * sizeof(T));
  const auto get_row = [&](std::int64_t id) {
    return args.matrix + args.placement.get_slot(id) * args.stride;
  };
  const auto get_address = [&](std::int64_t position) {
    const std::int64_t id = args.ids[position];
    return is_index_in_range(id, args.row_count) ? get_row(id) : args.matrix;
  };
  auto* output = static_cast<float*>(args.out);
  const RowWriter writer(output, args.id_count, dim * sizeof(float));
  auto* float32_row =
      static_cast<float*>(get_thread_scratch(ScratchPurpose::float32_row, dim * sizeof(float)));
  const auto write_row = [&](float* out, const T* row) {
    if constexpr (std::is_same_v<T, float>) {
      writer.write_row(out, row, dim);
    } else {
      widen_row(isa, row, dim, writer.is_streaming() ? float32_row : out);
      if (writer.is_streaming()) writer.write_row(out, float32_row, dim);
    }
  };
  const std::int64_t distance = get_prefetch_distance(row_bytes);
  for (std::int64_t i = begin; i < std::min(begin + distance, end); ++i)
    prefetch_bytes(get_address(i), row_bytes);
  for (std::int64_t i = begin; i < end; ++i) {
    prefetch_pages<8>(i + distance, end, row_bytes, get_address);
    if (i + distance < end) prefetch_bytes(get_address(i + distance), row_bytes);
    const std::int64_t id = args.ids[i];
    if (args.ids_copy != nullptr) args.ids_copy[i] = id;
    if (is_index_in_range(id, args.row_count)) [[likely]] {
      write_row(output + i * dim, reinterpret_cast<const T*>(get_row(id)));
    } else {
      if (!args.allows_no_row) invalid_index.report_index(args.table_index, i, id);
      std::memset(output + i * dim, 0, dim * sizeof(float));
    }
  }
}

}  // namespace

void gather_rows(const CpuKernelContext& context, const GatherKernelArgs& args,
                 InvalidIndex& invalid_index) {
  const std::int64_t moved_bytes = estimate_row_bytes(args.id_count, args.dim * 4);
  context.thread_pool.for_each_range(
      args.id_count, moved_bytes, [&](std::int64_t begin, std::int64_t end) {
        dispatch_weight_type(args.dtype, [&]<class T>(T) {
          dispatch_dim<float>(context.isa, args.dim, [&](auto dim) {
            gather_range<T>(context.isa, args, dim, begin, end, invalid_index);
          });
        });
      });
}

}  // namespace gradshard::detail::cpu
