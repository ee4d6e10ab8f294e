#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/launch.cuh"

namespace gradshard::detail::gpu {
namespace {

template <class Op>
__global__ void for_each_element(const __grid_constant__ Op op, std::int64_t element_count,
                                 std::int64_t column_count) {
  dispatch_body(op, [=](const auto& body) {
    for (std::int64_t element = get_grid_thread_index(); element < element_count;
         element += get_grid_thread_count()) {
      bind_row(body, element / column_count)(element % column_count);
    }
  });
}

}  // namespace

void launch_for_each(const ElementOp& op, std::int64_t row_count, std::int64_t column_count,
                     Stream stream) {
  const std::int64_t element_count = row_count * column_count;
  std::visit(
      [&]<class Op>(const Op& body) {
        constexpr std::int64_t kMaxThreadCount = 1 << 22;
        const auto kernel = make_kernel(for_each_element<Op>);
        kernel.launch(kernel.count_blocks(std::min(element_count, kMaxThreadCount)), stream, body,
                      element_count, column_count);
      },
      op);
}

}  // namespace gradshard::detail::gpu
