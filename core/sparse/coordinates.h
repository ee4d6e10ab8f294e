#pragma once

#include <gradshard/coo_tensor.h>

#include "core/embedding/row_plan.h"
#include "core/tensor/context.h"

// Primitives of the COO operations. They require a `StreamScope`. An entry's key is its row-major
// offset in the sparse dimensions.

namespace gradshard::detail {

/// Creates tensors without validation, for indices that are known to be valid.
struct UncheckedFactory {
  /// `indices` are contiguous, and have no writable alias.
  static CooTensor make_coalesced(const Tensor& indices, Tensor values, const Shape& shape);
  /// Only for printing or index checks, because the values may be half precision.
  static CooTensor make_coo_view(const SelectedRows& rows);
};

/// A coalesced tensor as ascending int64 keys and contiguous values.
struct CoalescedEntries {
  Tensor keys;
  Tensor values;
};

inline Shape get_sparse_shape(const CooTensor& tensor) {
  return tensor.shape().first(tensor.sparse_dim());
}

/// Throws if an index of `tensor` is outside its shape, naming the entry, the axis and the value.
void check_indices(Context& context, const CooTensor& tensor);

/// Both validate the indices like `check_indices`.
Tensor compute_keys(Context& context, const CooTensor& tensor);
void write_keys(Context& context, const CooTensor& tensor, std::int64_t* keys);
/// Returns the coordinates of `keys` in the shape `sizes`, as `dtype`.
Tensor unflatten_keys(Context& context, const Tensor& keys, const Shape& sizes, DType dtype);

/// See LocateElements.
Tensor locate_elements(Context& context, const Tensor& keys, std::int64_t block_size,
                       const Shape& shape, const Shape& strides);

/// Plans the ids and counts the distinct rows. Throws if an id is out of range.
RowPlan plan_rows(Context& context, const PlanInput& input);

/// Sorts `keys`, which are below `key_limit`, and sums the values of equal keys.
CoalescedEntries merge_entries(Context& context, const Tensor& keys, std::int64_t key_limit,
                               const Tensor& values);
/// Shares the values of a `tensor` that is already coalesced.
CoalescedEntries coalesce_entries(Context& context, const CooTensor& tensor);
/// The result has the shape and sparse dimensions of `prototype`.
CooTensor make_coalesced_coo(Context& context, const CoalescedEntries& entries,
                             const CooTensor& prototype, DType index_type);

/// Returns `matrix[rows[i]][columns[i]]` for each of the contiguous `columns`.
Tensor gather_matrix_elements(Context& context, const Tensor& matrix, IndexArray rows,
                              const Tensor& columns);
/// The inverse, into a matrix of zeros. The coordinates must be distinct.
Tensor scatter_matrix_elements(Context& context, const Tensor& elements, IndexArray rows,
                               const Tensor& columns, const Shape& shape);

}  // namespace gradshard::detail
