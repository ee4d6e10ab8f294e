#include "worker/checkpoint/load_targets.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

namespace gradshard::detail {
namespace {

/// Returns an object without nesting, whose keys are JSON pointers.
nlohmann::json get_training_settings(const TableOptions& options) {
  auto json = nlohmann::json::parse(serialize_table_options(options));
  for (const char* name : {"rows", "device"}) json.erase(name);
  json["optimizer"].erase("lr");  // A load restores it.
  if (options.hashed) {
    json["hashed"].erase("memory_limit");
  } else {
    json.erase("init");
    if (options.dtype == DType::float32) json.erase("seed");  // Otherwise it seeds the rounding.
  }
  json["wire"] = to_string(options.wire);
  return json.flatten();
}

}  // namespace

CheckpointRequest make_load_request(Manifest manifest, const LoadOptions& options,
                                    const Catalog& catalog, Loaded& loaded) {
  CheckpointRequest request{.manifest = std::move(manifest), .weights_only = options.weights_only};
  const std::vector<SavedTable>& tables = request.manifest.tables;
  std::map<std::string_view, int> saved_indices;
  for (int i = 0; i < std::ssize(tables); ++i) saved_indices.emplace(tables[i].options.name, i);

  const auto add_missing_table = [&](const std::string& name) {
    if (options.strict) request.manifest.throw_missing_table(name);
    loaded.missing_tables.push_back(name);
  };
  std::vector<int>& targets = request.target_indices;
  targets.assign(tables.size(),
                 options.tables ? CheckpointRequest::kSkippedTable : CheckpointRequest::kNewTable);
  for (const std::string& name : options.tables.value_or(std::vector<std::string>())) {
    if (saved_indices.contains(name)) {
      targets[saved_indices.at(name)] = CheckpointRequest::kNewTable;
    } else {
      add_missing_table(name);
    }
  }
  for (int i = 0; i < catalog.get_table_count(); ++i) {
    const std::string& name = catalog.get_options(i).name;
    const auto saved = saved_indices.find(name);
    if (saved == saved_indices.end() && !options.tables) add_missing_table(name);
    if (saved != saved_indices.end() && request.is_selected(saved->second))
      targets[saved->second] = i;
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (!request.is_selected(i)) loaded.skipped_tables.push_back(tables[i].options.name);
    if (targets[i] >= 0) request.check_compatibility(i, catalog.get_options(targets[i]));
    if (targets[i] == CheckpointRequest::kNewTable && !tables[i].options.hashed)
      request.creates_on_gpu = options.device.is_cuda();
  }
  return request;
}

std::vector<std::string> list_different_settings(const TableOptions& saved,
                                                 const TableOptions& target) {
  const nlohmann::json saved_settings = get_training_settings(saved);
  const nlohmann::json target_settings = get_training_settings(target);
  nlohmann::json all_settings = saved_settings;
  all_settings.update(target_settings);
  std::vector<std::string> differences;
  for (const auto& setting : all_settings.items()) {
    const auto format_value = [&](const nlohmann::json& settings) -> std::string {
      return settings.contains(setting.key()) ? settings[setting.key()].dump() : "not set";
    };
    if (format_value(saved_settings) == format_value(target_settings)) continue;
    std::string name = setting.key().substr(1);
    std::ranges::replace(name, '/', '.');
    differences.push_back(fmt::format("{} is {} (saved: {})", name, format_value(target_settings),
                                      format_value(saved_settings)));
  }
  return differences;
}

}  // namespace gradshard::detail
