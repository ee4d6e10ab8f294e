#pragma once

#include <fmt/core.h>
#include <gradshard/error.h>

#include <utility>

namespace gradshard::detail {

/// Not for .cu files: nvcc cannot compile fmt's format string checks.
template <class Exception = InvalidArgument, class... Args>
[[noreturn]] void throw_error(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace gradshard::detail
