#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/base/half.h"
#include "core/base/host_device.h"
#include "core/base/power.h"

// The optimizers' arithmetic, for both back ends. It uses only correctly rounded IEEE 754
// operations and no fused multiply-adds, so results are bitwise identical on every instruction set.

namespace gradshard::detail {

/// In the order of the alternatives of `Optimizer`.
enum class OptimizerKind : std::uint8_t { sgd, adagrad, rowwise_adagrad, adam, ftrl };

/// The number of optimizer state values per weight.
GRADSHARD_HOST_DEVICE constexpr int get_moment_count(OptimizerKind optimizer_kind) {
  if (optimizer_kind == OptimizerKind::adam || optimizer_kind == OptimizerKind::ftrl) return 2;
  return optimizer_kind == OptimizerKind::adagrad ? 1 : 0;
}

/// The size of a stored row in four-byte words. A row is its weights followed by each moment, so
/// that an update reads contiguous memory. Moments are always float32.
GRADSHARD_HOST_DEVICE constexpr std::int64_t get_row_word_count(OptimizerKind optimizer_kind,
                                                                DType dtype, std::int64_t dim) {
  return get_weight_word_count(dtype, dim) + get_moment_count(optimizer_kind) * dim;
}

/// Constant during one step.
struct OptimizerCoefficients {
  float learning_rate = 0;  ///< Includes Adam's bias correction.
  float decay = 1;          ///< The weight decay factor.
  float eps = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float l1 = 0;
  float l2 = 0;
  float beta = 0;
  double clip_norm = 0;  ///< 0 for no clipping.
  std::uint64_t rounding_seed = 0;
  bool is_cancelled = false;  ///< Only on a GPU. The step then updates no row.
};

/// A table's step count and learning rate, in device memory so that a CUDA graph can replay steps.
struct OptimizerStepState {
  OptimizerKind optimizer_kind = OptimizerKind::sgd;
  double learning_rate = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  std::uint64_t seed = 0;  ///< Derived from the table's seed and name.
  std::int64_t step_count = 0;
  /// Set by a push with valid ids. In a local step, only the GPU knows this in time.
  int was_pushed = 0;
  OptimizerCoefficients coefficients;

  GRADSHARD_HOST_DEVICE void begin_step(bool is_known_pushed) {
    if (!is_known_pushed && was_pushed == 0) return;
    was_pushed = 0;
    ++step_count;
    const double correction = optimizer_kind == OptimizerKind::adam
                                  ? std::sqrt(1 - compute_integer_power(beta2, step_count)) /
                                        (1 - compute_integer_power(beta1, step_count))
                                  : 1;
    coefficients.learning_rate = static_cast<float>(learning_rate * correction);
    coefficients.rounding_seed = generate_random_bits(~seed, step_count);
    coefficients.decay = static_cast<float>(1 - learning_rate * weight_decay);
    coefficients.is_cancelled = false;
  }

  GRADSHARD_HOST_DEVICE void cancel_step() {
    was_pushed = 0;
    coefficients.is_cancelled = true;
  }
};

struct ElementState {
  float weight = 0;
  float first_moment = 0;   ///< Adagrad's sum of squares, Adam's m, FTRL's n.
  float second_moment = 0;  ///< Adam's v, FTRL's z.
};

GRADSHARD_HOST_DEVICE inline bool is_finite(float value) { return std::fabs(value) <= FLT_MAX; }

/// Zero if `element` is finite, else NaN. Unlike three comparisons, this needs no branch.
GRADSHARD_HOST_DEVICE inline float probe_finiteness(const ElementState& element, int moment_count) {
  float probe = element.weight * 0;
  if (moment_count > 0) probe *= element.first_moment;
  if (moment_count > 1) probe *= element.second_moment;
  return probe;
}

/// Returns `scale`, reduced if needed so that the scaled gradient's norm is at most `clip_norm`.
GRADSHARD_HOST_DEVICE inline float clip_gradient_scale(const OptimizerCoefficients& coefficients,
                                                       float scale, double square_sum) {
  const double norm = std::sqrt(square_sum);
  return norm * scale > coefficients.clip_norm ? static_cast<float>(coefficients.clip_norm / norm)
                                               : scale;
}

struct RowwiseStep {
  float accumulator;
  float learning_rate;
};

GRADSHARD_HOST_DEVICE inline RowwiseStep compute_rowwise_step(
    const OptimizerCoefficients& coefficients, float accumulator, float square_sum,
    std::int64_t dim) {
  accumulator += square_sum / static_cast<float>(dim);
  return {accumulator, coefficients.learning_rate / (std::sqrt(accumulator) + coefficients.eps)};
}

/// For row-wise Adagrad, `learning_rate` is that of the row.
GRADSHARD_HOST_DEVICE inline ElementState update_element(OptimizerKind optimizer_kind,
                                                         const OptimizerCoefficients& coefficients,
                                                         float learning_rate, ElementState element,
                                                         float gradient) {
  const float w = element.weight * coefficients.decay;
  switch (optimizer_kind) {
    case OptimizerKind::adagrad: {
      const float s = element.first_moment + gradient * gradient;
      return {w - learning_rate * (gradient / (std::sqrt(s) + coefficients.eps)), s};
    }
    case OptimizerKind::adam: {
      const float m =
          element.first_moment + coefficients.one_minus_beta1 * (gradient - element.first_moment);
      const float v = element.second_moment +
                      coefficients.one_minus_beta2 * (gradient * gradient - element.second_moment);
      return {w - learning_rate * (m / (std::sqrt(v) + coefficients.eps)), m, v};
    }
    case OptimizerKind::ftrl: {
      const float n = element.first_moment + gradient * gradient;
      const float z =
          element.second_moment +
          (gradient - (std::sqrt(n) - std::sqrt(element.first_moment)) / learning_rate * w);
      const float lower_bounded = z < -coefficients.l1 ? -coefficients.l1 : z;
      const float clamped = lower_bounded > coefficients.l1 ? coefficients.l1 : lower_bounded;
      return {(clamped - z) /
                  ((std::sqrt(n) + coefficients.beta) / learning_rate + 2 * coefficients.l2),
              n, z};
    }
    case OptimizerKind::sgd:
    case OptimizerKind::rowwise_adagrad:
      break;
  }
  return {w - learning_rate * gradient};
}

}  // namespace gradshard::detail
