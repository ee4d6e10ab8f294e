#pragma once

#include <gradshard/table_options.h>

#include <string>
#include <string_view>

#include "core/kernels/indices.h"

namespace gradshard::detail {

inline Padding get_padding(const TableOptions& options) {
  return {options.padding_id.has_value(), options.padding_id.value_or(0)};
}

/// For example, "rowwise_adagrad".
const char* get_optimizer_name(const Optimizer& optimizer);
double get_optimizer_learning_rate(const Optimizer& optimizer);

/// Returns canonical JSON: equal options produce equal text. The device index is omitted.
std::string serialize_table_options(const TableOptions& options);
TableOptions parse_table_options(std::string_view spec);
/// Throws InvalidArgument unless `existing` equals `requested`, ignoring the device.
void check_same_options(const TableOptions& existing, TableOptions requested);

}  // namespace gradshard::detail
