#pragma once

#include <gradshard/table_options.h>

#include <cfloat>
#include <type_traits>

// Lists each optimizer and initializer setting once, for validation, serialization and parsing.

namespace gradshard::detail {

struct SettingRange {
  const char* description;
  double min_value;
  double max_value;
};

// Tables compute in float32, so every setting must be in its range.
inline constexpr SettingRange kWeightRange{"from -1e30 to 1e30", -1e30, 1e30};
inline constexpr SettingRange kNonNegative{"finite and at least 0", 0, FLT_MAX};
inline constexpr SettingRange kPositive{"finite and above 0", FLT_MIN, FLT_MAX};
inline constexpr SettingRange kFraction{"at least 0 and below 1", 0, 1 - DBL_EPSILON / 2};

template <class Settings, class Visitor>
void for_each_setting(Settings& settings, const Visitor& visit) {
  using Kind = std::remove_const_t<Settings>;
  if constexpr (requires { settings.lr; }) {
    visit("lr", settings.lr, std::is_same_v<Kind, Ftrl> ? kPositive : kNonNegative);
  }
  if constexpr (requires { settings.initial_accumulator_value; }) {
    visit("initial_accumulator_value", settings.initial_accumulator_value, kNonNegative);
  }
  if constexpr (requires { settings.eps; }) visit("eps", settings.eps, kNonNegative);
  if constexpr (std::is_same_v<Kind, Adam>) {
    visit("beta1", settings.beta1, kFraction);
    visit("beta2", settings.beta2, kFraction);
  } else if constexpr (std::is_same_v<Kind, Ftrl>) {
    visit("l1", settings.l1, kNonNegative);
    visit("l2", settings.l2, kNonNegative);
    visit("beta", settings.beta, kNonNegative);
  } else if constexpr (std::is_same_v<Kind, Uniform>) {
    visit("low", settings.low, kWeightRange);
    visit("high", settings.high,
          SettingRange{"from low to 1e30", settings.low, kWeightRange.max_value});
  } else if constexpr (std::is_same_v<Kind, Normal>) {
    visit("mean", settings.mean, kWeightRange);
    visit("stddev", settings.stddev, SettingRange{"from 0 to 1e30", 0, kWeightRange.max_value});
  }
}

}  // namespace gradshard::detail
