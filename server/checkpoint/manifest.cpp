#include "server/checkpoint/manifest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/hex.hpp>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/embedding/placement.h"
#include "core/io/checksum.h"
#include "server/protocol/table_checks.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

// Parse with Json: OrderedJson copies members recursively, so deep nesting overflows the stack.
using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

constexpr std::int64_t kBlockBytes = 1 << 20;

/// In every format version, the first line holds the checksum of all later lines.
std::string format_checksum_line(std::string_view body) {
  return fmt::format("{{\"checksum\": \"{:016x}\",\n", compute_checksum(body.data(), body.size()));
}

bool is_hex(std::string_view text, std::size_t digit_count) {
  return text.size() == digit_count &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_depth_within_limit(const Json& json, int max_depth) {
  if (!json.is_structured()) return true;
  return max_depth > 0 && std::ranges::all_of(json, [=](const Json& item) {
           return is_depth_within_limit(item, max_depth - 1);
         });
}

std::int64_t read_integer(const Json& json, const char* name, std::int64_t min_value,
                          std::int64_t max_value) {
  const Json& value = json.at(name);
  if (!value.is_number_unsigned() || value < min_value || value > max_value)
    throw_error("{} must be from {} to {}, not {}", name, min_value, max_value, value.dump());
  return value;
}

SavedTable read_table(const Json& json) {
  SavedTable table = SavedTable::from_options(parse_table_options(json.at("options").dump()));
  table.block_rows = read_integer(json, "block_rows", 1, table.block_rows);
  table.step_count = read_integer(json, "steps", 0, INT64_MAX / 2);
  json.at("learning_rates").get_to(table.learning_rates);
  json.at("imported").get_to(table.is_imported);
  if (table.learning_rates.empty())
    throw_error("table '{}' has no learning rate", table.options.name);
  for (const double learning_rate : table.learning_rates)
    check_learning_rate(table.options, learning_rate);
  if (!table.options.hashed) return table;
  for (const Json& count : json.at("keys"))
    table.key_counts.push_back(read_integer({{"keys", count}}, "keys", 0, Placement::kMaxRowCount));
  return table;
}

SavedFile read_file_summary(const Json& json) {
  const std::string checksum = json.at("checksum");
  if (!is_hex(checksum, 16))
    throw_error("a file checksum must be 16 hex digits, not {:?}", checksum);
  return {read_integer(json, "bytes", 0, INT64_MAX), std::stoull(checksum, nullptr, 16)};
}

OrderedJson serialize_file_summary(const SavedFile& file) {
  return {{"bytes", file.byte_count}, {"checksum", fmt::format("{:016x}", file.checksum)}};
}

/// Returns the oldest version that can represent `manifest`.
int choose_format_version(const Manifest& manifest) {
  const auto is_version_1_compatible = [](const SavedTable& table) {
    const TableOptions& options = table.options;
    return options.dtype == DType::float32 && options.wire == DType::float32 && !options.hashed;
  };
  if (manifest.dense_state.byte_count > 0) return 3;
  return std::ranges::all_of(manifest.tables, is_version_1_compatible) ? 1 : 2;
}

void read_contents(const Json& json, Manifest& manifest) {
  constexpr int kMaxDepth = 6;
  if (!is_depth_within_limit(json, kMaxDepth))
    throw_error("JSON is nested deeper than {}", kMaxDepth);
  json.at("data").get_to(manifest.data_directory);
  if (!is_data_directory_name(manifest.data_directory))
    throw_error("{:?} is not a valid data directory name", manifest.data_directory);
  manifest.step = read_integer(json, "step", 0, INT64_MAX / 2);
  std::set<std::string> names;
  for (const Json& table : json.at("tables")) {
    const std::string& name = manifest.tables.emplace_back(read_table(table)).options.name;
    if (!names.insert(name).second) throw_error("two tables are named '{}'", name);
  }
  for (const Json& file : json.at("files")) manifest.files.push_back(read_file_summary(file));
  if (json.contains("dense_state")) manifest.dense_state = read_file_summary(json["dense_state"]);
  if (manifest.files.empty() || manifest.files.size() > Placement::kMaxShardCount)
    throw_error("{} files are listed, expected 1 to {}", manifest.files.size(),
                Placement::kMaxShardCount);
  for (const SavedTable& table : manifest.tables) {
    if (table.options.hashed && table.key_counts.size() != manifest.files.size())
      throw_error("table '{}' has {} key counts for {} files", table.options.name,
                  table.key_counts.size(), manifest.files.size());
  }
  for (const std::string blob : json.at("blobs"))
    manifest.blobs.push_back(boost::algorithm::unhex(blob));
}

}  // namespace

bool is_data_directory_name(std::string_view name) {
  return name.starts_with("data-") && is_hex(name.substr(5), 16);
}

