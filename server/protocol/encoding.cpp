#include "server/protocol/encoding.h"

#include <charconv>

#include "core/base/throw_error.h"

namespace gradshard::detail {

std::string encode_string_list(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += std::to_string(item.size()) + ":" + item;
  return text;
}

std::vector<std::string> decode_string_list(std::string_view text, std::size_t min_item_count) {
  constexpr std::size_t kMaxItemCount = 1 << 20;
  std::vector<std::string> items;
  while (!text.empty() || items.size() < min_item_count) {
    std::size_t size = 0;
    const auto [colon, error] = std::from_chars(text.begin(), text.end(), size);
    text.remove_prefix(colon - text.begin());
    if (error != std::errc() || !text.starts_with(':') || size >= text.size() ||
        items.size() > kMaxItemCount) {
      throw_error("malformed payload: item {} of its list is missing or invalid", items.size());
    }
    items.emplace_back(text.substr(1, size));
    text.remove_prefix(1 + size);
  }
  return items;
}

int parse_integer(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    throw_error("malformed payload: expected an integer, got {:?}", text.substr(0, 32));
  return number;
}

}  // namespace gradshard::detail
