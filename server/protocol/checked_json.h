#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "core/base/throw_error.h"

namespace gradshard::detail {

/// Returns `decode(json)` for untrusted `text`, or throws InvalidArgument. The library alone would
/// recurse without a limit, and cast any float to an integer.
template <class Decode>
auto decode_checked_json(std::string_view text, const Decode& decode) {
  using Json = nlohmann::json;
  constexpr int kMaxDepth = 8;
  bool allows_float = false;
  const auto check_event = [&](int depth, Json::parse_event_t event, const Json& json) {
    if (depth > kMaxDepth) throw_error("it has more than {} levels of nesting", kMaxDepth);
    if (json.is_number_float() && !allows_float)
      throw_error("expected an integer, got {}", json.dump());
    allows_float = event == Json::parse_event_t::key && json == "learning_rate";
    return true;
  };
  try {
    return decode(Json::parse(text, check_event));
  } catch (const std::exception& error) {
    throw_error("malformed payload: {}", error.what());
  }
}

}  // namespace gradshard::detail
