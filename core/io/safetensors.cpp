#include "core/io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/tensor/memory.h"

namespace gradshard::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

using Json = nlohmann::json;
using ByteRange = std::array<std::int64_t, 2>;

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";
/// In the order of DType.
constexpr std::array<std::string_view, 7> kTypeNames{"U8",  "I32", "I64", "F32",
                                                     "F64", "F16", "BF16"};

std::vector<std::int64_t> parse_sizes(const Json& list) {
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && item <= INT64_MAX;
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_size))
    throw_error("shape and data_offsets must be lists of non-negative 64-bit integers");
  return list;
}

/// Returns the array's byte range, relative to `data_start`.
ByteRange add_array(SafetensorsHeader& header, const std::string& name, const Json& entry,
                    std::int64_t data_start) {
  const std::vector<std::int64_t> range = parse_sizes(entry.at("data_offsets"));
  if (range.size() != 2 || range[0] > range[1] || range[1] > INT64_MAX - data_start)
    throw_error("array '{}' has invalid data_offsets", name);
  const std::string type = entry.at("dtype");
  const Shape shape(parse_sizes(entry.at("shape")));
  header.descriptors[name] = {type, shape, data_start + range[0], range[1] - range[0]};
  const auto* type_name = std::ranges::find(kTypeNames, type);
  if (type_name == kTypeNames.end()) return {range[0], range[1]};
  const StoredArray& array = header.arrays.emplace_back(StoredArray{
      name, static_cast<DType>(type_name - kTypeNames.begin()), shape, data_start + range[0]});
  if (get_byte_count(array.shape, array.dtype) != range[1] - range[0]) {
    throw_error("array '{}' has {} bytes for {} of shape {}", name, range[1] - range[0], type,
                to_string(array.shape));
  }
  return {range[0], range[1]};
}

/// Returns the number of data bytes that must follow the header.
std::int64_t parse_header(SafetensorsHeader& header, const std::string& text) {
  const Json json = Json::parse(text);
  if (!json.is_object()) throw_error("expected a JSON object");
  std::vector<ByteRange> ranges;
  for (const auto& [name, entry] : json.items()) {
    if (name == kMetadataKey) {
      if (!entry.is_null()) entry.get_to(header.metadata);
    } else {
      ranges.push_back(add_array(header, name, entry, kLengthBytes + std::ssize(text)));
    }
  }
  std::ranges::sort(ranges);
  std::int64_t end = 0;
  for (const ByteRange& range : ranges) {
    if (range[0] != std::exchange(end, range[1]))
      throw_error("the arrays' data_offsets overlap or leave a gap");
  }
  return end;
}

}  // namespace

SafetensorsHeader SafetensorsHeader::read(const File& file) {
  std::uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > kMaxHeaderBytes) throw_file_error(file.get_path(), "not a safetensors file");
  std::int64_t size = kLengthBytes + static_cast<std::int64_t>(length);
  SafetensorsHeader header{.arrays = {}, .path = file.get_path()};
  if (size <= file.size()) {
    const std::string text = file.read_text(kLengthBytes, size - kLengthBytes);
    try {
      size += parse_header(header, text);
    } catch (const std::exception& error) {
      throw_file_error(file.get_path(), "corrupt safetensors header: {}", error.what());
    }
  }
  if (size != file.size()) {
    throw_file_error(file.get_path(), "{} file: it has {} bytes, expected {}",
                     size > file.size() ? "truncated" : "oversized", file.size(), size);
  }
  return header;
}

std::string SafetensorsHeader::assign_offsets_and_serialize() {
  constexpr std::int64_t kAlignment = 64;
  Json json = Json::object();
  if (!metadata.empty()) json[kMetadataKey] = metadata;
  std::int64_t end = 0;
  for (StoredArray& array : arrays) {
    array.offset = std::exchange(end, end + array.get_byte_count());
    json[array.name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(array.dtype))},
                        {"shape", std::vector(array.shape.begin(), array.shape.end())},
                        {"data_offsets", ByteRange{array.offset, end}}};
  }
  std::string bytes = std::string(kLengthBytes, 0) + json.dump();
  bytes.resize(round_up(std::ssize(bytes), kAlignment), ' ');
  std::ranges::copy(std::bit_cast<std::array<char, kLengthBytes>>(std::ssize(bytes) - kLengthBytes),
                    bytes.begin());
  for (StoredArray& array : arrays) array.offset += std::ssize(bytes);
  return bytes;
}

const StoredArray* SafetensorsHeader::find(const std::string& name) const {
  const auto found = std::ranges::find(arrays, name, &StoredArray::name);
  if (found != arrays.end()) return &*found;
  if (!descriptors.contains(name)) return nullptr;
  throw_file_error(path, "array '{}' has the unsupported dtype {}", name,
                   descriptors.at(name).type);
}

const StoredArray& SafetensorsHeader::at(const std::string& name) const {
  const StoredArray* array = find(name);
  if (array == nullptr) throw_file_error(path, "the file has no array '{}'", name);
  return *array;
}

}  // namespace gradshard::detail
