// docs/sparse.md specifies the format.

#include <gradshard/saving.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/io/checksum.h"
#include "core/io/safetensors.h"
#include "core/sparse/coordinates.h"

namespace gradshard {

using namespace detail;

namespace {

constexpr const char* kKindKey = "gradshard.kind";
constexpr const char* kVersionKey = "gradshard.version";
constexpr const char* kChecksumKey = "gradshard.checksum";
constexpr const char* kVersion = "2";
constexpr const char* kVersionWithoutChecksum = "1";

/// Covers a tensor's kind, and then its arrays in the order of their names.
class TensorChecksum {
 public:
  explicit TensorChecksum(std::string_view kind) { add_bytes(kind.data(), kind.size()); }

  /// `array` is contiguous and on the host.
  void add_array(const std::string& name, const Tensor& array) {
    const std::string description = name + " " + to_string(array.dtype());
    const std::vector<std::int64_t> sizes(array.shape().begin(), array.shape().end());
    add_bytes(description.data(), description.size());
    add_bytes(sizes.data(), sizes.size() * sizeof(std::int64_t));
    add_bytes(array.raw(), array.bytes());
  }
  std::string format_digits() const { return fmt::format("{:016x}", value_); }

 private:
  void add_bytes(const void* data, std::size_t byte_count) {
    value_ = compute_checksum(data, byte_count, value_);
  }

  std::uint64_t value_ = 0;
};

struct SerializedTensor {
  std::string kind;
  std::vector<std::pair<std::string, Tensor>> arrays;
};

Tensor make_shape_tensor(const Shape& shape) { return std::vector(shape.begin(), shape.end()); }

std::string get_splits_name(int axis) { return fmt::format("row_splits{}", axis); }

// `save` checks too, so that it never writes a file that `load` rejects.
void check_saved_indices(const CooTensor& tensor, Stream stream) {
  const StreamScope scope({.stream = stream});
  check_indices(scope.get_context(), tensor);
}

SerializedTensor serialize_tensor(const Tensor& tensor, Stream /*stream*/) {
  return {"dense", {{"values", tensor}}};
}

SerializedTensor serialize_tensor(const SelectedRows& rows, Stream stream) {
  check_saved_indices(UncheckedFactory::make_coo_view(rows), stream);
  return {"selected_rows",
          {{"shape", make_shape_tensor({rows.height(), rows.dim()})},
           {"rows", rows.rows()},
           {"values", rows.values()}}};
}

SerializedTensor serialize_tensor(const CooTensor& tensor, Stream stream) {
  check_saved_indices(tensor, stream);
  return {tensor.is_coalesced() ? "coalesced_coo" : "coo",
          {{"shape", make_shape_tensor(tensor.shape())},
           {"indices", tensor.indices()},
           {"values", tensor.values()}}};
}

SerializedTensor serialize_tensor(const CompressedTensor& tensor, Stream /*stream*/) {
  return {tensor.layout() == Layout::csr ? "csr" : "csc",
          {{"shape", make_shape_tensor(tensor.shape())},
           {"compressed_indices", tensor.compressed_indices()},
           {"plain_indices", tensor.plain_indices()},
           {"values", tensor.values()}}};
}

SerializedTensor serialize_tensor(const RaggedTensor& tensor, Stream /*stream*/) {
  SerializedTensor serialized{"ragged", {{"values", tensor.values()}}};
  for (int axis = 1; axis < tensor.num_axes(); ++axis)
    serialized.arrays.emplace_back(get_splits_name(axis), tensor.row_splits(axis));
  return serialized;
}

class TensorLoader {
 public:
  TensorLoader(const Path& path, Device device)
      : file_(File::open(path)), header_(SafetensorsHeader::read(file_)), device_(device) {}

  AnyTensor load() {
    const auto is_own_key = [](const auto& entry) { return entry.first.starts_with("gradshard."); };
    if (std::ranges::none_of(header_.metadata, is_own_key)) return load_single_array();
    const std::string& version = get_metadata(kVersionKey);
    if (version != kVersion && version != kVersionWithoutChecksum)
      throw_error("unsupported format version {}, expected at most {}", version, kVersion);
    const std::string& kind = get_metadata(kKindKey);
    if (version == kVersion || header_.metadata.contains(kChecksumKey)) read_verified_arrays(kind);
    if (kind == "dense") return load_array("values");
    if (kind == "selected_rows") return load_selected_rows();
    if (kind == "coo" || kind == "coalesced_coo") return load_coo(kind != "coo");
    if (kind == "ragged") return load_ragged();
    if (kind != "csr" && kind != "csc") throw_error("unknown tensor kind '{}'", kind);
    return CompressedTensor(kind == "csr" ? Layout::csr : Layout::csc,
                            load_array("compressed_indices"), load_array("plain_indices"),
                            load_array("values"), load_shape());
  }

 private:
  const std::string& get_metadata(const char* key) const {
    const auto found = header_.metadata.find(key);
    if (found == header_.metadata.end()) throw_error("corrupt file: the metadata has no {}", key);
    return found->second;
  }

