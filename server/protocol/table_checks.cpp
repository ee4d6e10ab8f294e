#include "server/protocol/table_checks.h"

#include <nlohmann/json.hpp>

#include "core/base/half.h"
#include "core/base/throw_error.h"
#include "core/embedding/placement.h"
#include "core/kernels/indices.h"
#include "server/protocol/settings.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

void check_setting(const TableOptions& table, const char* name, double value,
                   const SettingRange& range) {
  const bool is_in_range = value >= range.min_value && value <= range.max_value;  // False for NaN.
  if (!is_in_range)
    throw_error("table '{}': {} must be {}, not {}", table.name, name, range.description, value);
}

void check_settings(const TableOptions& table, const auto& variant) {
  const auto check = [&](const auto&... arguments) { check_setting(table, arguments...); };
  std::visit([&](const auto& settings) { for_each_setting(settings, check); }, variant);
}

void check_count(const TableOptions& table, const char* name, std::int64_t count,
                 std::int64_t max_count) {
  if (count < 1 || count > max_count)
    throw_error("table '{}': {} must be from 1 to {}, not {}", table.name, name, max_count, count);
}

void check_id_options(const TableOptions& table) {
  if (!table.hashed) {
    check_count(table, "rows", table.rows, Placement::kMaxRowCount);
    if (!table.padding_id || is_index_in_range(*table.padding_id, table.rows)) return;
    throw_error("table '{}': padding_id {} is outside its {} rows", table.name, *table.padding_id,
                table.rows);
  }
  if (table.rows != 0)
    throw_error("table '{}': rows must be 0 for a hashed table, not {}", table.name, table.rows);
  if (table.device.is_cuda())
    throw_error("table '{}': device must be cpu, because hashed tables are stored on the host",
                table.name);
  check_count(table, "admit_after", table.hashed->admit_after, kMaxHashedStepCount);
  check_count(table, "evict_after", table.hashed->evict_after.value_or(1), kMaxHashedStepCount);
  check_count(table, "memory_limit", table.hashed->memory_limit.value_or(1), INT64_MAX);
}

void check_dtypes(const TableOptions& table) {
  if (!is_weight_type(table.dtype))
    throw_error("table '{}': dtype must be float32, float16 or bfloat16, not {}", table.name,
                to_string(table.dtype));
  if (table.wire != DType::float32 && table.wire != DType::bfloat16)
    throw_error("table '{}': wire must be float32 or bfloat16, not {}", table.name,
                to_string(table.wire));
  if (table.dtype != DType::float16) return;
  constexpr SettingRange kFloat16Range{"within float16's range of 65504", -65504, 65504};
  constexpr double kMaxStandardDeviations = 6;
  if (const auto* uniform = std::get_if<Uniform>(&table.init))
    check_setting(table, "init", std::max(-uniform->low, uniform->high), kFloat16Range);
  if (const auto* normal = std::get_if<Normal>(&table.init))
    check_setting(table, "init", std::abs(normal->mean) + kMaxStandardDeviations * normal->stddev,
                  kFloat16Range);
}

}  // namespace

void check_name(const char* object_kind, const std::string& name, std::size_t min_bytes) {
  constexpr std::size_t kMaxBytes = 255;
  if (name.size() < min_bytes || name.size() > kMaxBytes)
    throw_error("{}'s name must have {} to {} bytes, not {}", object_kind, min_bytes, kMaxBytes,
                name.size());
  try {
    std::ignore = nlohmann::json(name).dump();
  } catch (const nlohmann::json::type_error& error) {
    throw_error("{}'s name must be UTF-8: {}", object_kind, error.what());
  }
}

void check_table_options(const TableOptions& options) {
  constexpr std::int64_t kMaxDim = 1 << 24;
  check_name("a table", options.name, 1);
  check_id_options(options);
  check_count(options, "dim", options.dim, kMaxDim);
  check_settings(options, options.optimizer);
  check_settings(options, options.init);
  check_dtypes(options);
  check_setting(options, "weight_decay", options.weight_decay, kNonNegative);
  if (options.clip_norm) check_setting(options, "clip_norm", *options.clip_norm, kPositive);
}

void check_learning_rate(const TableOptions& options, double lr) {
  Optimizer optimizer = options.optimizer;
  std::visit([lr](auto& settings) { settings.lr = lr; }, optimizer);
  check_settings(options, optimizer);
}

const Adam& get_adam(const TableOptions& options) {
  if (const auto* adam = std::get_if<Adam>(&options.optimizer)) return *adam;
  throw_error("table '{}': beta1 requires the optimizer adam, not {}", options.name,
              get_optimizer_name(options.optimizer));
}

void check_beta1(const TableOptions& options, double beta1) {
  Adam adam = get_adam(options);
  adam.beta1 = beta1;
  check_settings(options, Optimizer(adam));
}

}  // namespace gradshard::detail
