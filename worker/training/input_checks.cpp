#include "worker/training/input_checks.h"

#include "core/embedding/row_plan.h"

namespace gradshard::detail {

void throw_table_error(const CatalogEntry& table, std::string_view message) {
  throw_error("table '{}': {}", table.options.name, message);
}

void throw_invalid_id(const Catalog& catalog, const InvalidIndex& id,
                      std::string_view consequence) {
  switch (static_cast<BagError>(id.get_label())) {
    case BagError::nonzero_first_offset:
      throw_error("offsets must start with 0, not {}{}", id.value, consequence);
    case BagError::invalid_length:
      throw_error(
          "the offsets or lengths give bag {} a length of {}, which is negative or exceeds the "
          "number of ids{}",
          id.get_position(), id.value, consequence);
    case BagError::mismatched_id_count:
      throw_error(
          "the offsets or lengths give input {} a total of {} ids, which is not its number of "
          "ids{}",
          id.get_position(), id.value, consequence);
  }
  const CatalogEntry& table = catalog.get_entry(id.get_label());
  throw_table_error(table, fmt::format("id {} at position {} is outside its {} rows{}", id.value,
                                       id.get_position(), table.options.rows, consequence));
}

void check_ids(const CatalogEntry& table, const Tensor& ids) {
  table.check_fully_loaded();
  run_with_table_context(table, [&] { check_id_list(ids); });
}

void check_rows(const CatalogEntry& table, const char* parameter, const Tensor& tensor,
                std::int64_t row_count) {
  check_matrix(table, parameter, tensor, row_count, table.options.dim);
}

void check_matrix(const CatalogEntry& table, const char* parameter, const Tensor& tensor,
                  std::int64_t row_count, std::int64_t dim) {
  table.check_fully_loaded();
  if (row_count == 0 && tensor.numel() == 0) return;
  if (!is_weight_type(tensor.dtype()))
    throw_table_error(table, fmt::format("{} must be float32, float16 or bfloat16, not {}",
                                         parameter, to_string(tensor.dtype())));
  const bool has_row_axis = tensor.rank() <= 1 || tensor.size(tensor.rank() - 1) == dim;
  if (!has_row_axis || tensor.numel() % dim != 0 || tensor.numel() / dim != row_count)
    throw_table_error(table, fmt::format("{} must have shape ({}, {}), not {}", parameter,
                                         row_count, dim, to_string(tensor.shape())));
}

void check_sparse_shape(const CatalogEntry& table, const char* parameter, const Shape& shape) {
  const TableOptions& options = table.options;
  const Shape expected{options.hashed && shape.rank() > 0 ? shape[0] : options.rows, options.dim};
  if (shape == expected) return;
  throw_table_error(table, fmt::format("{} must have shape {}, not {}", parameter,
                                       to_string(expected), to_string(shape)));
}

Tensor reshape_to_matrix(Context& context, const Tensor& rows, std::int64_t dim) {
  if (rows.numel() == 0) return context.allocate_tensor({0, dim}, DType::float32, rows.device());
  if (rows.rank() == 2) return rows;
  return context.make_contiguous(rows, rows.device()).reshape({rows.numel() / dim, dim});
}

}  // namespace gradshard::detail
