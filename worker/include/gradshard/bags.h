#pragma once

#include <gradshard/device.h>
#include <gradshard/tensor.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace gradshard {

namespace detail {
struct PlannedBags;
}

enum class Pooling : std::uint8_t { sum, mean };

/// How each bag's rows are reduced to one. The table's `padding_id` is ignored, and a bag with no
/// other ids yields zeros.
struct PoolOptions {
  Pooling pooling = Pooling::sum;
  /// A vector with a factor for each id's row. A mean still divides by the number of ids.
  std::optional<Tensor> weights = {};
  /// Keeps the rows, for `Cluster::gradient_of_weights`.
  bool weights_need_gradient = false;
  /// An output buffer, with a row for each bag. It may be a column slice of a wider matrix.
  std::optional<Tensor> out = {};
  /// The result's dtype, unless `out` is set: float32, float16 or bfloat16.
  DType dtype = DType::float32;
};

/// A batch of bags that has been checked and sorted, ahead of its lookup.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlannedBags> bags) : bags_(std::move(bags)) {}

  const detail::PlannedBags& bags() const { return *bags_; }

 private:
  std::shared_ptr<const detail::PlannedBags> bags_;
};

}  // namespace gradshard
