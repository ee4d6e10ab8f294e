#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gradshard/shape.h>

#include <algorithm>

#include "core/base/throw_error.h"

namespace gradshard {
namespace {

int check_rank(std::size_t rank) {
  if (rank > Shape::kMaxRank) {
    detail::throw_error("a shape has at most {} axes, not {}", Shape::kMaxRank, rank);
  }
  return static_cast<int>(rank);
}

}  // namespace

Shape::Shape(std::span<const std::int64_t> sizes) : rank_(check_rank(sizes.size())) {
  for (int axis = 0; axis < rank_; ++axis) sizes_[axis] = sizes[axis];
}

std::int64_t Shape::numel() const {
  // Zeros are excluded from the product, so that the strides of an empty tensor fit as well.
  std::int64_t product = 1;
  bool is_empty = false;
  for (const std::int64_t size : *this) {
    if (size < 0) detail::throw_error("shape {} has a negative size", to_string(*this));
    is_empty |= size == 0;
    if (size > 0 && __builtin_mul_overflow(product, size, &product)) {
      detail::throw_error("shape {} has more than 2^63 - 1 elements", to_string(*this));
    }
  }
  return is_empty ? 0 : product;
}

Shape Shape::joined(const Shape& tail) const {
  Shape result = *this;
  result.rank_ = check_rank(rank_ + tail.rank_);
  std::ranges::copy(tail, result.sizes_.begin() + rank_);
  return result;
}

std::string to_string(const Shape& shape) {
  return fmt::format("({})", fmt::join(shape.begin(), shape.end(), ", "));
}

}  // namespace gradshard
