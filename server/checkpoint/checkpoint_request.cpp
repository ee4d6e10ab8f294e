#include "server/checkpoint/checkpoint_request.h"

#include <algorithm>

#include "server/protocol/checked_json.h"
#include "server/protocol/encoding.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {

using Json = nlohmann::json;

// A path need not be UTF-8, so it is outside the JSON. The keys are stored in logs.
std::string CheckpointRequest::encode() const {
  // Every worker sends it, so it has nothing for each worker.
  Manifest common{manifest.directory, manifest.data_directory, manifest.step, manifest.tables,
                  manifest.files};
  for (SavedTable& table : common.tables) table.learning_rates.resize(1);
  const Json options{{"target_indices", target_indices},
                     {"weights_only", weights_only},
                     {"verify_only", verify_only},
                     {"is_verified", is_verified},
                     {"creates_on_gpu", creates_on_gpu}};
  return encode_string_list({manifest.directory, common.serialize_json(), options.dump()});
}

CheckpointRequest CheckpointRequest::decode(std::string_view payload) {
  const std::vector<std::string> items = decode_string_list(payload, 3);
  CheckpointRequest request{Manifest::parse(items[0], items[1])};
  decode_checked_json(items[2], [&](const Json& json) {
    json.at("target_indices").get_to(request.target_indices);
    json.at("weights_only").get_to(request.weights_only);
    json.at("verify_only").get_to(request.verify_only);
    json.at("is_verified").get_to(request.is_verified);
    json.at("creates_on_gpu").get_to(request.creates_on_gpu);
  });
  return request;
}

bool CheckpointRequest::has_new_tables() const {
  return std::ranges::contains(target_indices, kNewTable);
}

TableOptions CheckpointRequest::get_new_table_options(std::size_t saved_index) const {
  TableOptions options = manifest.tables[saved_index].options;
  options.device = creates_on_gpu && !options.hashed ? Device::cuda() : Device::cpu();
  return options;
}

LoadExtent CheckpointRequest::get_extent(std::size_t saved_index) const {
  const SavedTable& saved = manifest.tables[saved_index];
  // A hashed table has 0 rows, which would mean that nothing is written.
  return {std::max<std::int64_t>(1, saved.options.rows), !weights_only && !saved.is_imported};
}

void CheckpointRequest::check_compatibility(std::size_t saved_index,
                                            const TableOptions& target) const {
  const auto require = [&](bool is_compatible, const char* option, const auto& saved_value,
                           const auto& target_value) {
    if (is_compatible) return;
    throw_error("{}: table '{}' was saved with {} {}, but the cluster's has {}",
                manifest.get_path().string(), target.name, option, saved_value, target_value);
  };
  const auto get_kind = [](const TableOptions& table) { return table.hashed ? "hashed" : "dense"; };
  const TableOptions& saved = manifest.tables[saved_index].options;
  require(saved.dim == target.dim, "dim", saved.dim, target.dim);
  require(std::string_view(get_kind(saved)) == get_kind(target), "kind", get_kind(saved),
          get_kind(target));
  const bool ignores_state = !get_extent(saved_index).has_optimizer_state;
  require(ignores_state || saved.dtype == target.dtype, "dtype", to_string(saved.dtype),
          to_string(target.dtype));
  require(saved.rows <= target.rows, "rows", saved.rows, target.rows);
  require(ignores_state || saved.optimizer.index() == target.optimizer.index(), "optimizer",
          get_optimizer_name(saved.optimizer), get_optimizer_name(target.optimizer));
}

std::string SaveResult::encode() const {
  return Json::array({file.byte_count, file.checksum, step_counts, row_counts}).dump();
}

SaveResult SaveResult::decode(std::string_view payload) {
  return decode_checked_json(payload, [](const Json& json) {
    return SaveResult{{json.at(0), json.at(1)}, json.at(2), json.at(3)};
  });
}

void SaveResult::add_to_manifest(Manifest& manifest, int shard_index) const {
  manifest.files[shard_index] = file;
  for (std::size_t i = 0; SavedTable& table : manifest.tables) {
    table.step_count = step_counts.at(i);
    if (!table.key_counts.empty()) table.key_counts[shard_index] = row_counts.at(i);
    ++i;
  }
}

}  // namespace gradshard::detail
