#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/io/file.h"

namespace gradshard::detail {

inline constexpr std::size_t kMaxTokenBytes = 256;

enum class Access : std::uint8_t { none, read, write };

inline constexpr std::size_t kSecretLength = 64;

/// Returns `kSecretLength` random hexadecimal digits.
std::string generate_secret();
bool is_equal_in_constant_time(std::string_view token, std::string_view secret);

/// Returns the gradshard directory under an XDG `variable` such as XDG_CONFIG_HOME.
Path get_xdg_directory(const char* variable, const char* home_relative_default);

/// Returns GRADSHARD_TOKEN if it is set, or else the contents of the user's token file for
/// `access`.
std::string find_token(Access access);

/// Returns `configured_path`, or GRADSHARD_CA_FILE if that path is empty. The result may be empty.
Path find_ca_file(const Path& configured_path);

/// The secrets with which a service authenticates its clients.
class Tokens {
 public:
  /// Reads the user's token files, and creates those that are missing.
  Tokens();

  Access get_access(std::string_view token) const;

 private:
  std::string write_token_;
  std::string read_token_;
};

}  // namespace gradshard::detail
