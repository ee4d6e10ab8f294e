#pragma once

#include <gradshard/table_options.h>

#include <algorithm>
#include <cstdint>

#include "core/base/throw_error.h"

namespace gradshard::detail {

/// What a load writes to a table.
struct LoadExtent {
  std::int64_t row_count = 0;
  bool has_optimizer_state = false;
};

/// What failed loads may have written to a table. The table is unusable until a successful load has
/// overwritten all of that.
struct PartialLoadState {
  void begin_load(const LoadExtent& extent) {
    written = {std::max(written.row_count, extent.row_count),
               written.has_optimizer_state || extent.has_optimizer_state};
  }
  void finish_load(const LoadExtent& extent) {
    const bool covers_state = extent.has_optimizer_state || !written.has_optimizer_state;
    if (extent.row_count >= written.row_count && covers_state) written = {};
  }

  bool is_fully_loaded() const { return written.row_count == 0; }
  void check_fully_loaded(const TableOptions& table) const {
    if (is_fully_loaded()) return;
    throw_error(
        "table '{}' is partially loaded because a previous load failed; load a valid checkpoint "
        "that contains this table before using it",
        table.name);
  }

  LoadExtent written = {};
};

}  // namespace gradshard::detail
