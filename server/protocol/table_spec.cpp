#include "server/protocol/table_spec.h"

#include <array>
#include <nlohmann/json.hpp>

#include "core/base/throw_error.h"
#include "server/protocol/settings.h"
#include "server/protocol/table_checks.h"

namespace gradshard::detail {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr std::array kOptimizerNames{"sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl"};
constexpr std::array kInitializerNames{"zeros", "uniform", "normal"};

OrderedJson serialize_variant(const auto& variant, const auto& names) {
  OrderedJson json{{"kind", names[variant.index()]}};
  const auto write_setting = [&](const char* name, double value, const SettingRange&) {
    json[name] = value;
  };
  std::visit([&](const auto& settings) { for_each_setting(settings, write_setting); }, variant);
  return json;
}

template <class Variant, std::size_t kIndex = 0, class Names>
Variant parse_variant(const OrderedJson& json, const Names& names) {
  if constexpr (kIndex == std::variant_size_v<Variant>) {
    throw_error("unknown optimizer or initializer kind {}", json.at("kind").dump());
  } else {
    if (json.at("kind") != names[kIndex]) return parse_variant<Variant, kIndex + 1>(json, names);
    std::variant_alternative_t<kIndex, Variant> settings;
    for_each_setting(settings, [&](const char* name, double& value, const SettingRange&) {
      value = json.at(name).get<double>();
    });
    return settings;
  }
}

std::optional<std::int64_t> read_optional_integer(const OrderedJson& json, const char* name) {
  if (!json.contains(name)) return std::nullopt;
  if (!json[name].is_number_integer())
    throw_error("{} must be an integer, not {}", name, json[name].dump());
  return json[name].get<std::int64_t>();
}

DType read_dtype(const OrderedJson& json, const char* name) {
  const std::string text = json.value(name, "float32");
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    if (text == to_string(dtype)) return dtype;
  }
  throw_error("{} must be float32, float16 or bfloat16, not {}", name, json[name].dump());
}

}  // namespace

const char* get_optimizer_name(const Optimizer& optimizer) {
  return kOptimizerNames.at(optimizer.index());
}

double get_optimizer_learning_rate(const Optimizer& optimizer) {
  return std::visit([](const auto& settings) { return settings.lr; }, optimizer);
}

std::string serialize_table_options(const TableOptions& options) {
  OrderedJson json{{"name", options.name},
                   {"rows", options.rows},
                   {"dim", options.dim},
                   {"optimizer", serialize_variant(options.optimizer, kOptimizerNames)},
                   {"init", serialize_variant(options.init, kInitializerNames)},
                   {"seed", options.seed},
                   {"weight_decay", options.weight_decay},
                   {"device", options.device.is_cuda() ? "cuda" : "cpu"}};
  if (options.clip_norm) json["clip_norm"] = *options.clip_norm;
  if (options.padding_id) json["padding_id"] = *options.padding_id;
  if (options.dtype != DType::float32) json["dtype"] = to_string(options.dtype);
  if (options.wire != DType::float32) json["wire"] = to_string(options.wire);
  if (const auto& hashed = options.hashed) {
    json["hashed"] = {{"admit_after", hashed->admit_after}};
    if (hashed->evict_after) json["hashed"]["evict_after"] = *hashed->evict_after;
    if (hashed->memory_limit) json["hashed"]["memory_limit"] = *hashed->memory_limit;
  }
  return json.dump();
}

void check_same_options(const TableOptions& existing, TableOptions requested) {
  requested.device = existing.device;
  if (serialize_table_options(requested) == serialize_table_options(existing)) return;
  throw_error("table '{}' exists with other options: {}", existing.name,
              serialize_table_options(existing));
}

TableOptions parse_table_options(std::string_view spec) {
  constexpr std::size_t kMaxSpecBytes = 4096;
  if (spec.size() > kMaxSpecBytes)
    throw_error("table options have {} bytes, over the limit of {}", spec.size(), kMaxSpecBytes);
  TableOptions options;
  try {
    const OrderedJson json =
        OrderedJson::parse(spec, [](int depth, OrderedJson::parse_event_t, const OrderedJson&) {
          if (depth > 3) throw_error("table options are nested deeper than 3 levels");
          return true;
        });
    for (const char* name : {"rows", "dim", "seed"}) read_optional_integer(json, name);
    json.at("name").get_to(options.name);
    json.at("rows").get_to(options.rows);
    json.at("dim").get_to(options.dim);
    options.optimizer = parse_variant<Optimizer>(json.at("optimizer"), kOptimizerNames);
    options.init = parse_variant<Initializer>(json.at("init"), kInitializerNames);
    json.at("seed").get_to(options.seed);
    json.at("weight_decay").get_to(options.weight_decay);
    options.device = json.at("device") == "cuda" ? Device::cuda() : Device::cpu();
    if (json.contains("clip_norm")) options.clip_norm = json["clip_norm"].get<double>();
    options.padding_id = read_optional_integer(json, "padding_id");
    options.dtype = read_dtype(json, "dtype");
    options.wire = read_dtype(json, "wire");
    if (json.contains("hashed")) {
      const OrderedJson& hashed = json["hashed"];
      options.hashed = Hashed{read_optional_integer(hashed, "admit_after").value_or(1),
                              read_optional_integer(hashed, "evict_after"),
                              read_optional_integer(hashed, "memory_limit")};
    }
  } catch (const OrderedJson::exception& error) {
    throw_error("cannot parse table options: {}", error.what());
  }
  check_table_options(options);
  return options;
}

}  // namespace gradshard::detail