void check_byte_count(const File& file, std::int64_t expected_bytes) {
  if (file.size() == expected_bytes) return;
  throw_file_error(file.get_path(), "the file is {}: it has {} bytes, expected {}",
                   file.size() < expected_bytes ? "truncated" : "too long", file.size(),
                   expected_bytes);
}

SavedTable SavedTable::from_options(const TableOptions& options) {
  SavedTable table{.options = options,
                   .learning_rates = {get_optimizer_learning_rate(options.optimizer)}};
  table.block_rows = std::max<std::int64_t>(1, kBlockBytes / table.get_row_bytes());
  return table;
}

std::int64_t SavedTable::get_shard_row_count(int shard_index, int shard_count) const {
  if (options.hashed) return key_counts[shard_index];
  const Placement placement(shard_count);
  const std::int64_t slot_count = placement.get_slot_count(options.rows);
  return placement.get_row_id(shard_index, slot_count - 1) < options.rows ? slot_count
                                                                          : slot_count - 1;
}

std::int64_t SavedTable::get_row_count() const {
  return std::accumulate(key_counts.begin(), key_counts.end(), options.rows);
}

SavedTable& Manifest::add_table(const TableOptions& options) {
  SavedTable& table = tables.emplace_back(SavedTable::from_options(options));
  if (options.hashed) table.key_counts.resize(get_shard_count());
  return table;
}

Manifest Manifest::parse(const Path& directory, std::string_view text) {
  Manifest manifest{.directory = directory, .data_directory = {}};
  const std::string_view body = text.substr(text.find('\n') + 1);
  const bool is_checksum_valid = text.starts_with(format_checksum_line(body));
  std::int64_t version = 0;
  try {
    const Json json = Json::parse(text);
    if (json.at("version").is_number_unsigned()) version = json.at("version");
    if (!is_checksum_valid)
      throw_error("checksum mismatch{}",
                  version > kCheckpointVersion
                      ? fmt::format("; the declared format version is {}", version)
                      : "");
    if (version < 1) throw_error("the format version is missing");
    if (version <= kCheckpointVersion) read_contents(json, manifest);
  } catch (const std::exception& error) {
    throw_file_error(manifest.get_path(), "corrupt manifest: {}", error.what());
  }
  if (version > kCheckpointVersion) {
    throw_error("{}: unsupported format version {}; this gradshard reads versions up to {}",
                manifest.get_path().string(), version, kCheckpointVersion);
  }
  return manifest;
}

Manifest Manifest::read(const Path& directory) {
  const File file = File::open(directory / kManifestName);
  if (file.size() > kMaxManifestBytes)
    throw_file_error(file.get_path(), "the manifest has {} bytes, over the limit of {}",
                     file.size(), kMaxManifestBytes);
  return parse(directory, file.read_text(0, file.size()));
}

std::string Manifest::serialize_json() const {
  OrderedJson json{{"version", choose_format_version(*this)},
                   {"data", data_directory},
                   {"step", step},
                   {"tables", OrderedJson::array()},
                   {"files", OrderedJson::array()},
                   {"blobs", OrderedJson::array()}};
  for (const SavedTable& table : tables) {
    json["tables"].push_back(
        {{"options", OrderedJson::parse(serialize_table_options(table.options))},
         {"steps", table.step_count},
         {"learning_rates", table.learning_rates},
         {"imported", table.is_imported},
         {"block_rows", table.block_rows}});
    if (table.options.hashed) json["tables"].back()["keys"] = table.key_counts;
  }
  for (const SavedFile& file : files) json["files"].push_back(serialize_file_summary(file));
  if (dense_state.byte_count > 0) json["dense_state"] = serialize_file_summary(dense_state);
  for (const std::string& blob : blobs) json["blobs"].push_back(boost::algorithm::hex_lower(blob));
  const std::string body = json.dump(1).substr(2) + "\n";
  if (std::ssize(body) > kMaxManifestBytes - 64)
    throw_error("cannot save a manifest of {} bytes: the limit is {}", body.size(),
                kMaxManifestBytes - 64);
  return format_checksum_line(body) + body;
}

Path Manifest::get_shard_path(int shard_index) const {
  return directory / data_directory / fmt::format("shard-{:05}.safetensors", shard_index);
}

int Manifest::get_table_index(std::string_view name) const {
  for (int i = 0; i < std::ssize(tables); ++i) {
    if (tables[i].options.name == name) return i;
  }
  throw_missing_table(name);
}

void Manifest::throw_missing_table(std::string_view name) const {
  std::vector<std::string_view> names;
  names.reserve(tables.size());
  for (const SavedTable& table : tables) names.emplace_back(table.options.name);
  throw_error("{}: the checkpoint has no table '{}', only '{}'", get_path().string(), name,
              fmt::join(names, "', '"));
}

}  // namespace gradshard::detail
