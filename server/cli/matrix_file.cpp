#include "server/cli/matrix_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gradshard/saving.h>

#include <algorithm>
#include <array>
#include <map>
#include <regex>
#include <utility>
#include <vector>

#include "core/base/half.h"

namespace gradshard::detail::cli {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr const char* kKeyArrayName = "keys";
constexpr const char* kWeightArrayName = "weight";

std::string make_npy_header(std::int64_t row_count, std::int64_t column_count) {
  constexpr std::size_t kTextBytes = 118;  // With the 10-byte prefix, this aligns the data.
  const std::string text = fmt::format(
      "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", row_count, column_count);
  return std::string(kNpyMagic) + std::string{1, 0, kTextBytes, 0} +
         fmt::format("{:<{}}\n", text, kTextBytes - 1);
}

template <class Stored, class Convert>
void read_as(const File& file, std::int64_t offset, std::int64_t count, float* destination,
             std::int64_t stride, const Convert& convert) {
  std::array<Stored, 16 << 10> stored;
  for (std::int64_t first = 0; first < count; first += std::ssize(stored)) {
    const std::int64_t chunk_size = std::min(std::ssize(stored), count - first);
    file.read(offset + first * std::int64_t{sizeof(Stored)}, stored.data(),
              chunk_size * sizeof(Stored));
    for (std::int64_t i = 0; i < chunk_size; ++i)
      destination[(first + i) * stride] = static_cast<float>(convert(stored[i]));
  }
}

}  // namespace

SafetensorsHeader make_export_header(const TableOptions& table, std::int64_t row_count) {
  SafetensorsHeader header{{{kWeightArrayName, DType::float32, {row_count, table.dim}}}};
  if (table.hashed)
    header.arrays.insert(header.arrays.begin(), {kKeyArrayName, DType::int64, {row_count}});
  header.metadata[kTableDtypeKey] = to_string(table.dtype);
  return header;
}

std::string make_matrix_header(const Path& path, const TableOptions& table) {
  if (path.extension() == ".npy") return make_npy_header(table.rows, table.dim);
  if (path.extension() != ".safetensors")
    throw_error("--output {} must end in .safetensors or .npy", path.string());
  return make_export_header(table, table.rows).assign_offsets_and_serialize();
}

bool is_matrix_file_prefix(std::string_view prefix) {
  // A safetensors file starts with the 64-bit size of its JSON header.
  return prefix.starts_with(kNpyMagic) || (std::ssize(prefix) >= kMatrixPrefixBytes &&
                                           prefix.substr(4, 5) == std::string_view("\0\0\0\0{", 5));
}

MatrixFile::MatrixFile(File file, const std::string& array_name) : file_(std::move(file)) {
  const Path& path = file_.get_path();
  if (file_.read_text(0, std::ssize(kNpyMagic)) == kNpyMagic) {
    read_npy_header();
  } else {
    read_safetensors_header(array_name);
  }
  const int element_bytes = get_element_bytes();
  if (element_bytes == 0)
    throw_file_error(path, "the element type is {}, expected little-endian floats", array_.type);
  if (array_.shape.rank() != 2)
    throw_file_error(path, "the array has shape {}, expected 2 dimensions",
                     to_string(array_.shape));
  if (__int128{get_row_count()} * get_column_count() != array_.byte_count / element_bytes ||
      array_.byte_count % element_bytes != 0) {
    throw_file_error(path, "the array has {} bytes, which does not match its shape {} x {}",
                     array_.byte_count, get_row_count(), get_column_count());
  }
  contents.row_count = get_row_count();
  contents.column_count = get_column_count();
}

void MatrixFile::read_npy_header() {
  constexpr std::uint32_t kMaxHeaderBytes = 10'000;  // As in NumPy.
  const std::int64_t length_bytes = file_.read_text(6, 1) == "\1" ? 2 : 4;
  std::uint32_t length = 0;
  file_.read(8, &length, length_bytes);
  const std::string text = file_.read_text(8 + length_bytes, std::min(length, kMaxHeaderBytes));
  const auto extract_field = [&](const char* pattern) {
    std::smatch match;
    if (length > kMaxHeaderBytes || !std::regex_search(text, match, std::regex(pattern)))
      throw_file_error(file_.get_path(), "the .npy header does not describe a numeric array");
    return match.str(1);
  };
  const std::map<std::string, std::string> types{{"<f2", "F16"}, {"<f4", "F32"}, {"<f8", "F64"}};
  const std::string type = extract_field("'descr': *'([^']{1,20})'");
  array_.type = types.contains(type) ? types.at(type) : type;
  is_column_major_ = extract_field("'fortran_order': *(True|False)") == "True";
  const std::string sizes = extract_field(R"('shape': *\(((?:\d{1,18}L?(?:, *|(?=\)))){0,16})\))");
  const std::regex digits(R"(\d+)");
  for (std::sregex_iterator size(sizes.begin(), sizes.end(), digits);
       size != std::sregex_iterator(); ++size) {
    array_.shape = array_.shape.joined({std::stol(size->str())});
  }
  array_.offset = 8 + length_bytes + length;
  array_.byte_count = file_.size() - array_.offset;
}

