#include "server/checkpoint/checkpoint_path_resolver.h"

#include <algorithm>

namespace gradshard::detail {
namespace {

constexpr std::size_t kMaxNameBytes = 200;

bool is_valid_name(std::string_view name) {
  const auto is_allowed = [](unsigned char c) { return c >= ' ' && c != 0x7f && c != '/'; };
  return !name.empty() && name.size() <= kMaxNameBytes && !name.starts_with('.') &&
         std::ranges::all_of(name, is_allowed);
}

}  // namespace

Path CheckpointPathResolver::resolve_directory(const Path& client_path,
                                               bool allow_series_entry) const {
  if (!root_) return client_path;
  const std::string_view text = client_path.native();
  const std::size_t slash_index = allow_series_entry ? text.find('/') : std::string_view::npos;
  const bool is_series_entry = slash_index != std::string_view::npos;
  if (!is_valid_name(text.substr(0, slash_index)) ||
      (is_series_entry && !is_valid_name(text.substr(slash_index + 1)))) {
    throw_error(
        "a service requires a checkpoint name, not a path: expected 1 to {} bytes without '/', "
        "control characters or a leading '.', got {:?}",
        kMaxNameBytes, text.substr(0, 2 * kMaxNameBytes));
  }
  return *root_ / client_path;
}

Path CheckpointPathResolver::get_client_path(const Path& directory) const {
  return root_ ? directory.lexically_relative(*root_) : directory;
}

}  // namespace gradshard::detail
