#include <gradshard/coo_tensor.h>
#include <gradshard/selected_rows.h>

#include "core/base/dtypes.h"
#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"

namespace gradshard {

using detail::throw_error;

SelectedRows::SelectedRows(Tensor rows, Tensor values, std::int64_t height)
    : rows_(std::move(rows)), values_(std::move(values)), height_(height) {
  if (height < 0) throw_error("SelectedRows: height must be non-negative, not {}", height);
  if (rows_.rank() != 1 || !detail::is_index_type(rows_.dtype())) {
    throw_error("SelectedRows: rows must be an int32 or int64 vector, not {} {}",
                to_string(rows_.dtype()), to_string(rows_.shape()));
  }
  if (values_.rank() != 2 || values_.size(0) != size()) {
    throw_error("SelectedRows: {0} rows need values of shape ({0}, dim), not {1}", size(),
                to_string(values_.shape()));
  }
  if (!detail::is_half_type(values_.dtype())) detail::check_numeric_dtype("SelectedRows", values_);
  if (rows_.device() != values_.device()) {
    throw_error("SelectedRows: the rows are on {} and the values on {}", to_string(rows_.device()),
                to_string(values_.device()));
  }
}

SelectedRows SelectedRows::merge(const RunOptions& options) const {
  const detail::StreamScope scope(options);
  detail::Context& context = scope.get_context();
  const auto [rows, sums] = merge_entries(context, rows_, height_, values_);
  return {unflatten_keys(context, rows, {height_}, rows_.dtype())[0],
          context.convert_dtype(sums, values_.dtype()), height_};
}

CooTensor SelectedRows::to_coo() const {
  return {rows_.strided({1, size()}, {0, rows_.strides()[0]}), values_, {height_, dim()}};
}

CooTensor detail::UncheckedFactory::make_coo_view(const SelectedRows& rows) {
  const Tensor placeholder = rows.rows().strided(rows.values().shape(), {0, 0});
  CooTensor view = SelectedRows(rows.rows(), placeholder, rows.height()).to_coo();
  view.values_ = rows.values();
  return view;
}

SelectedRows SelectedRows::to(Device device, Stream stream) const {
  return {rows_.to(device, stream), values_.to(device, stream), height_};
}

}  // namespace gradshard
