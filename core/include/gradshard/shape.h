#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace gradshard {

/// The sizes, or the strides, of a tensor's axes. Stored inline, so that views never allocate.
class Shape {
 public:
  static constexpr int kMaxRank = 16;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) : Shape(std::span(sizes)) {}
  explicit Shape(std::span<const std::int64_t> sizes);

  int rank() const { return rank_; }
  std::int64_t operator[](int axis) const { return sizes_[axis]; }
  std::int64_t& operator[](int axis) { return sizes_[axis]; }
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return begin() + rank_; }

  /// The product of the sizes. Throws if one is negative or the product exceeds 2^63 - 1.
  std::int64_t numel() const;
  /// The first `count` axes.
  Shape first(int count) const { return Shape(std::span(begin(), begin() + count)); }
  /// The axes from `axis` on.
  Shape from(int axis) const { return Shape(std::span(begin() + axis, end())); }
  /// These axes followed by those of `tail`.
  Shape joined(const Shape& tail) const;

  bool operator==(const Shape&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

std::string to_string(const Shape& shape);

}  // namespace gradshard
