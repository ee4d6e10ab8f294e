#pragma once

#include <gradshard/table_options.h>

#include <string>

namespace gradshard::detail {

/// The limit of `admit_after` and `evict_after`, so that a key's counts fit 32 bits.
inline constexpr std::int32_t kMaxHashedStepCount = 1 << 30;

/// `object_kind` starts the error message, for example "a table".
void check_name(const char* object_kind, const std::string& name, std::size_t min_bytes);

/// Throws InvalidArgument, naming the table and the option.
void check_table_options(const TableOptions& options);
void check_learning_rate(const TableOptions& options, double lr);
/// For access to `beta1`. Throws InvalidArgument for another optimizer.
const Adam& get_adam(const TableOptions& options);
void check_beta1(const TableOptions& options, double beta1);

}  // namespace gradshard::detail
