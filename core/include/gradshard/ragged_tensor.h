#pragma once

#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace gradshard {

/// Lists of lists of numbers, with a uniform depth and variable lengths, laid out as k2's.
///
/// Axis 0 is the outermost list and the last axis the numbers. For each later axis `a`, item `i` of
/// axis `a - 1` holds the items from `row_splits(a)[i]` up to `row_splits(a)[i + 1]` of axis `a`,
/// and `row_ids(a)` maps each of those to `i`. Copies share the values.
class RaggedTensor {
 public:
  static constexpr int kMaxAxes = 16;

  /// Takes the state that `all_row_splits` and `values` return. The splits, int32 or int64 vectors,
  /// are checked and copied as int32, so they stay valid; the values are a vector, and are not
  /// copied.
  RaggedTensor(const std::vector<Tensor>& row_splits, Tensor values,
               const RunOptions& options = {});
  /// The ids of each axis must be ascending. `dim0` defaults to the first axis's last id plus 1.
  static RaggedTensor from_row_ids(const std::vector<Tensor>& row_ids, Tensor values,
                                   std::optional<std::int64_t> dim0 = {},
                                   const RunOptions& options = {});
  /// From vectors nested two or more deep.
  template <class Item>
  static RaggedTensor from_lists(const std::vector<std::vector<Item>>& lists,
                                 Device device = Device::cpu());
  /// From text such as `[[1 2] [] [3]]`, with or without commas. By default the values are int32,
  /// or float32 if one is not written as an integer.
  static RaggedTensor parse(std::string_view text, std::optional<DType> dtype = {},
                            Device device = Device::cpu());

  /// The elements are writable.
  const Tensor& values() const { return values_; }
  const std::vector<Tensor>& all_row_splits() const { return row_splits_; }
  const Tensor& row_splits(int axis) const;
  /// As int32.
  Tensor row_ids(int axis, const RunOptions& options = {}) const;
  int num_axes() const { return static_cast<int>(row_splits_.size()) + 1; }
  std::int64_t dim0() const { return tot_size(0); }
  /// The total number of items on `axis`.
  std::int64_t tot_size(int axis) const;
  DType dtype() const { return values_.dtype(); }
  Device device() const { return values_.device(); }

  /// One list of a tensor with two axes, sharing the values.
  Tensor row(std::int64_t index, const RunOptions& options = {}) const;
  /// One item of a tensor with more axes, sharing the values.
  RaggedTensor at(std::int64_t index, const RunOptions& options = {}) const;
  RaggedTensor operator[](std::int64_t index) const { return at(index); }
  /// Copies the items of axis 0 at `indices`, a vector.
  RaggedTensor select(const Tensor& indices, const RunOptions& options = {}) const;

  /// The sum of each innermost list, as a vector; 0 for an empty one.
  Tensor sum(const RunOptions& options = {}) const;
  /// The gradient of the values, given the `gradient` of `sum`.
  Tensor sum_gradient(const Tensor& gradient, const RunOptions& options = {}) const;

  /// Whether the lists, the type and the device are the same.
  bool equals(const RaggedTensor& other, const RunOptions& options = {}) const;
  bool operator==(const RaggedTensor& other) const { return equals(other); }

  /// Returns a tensor with these splits and `values`, which must have the current values' size.
  RaggedTensor with_values(Tensor values) const;
  /// Always a copy.
  RaggedTensor to(Device device, Stream stream = nullptr) const;
  RaggedTensor clone(Stream stream = nullptr) const { return to(device(), stream); }

 private:
  RaggedTensor() = default;

  std::vector<Tensor> row_splits_;
  Tensor values_;
};

template <class Item>
RaggedTensor RaggedTensor::from_lists(const std::vector<std::vector<Item>>& lists, Device device) {
  std::vector<std::int64_t> splits{0};
  std::vector<Item> items;
  for (const std::vector<Item>& list : lists) {
    items.insert(items.end(), list.begin(), list.end());
    splits.push_back(std::ssize(items));
  }
  if constexpr (Element<Item>) {
    return {{Tensor(splits).to(device)}, Tensor(items).to(device)};
  } else {
    const RaggedTensor inner = from_lists(items, device);
    std::vector<Tensor> all = inner.row_splits_;
    all.insert(all.begin(), Tensor(splits).to(device));
    return {all, inner.values_};
  }
}

}  // namespace gradshard
