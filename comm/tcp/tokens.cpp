#include "comm/tcp/tokens.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/trim.hpp>
#include <cstdlib>

#include "comm/log.h"

namespace gradshard::detail {
namespace {

namespace fs = std::filesystem;

Path get_token_path(Access access) {
  return get_xdg_directory("XDG_CONFIG_HOME", ".config") /
         (access == Access::write ? "token" : "read-only-token");
}

bool file_exists(const Path& path) {
  std::error_code error;
  const bool exists = fs::exists(path, error);
  if (error) throw_file_error(path, "cannot stat: {}", error.message());
  return exists;
}

std::string read_token(const Path& path) {
  constexpr std::size_t kMinTokenBytes = 16;
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  const File file = File::open(path);
  std::string token = file.read_text(0, std::min<std::int64_t>(file.size(), 4 * kMaxTokenBytes));
  if (token.starts_with(kByteOrderMark)) token.erase(0, kByteOrderMark.size());
  boost::algorithm::trim(token);
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    throw_file_error(path, "a token must be {} to {} ASCII characters, without spaces",
                     kMinTokenBytes, kMaxTokenBytes);
  }
  return token;
}

// A hard link never overwrites, so servers that start concurrently all read the same token.
void create_token_file(const Path& path) {
  create_private_directory(path.parent_path());
  const auto write = [&](const File& temporary) {
    temporary.write_text(0, generate_secret() + '\n');
  };
  std::error_code error;
  publish_file(path, File::kPrivateMode, write, [&](const Path& temporary) {
    fs::create_hard_link(temporary, path, error);
    if (error && error != std::errc::file_exists)
      throw_file_error(path, "cannot create: {}", error.message());
  });
  if (!error) log_info("created " + path.string());
}

std::string read_or_create_token(Access access) {
  const Path path = get_token_path(access);
  if (!file_exists(path)) create_token_file(path);
  if ((fs::status(path).permissions() & fs::perms::others_read) != fs::perms::none)
    log_warning(fmt::format("token file {} is world-readable", path.string()));
  return read_token(path);
}

}  // namespace

std::string generate_secret() {
  std::array<unsigned char, kSecretLength / 2> bytes{};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1)
    throw_error<Error>("cannot create a secret: RAND_bytes failed");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

bool is_equal_in_constant_time(std::string_view token, std::string_view secret) {
  return token.size() == secret.size() &&
         CRYPTO_memcmp(token.data(), secret.data(), secret.size()) == 0;
}

Path get_xdg_directory(const char* variable, const char* home_relative_default) {
  if (const char* base = std::getenv(variable); base != nullptr && *base == '/')
    return Path(base) / "gradshard";
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') throw_error("neither {} nor HOME is set", variable);
  return Path(home) / home_relative_default / "gradshard";
}

std::string find_token(Access access) {
  if (const char* token = std::getenv("GRADSHARD_TOKEN"); token != nullptr && *token != '\0')
    return boost::algorithm::trim_copy(std::string(token));
  const Path path = get_token_path(access);
  if (!file_exists(path) && file_exists(get_token_path(Access::write)))
    return find_token(Access::write);
  if (!file_exists(path))
    throw_error("no token found: copy the service's token to {}, or set GRADSHARD_TOKEN",
                path.string());
  return read_token(path);
}

Path find_ca_file(const Path& configured_path) {
  const char* setting = std::getenv("GRADSHARD_CA_FILE");
  return configured_path.empty() && setting != nullptr ? setting : configured_path;
}

Tokens::Tokens()
    : write_token_(read_or_create_token(Access::write)),
      read_token_(read_or_create_token(Access::read)) {
  if (write_token_ == read_token_)
    throw_file_error(get_token_path(Access::read),
                     "the read-only token must differ from the read-write token");
}

Access Tokens::get_access(std::string_view token) const {
  if (is_equal_in_constant_time(token, write_token_)) return Access::write;
  return is_equal_in_constant_time(token, read_token_) ? Access::read : Access::none;
}

}  // namespace gradshard::detail
