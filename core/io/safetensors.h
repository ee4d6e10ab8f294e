#pragma once

#include <gradshard/dtype.h>
#include <gradshard/shape.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/io/file.h"

// A safetensors file is the length of a JSON header in 8 bytes, the header, and then arrays without
// gaps. All of it is little-endian.

namespace gradshard::detail {

struct StoredArray {
  std::string name;
  DType dtype = DType::float32;
  Shape shape;
  std::int64_t offset = 0;  ///< In the file.

  std::int64_t get_byte_count() const { return shape.numel() * size_of(dtype); }
};

/// An array of any of the format's types, as a header describes it.
struct ArrayDescriptor {
  std::string type;
  Shape shape;
  std::int64_t offset = 0;
  std::int64_t byte_count = 0;
};

struct SafetensorsHeader {
  /// Throws unless the header is valid and the arrays fill the rest of the file.
  static SafetensorsHeader read(const File& file);

  /// Assigns consecutive offsets to `arrays`, and returns the bytes that precede their data.
  std::string assign_offsets_and_serialize();

  /// Returns null if there is no such array. Throws if its dtype is unsupported.
  const StoredArray* find(const std::string& name) const;
  /// Throws if there is no such array.
  const StoredArray& at(const std::string& name) const;

  std::vector<StoredArray> arrays;
  std::map<std::string, std::string> metadata = {};
  /// Set by `read`: all arrays, including those with unsupported dtypes.
  std::map<std::string, ArrayDescriptor> descriptors = {};
  Path path = {};
};

}  // namespace gradshard::detail