void MatrixFile::read_safetensors_header(const std::string& array_name) {
  const SafetensorsHeader header = SafetensorsHeader::read(file_);
  // Loading a file that `gradshard::save` wrote verifies its checksum.
  if (header.metadata.contains("gradshard.checksum")) load(file_.get_path());
  const auto& arrays = header.descriptors;
  const bool has_keys = arrays.contains(kKeyArrayName) && arrays.contains(kWeightArrayName);
  auto selected = arrays.find(array_name);
  if (array_name.empty() && arrays.size() == 1) selected = arrays.begin();
  if (array_name.empty() && arrays.size() == 2 && has_keys)
    selected = arrays.find(kWeightArrayName);
  if (selected != arrays.end()) {
    array_ = selected->second;
    if (has_keys && selected->first == kWeightArrayName) read_keys(header.at(kKeyArrayName));
    contents.is_export = header.metadata.contains(kTableDtypeKey);
    if (contents.is_export) contents.table_dtype = header.metadata.at(kTableDtypeKey);
    return;
  }
  std::vector<std::string> matrices;
  for (const auto& [name, array] : arrays) {
    if (array.shape.rank() == 2) matrices.push_back(name + " " + to_string(array.shape));
  }
  throw_file_error(file_.get_path(), "--array must name one of its matrices: {}",
                   fmt::join(matrices, ", "));
}

void MatrixFile::read_keys(const StoredArray& keys) {
  if (keys.dtype != DType::int64 || array_.shape.rank() != 2 ||
      keys.shape != Shape{get_row_count()}) {
    throw_file_error(file_.get_path(),
                     "expected one int64 in 'keys' per row of 'weight' {}, got {} of shape {}",
                     to_string(array_.shape), to_string(keys.dtype), to_string(keys.shape));
  }
  std::vector<std::int64_t>& values = contents.keys.emplace(get_row_count());
  file_.read(keys.offset, values.data(), keys.get_byte_count());
  if (std::ranges::adjacent_find(values, std::greater_equal()) == values.end()) return;
  std::vector<std::int64_t> sorted = values;
  std::ranges::sort(sorted);
  if (const auto duplicate = std::ranges::adjacent_find(sorted); duplicate != sorted.end())
    throw_file_error(file_.get_path(), "'keys' must be distinct, but {} is repeated", *duplicate);
}

int MatrixFile::get_element_bytes() const {
  if (array_.type == "F16" || array_.type == "BF16") return 2;
  if (array_.type == "F32") return 4;
  return array_.type == "F64" ? 8 : 0;
}

void MatrixFile::read_elements(std::int64_t first, std::int64_t count, float* destination,
                               std::int64_t stride) const {
  const std::int64_t offset = array_.offset + first * get_element_bytes();
  const auto to_float32 = [](auto element) { return convert_to_float32(element); };
  if (array_.type == "F16") read_as<Float16>(file_, offset, count, destination, stride, to_float32);
  if (array_.type == "BF16")
    read_as<BFloat16>(file_, offset, count, destination, stride, to_float32);
  if (array_.type == "F32") read_as<float>(file_, offset, count, destination, stride, to_float32);
  if (array_.type == "F64")
    read_as<double>(file_, offset, count, destination, stride, std::identity());
}

void MatrixFile::read_next_rows(const Tensor& out) {
  const std::int64_t first = std::exchange(next_row_index_, next_row_index_ + out.size(0));
  auto* elements = out.mutable_data<float>();
  if (is_column_major_) {
    for (std::int64_t column = 0; column < get_column_count(); ++column)
      read_elements(column * get_row_count() + first, out.size(0), elements + column,
                    get_column_count());
  } else {
    read_elements(first * get_column_count(), out.numel(), elements, 1);
  }
}

}  // namespace gradshard::detail::cli
