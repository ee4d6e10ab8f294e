#pragma once

#include <gradshard/compressed_tensor.h>
#include <gradshard/coo_tensor.h>
#include <gradshard/ragged_tensor.h>
#include <gradshard/selected_rows.h>
#include <gradshard/tensor.h>

#include <filesystem>
#include <variant>

namespace gradshard {

using AnyTensor = std::variant<Tensor, SelectedRows, CooTensor, CompressedTensor, RaggedTensor>;

/// Writes a safetensors file, and syncs it. It replaces an existing file atomically.
void save(const std::filesystem::path& path, const AnyTensor& tensor, Stream stream = nullptr);

/// Checks the file and all its indices. `T` is AnyTensor or one of its types. A safetensors file
/// from another program loads as a `Tensor` if it has a single array.
template <class T = AnyTensor>
T load(const std::filesystem::path& path, Device device = Device::cpu());

}  // namespace gradshard
