#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace gradshard::simulation {

/// An invariant does not hold. Not a `gradshard::Error`, so the workload never handles it.
class InvariantViolation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void throw_violation(fmt::format_string<Args...> format, Args&&... args) {
  throw InvariantViolation(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace gradshard::simulation
