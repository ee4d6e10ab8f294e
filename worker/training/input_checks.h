#pragma once

#include <gradshard/error.h>

#include <string_view>

#include "core/tensor/context.h"
#include "worker/client/catalog.h"

// Checks of what a user passes for a table. They throw an InvalidArgument that names the table.
// `parameter` names the tensor.

namespace gradshard::detail {

[[noreturn]] void throw_table_error(const CatalogEntry& table, std::string_view message);

/// Throws the error of an id or bag that a kernel has reported, followed by `consequence`.
[[noreturn]] void throw_invalid_id(const Catalog& catalog, const InvalidIndex& id,
                                   std::string_view consequence = {});

/// Runs `body`, and prefixes the table's name to an InvalidArgument that it throws.
template <class Body>
auto run_with_table_context(const CatalogEntry& table, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    throw_table_error(table, error.what());
  }
}

// These two also throw if the table is partially loaded.
void check_ids(const CatalogEntry& table, const Tensor& ids);
/// `tensor` must have a type of weights, and `row_count` rows: in a last axis of `dim`, or flat.
void check_rows(const CatalogEntry& table, const char* parameter, const Tensor& tensor,
                std::int64_t row_count);
/// Likewise, with a positive `dim` that need not be the table's.
void check_matrix(const CatalogEntry& table, const char* parameter, const Tensor& tensor,
                  std::int64_t row_count, std::int64_t dim);

/// A sparse tensor must have the table's shape or, for a hashed table, its dim.
void check_sparse_shape(const CatalogEntry& table, const char* parameter, const Shape& shape);

/// Returns `rows`, which have passed `check_rows`, as a matrix of their dtype.
Tensor reshape_to_matrix(Context& context, const Tensor& rows, std::int64_t dim);

}  // namespace gradshard::detail
