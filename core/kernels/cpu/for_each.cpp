#include "core/kernels/cpu/kernels.h"

namespace gradshard::detail::cpu {
namespace {

// `body` is passed by value, so that the compiler knows that no store aliases it.
template <class Body>
[[gnu::flatten]] void run_row_range(const Body body, std::int64_t begin, std::int64_t end,
                                    std::int64_t column_count) {
  if (column_count == 1) {
    for (std::int64_t row = begin; row < end; ++row) bind_row(body, row)(0);
    return;
  }
  for (std::int64_t row = begin; row < end; ++row) {
    const auto visit = bind_row(body, row);
    for (std::int64_t column = 0; column < column_count; ++column) visit(column);
  }
}

}  // namespace

void for_each_element(const CpuKernelContext& context, const ElementOp& op, std::int64_t row_count,
                      std::int64_t column_count) {
  if (column_count == 0) return;
  const auto* search = std::get_if<FindKeys>(&op);
  const std::int64_t element_count =
      search != nullptr ? search->key_count : row_count * column_count;
  context.thread_pool.for_each_range(
      row_count, element_count * 8, [&](std::int64_t begin, std::int64_t end) {
        const auto loop = [=](const auto& body) { run_row_range(body, begin, end, column_count); };
        std::visit([&](const auto& alternative) { dispatch_body(alternative, loop); }, op);
      });
}

}  // namespace gradshard::detail::cpu