  void read_verified_arrays(std::string_view kind) {
    TensorChecksum checksum(kind);
    for (const StoredArray& stored : header_.arrays)
      verified_arrays_[stored.name] = read_array(stored);
    for (const auto& [name, array] : verified_arrays_) checksum.add_array(name, array);
    if (checksum.format_digits() != get_metadata(kChecksumKey))
      throw_error("corrupt file: its contents have the checksum {}, expected {:?}",
                  checksum.format_digits(), get_metadata(kChecksumKey));
  }

  Tensor read_host_array(const std::string& name) const {
    const auto verified = verified_arrays_.find(name);
    return verified != verified_arrays_.end() ? verified->second : read_array(header_.at(name));
  }

  Tensor read_array(const StoredArray& stored) const {
    Tensor tensor = Tensor::empty(stored.shape, stored.dtype);
    file_.read(stored.offset, tensor.mutable_raw(), tensor.bytes());
    return tensor;
  }

  Tensor load_array(const std::string& name) const {
    return device_.is_cpu() ? read_host_array(name) : read_host_array(name).to(device_);
  }

  Shape load_shape() const { return Shape(read_host_array("shape").to_vector<std::int64_t>()); }

  Tensor load_single_array() const {
    const std::size_t array_count = header_.descriptors.size();
    if (array_count != 1)
      throw_error("expected 1 array in a file that gradshard did not save, got {}", array_count);
    return load_array(header_.descriptors.begin()->first);
  }

  SelectedRows load_selected_rows() const {
    const Shape sizes = load_shape();
    SelectedRows rows(load_array("rows"), load_array("values"), sizes[0]);
    if (sizes != Shape{rows.height(), rows.dim()})
      throw_error("the values do not match shape {}", to_string(sizes));
    check_saved_indices(UncheckedFactory::make_coo_view(rows), nullptr);
    return rows;
  }

  // The file's flag is not trusted. `coalesce` sets it, and does not change coalesced entries.
  CooTensor load_coo(bool is_coalesced) const {
    const CooTensor tensor(load_array("indices"), load_array("values"), load_shape());
    check_saved_indices(tensor, nullptr);
    return is_coalesced ? tensor.coalesce() : tensor;
  }

  RaggedTensor load_ragged() const {
    std::vector<Tensor> splits;
    for (int axis = 1;
         axis <= RaggedTensor::kMaxAxes && header_.find(get_splits_name(axis)) != nullptr; ++axis) {
      splits.push_back(load_array(get_splits_name(axis)));
    }
    return {splits, load_array("values")};
  }

  File file_;
  SafetensorsHeader header_;
  Device device_;
  std::map<std::string, Tensor> verified_arrays_;
};

}  // namespace

void save(const std::filesystem::path& path, const AnyTensor& tensor, Stream stream) {
  SerializedTensor serialized = std::visit(
      [&](const auto& alternative) { return serialize_tensor(alternative, stream); }, tensor);
  // The widest dtype comes first, so that each array is aligned for readers that map the file.
  std::ranges::sort(serialized.arrays, {}, [](const auto& entry) {
    return std::pair(-size_of(entry.second.dtype()), entry.first);
  });
  // The header's length does not depend on the checksum's value.
  TensorChecksum checksum(serialized.kind);
  SafetensorsHeader header{{},
                           {{kKindKey, serialized.kind},
                            {kVersionKey, kVersion},
                            {kChecksumKey, checksum.format_digits()}}};
  for (const auto& [name, array] : serialized.arrays)
    header.arrays.push_back({name, array.dtype(), array.shape()});
  header.assign_offsets_and_serialize();
  std::ranges::sort(serialized.arrays, {}, [](const auto& entry) { return entry.first; });
  replace_file(path, [&](const File& file) {
    for (const auto& [name, array] : serialized.arrays) {
      const bool is_host_contiguous = array.device().is_cpu() && array.is_contiguous();
      const Tensor bytes = is_host_contiguous ? array : array.to(Device::cpu(), stream);
      checksum.add_array(name, bytes);
      file.write(header.at(name).offset, bytes.raw(), bytes.bytes());
    }
    header.metadata[kChecksumKey] = checksum.format_digits();
    file.write_text(0, header.assign_offsets_and_serialize());
  });
}

template <class T>
T load(const std::filesystem::path& path, Device device) {
  try {
    AnyTensor tensor = TensorLoader(path, device).load();
    if constexpr (std::is_same_v<T, AnyTensor>) {
      return tensor;
    } else {
      constexpr std::array kTensorTypeNames{"Tensor", "SelectedRows", "CooTensor",
                                            "CompressedTensor", "RaggedTensor"};
      if (!std::holds_alternative<T>(tensor))
        throw_error("tensor type mismatch: the file holds a {}",
                    kTensorTypeNames.at(tensor.index()));
      return std::get<T>(std::move(tensor));
    }
  } catch (const InvalidArgument& error) {
    throw_file_error(path, "{}", error.what());
  }
}

template AnyTensor load(const std::filesystem::path&, Device);
template Tensor load(const std::filesystem::path&, Device);
template SelectedRows load(const std::filesystem::path&, Device);
template CooTensor load(const std::filesystem::path&, Device);
template CompressedTensor load(const std::filesystem::path&, Device);
template RaggedTensor load(const std::filesystem::path&, Device);

}  // namespace gradshard
