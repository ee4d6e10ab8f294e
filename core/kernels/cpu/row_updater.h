#pragma once

#include <array>
#include <atomic>
#include <bit>

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/row_sums.h"

namespace gradshard::detail::cpu {

/// Uses 16 lanes at any vector width, so that every instruction set rounds identically.
template <class Sum>
Sum sum_squares(const float* row, std::int64_t dim, float scale) {
  constexpr int kLaneCount = 16;
  std::array<Sum, kLaneCount> lanes{};
  const auto add_squares = [&](std::int64_t first, std::int64_t count) {
#pragma omp simd
    for (std::int64_t lane = 0; lane < count; ++lane) {
      const Sum value = row[first + lane] * scale;
      lanes[lane] += value * value;
    }
  };
  const std::int64_t vectorized_count = dim / kLaneCount * kLaneCount;
  for (std::int64_t first = 0; first < vectorized_count; first += kLaneCount)
    add_squares(first, kLaneCount);
  add_squares(vectorized_count, dim - vectorized_count);
#pragma GCC unroll 4
  for (int width = kLaneCount / 2; width > 0; width /= 2) {
#pragma omp simd
    for (int lane = 0; lane < width; ++lane) lanes[lane] += lanes[lane + width];
  }
  return lanes[0];
}

template <class Body>
void dispatch_optimizer_kind(OptimizerKind optimizer_kind, const Body& body) {
  if (optimizer_kind == OptimizerKind::sgd) body.template operator()<OptimizerKind::sgd>();
  if (optimizer_kind == OptimizerKind::adagrad) body.template operator()<OptimizerKind::adagrad>();
  if (optimizer_kind == OptimizerKind::rowwise_adagrad)
    body.template operator()<OptimizerKind::rowwise_adagrad>();
  if (optimizer_kind == OptimizerKind::adam) body.template operator()<OptimizerKind::adam>();
  if (optimizer_kind == OptimizerKind::ftrl) body.template operator()<OptimizerKind::ftrl>();
}

/// Updates the rows of a table whose weights have type `Weight`. For use by one thread.
template <OptimizerKind kOptimizerKind, class Weight, class Dim>
class RowUpdater {
 public:
  RowUpdater(const UpdateKernelArgs& args, Dim dim)
      : rows_(args.table.rows),
        accumulators_(args.table.accumulators),
        coefficients_(args.table.step_state->coefficients),
        scale_(args.scale),
        skipped_row_count_(args.skipped_row_count),
        dim_(dim),
        backup_(static_cast<float*>(
            get_thread_scratch(ScratchPurpose::backup, 3 * dim * sizeof(float)))) {}

  float* get_row(std::int64_t slot) const { return rows_ + slot * get_row_stride(); }

  void prefetch_row(std::int64_t slot) const {
    cpu::prefetch_bytes(get_row(slot), get_row_stride() * sizeof(float));
    if (kOptimizerKind == OptimizerKind::rowwise_adagrad) prefetch_line(accumulators_ + slot);
  }

  /// Updates the slot's state and sets each of `weights` to `round_weight(weight, column)`. If a
  /// result is not finite, it leaves the table unchanged, counts the row and returns false. For a
  /// half-precision table `weights` is a float32 copy, which is not restored.
  template <class RoundWeight>
  bool update_row(std::int64_t slot, float* weights, const float* gradient,
                  const RoundWeight& round_weight) const {
    const OptimizerCoefficients& coefficients = coefficients_;
    const std::int64_t dim = dim_;
    float scale = scale_;
    if (coefficients.clip_norm > 0)
      scale = clip_gradient_scale(coefficients, scale, sum_squares<double>(gradient, dim, 1));
    RowwiseStep rowwise{0, coefficients.learning_rate};
    if constexpr (kOptimizerKind == OptimizerKind::rowwise_adagrad) {
      rowwise = compute_rowwise_step(coefficients, accumulators_[slot],
                                     sum_squares<float>(gradient, dim, scale), dim);
    }

    // Hides `pitch`, or GCC treats the arrays as one with gaps and leaves the last vector scalar.
    std::int64_t pitch = dim;
    asm("" : "+r"(pitch));
    float* first_moment = get_row(slot) + get_weight_word_count(dtype_of<Weight>(), pitch);
    float* second_moment = first_moment + (kMomentCount > 1 ? pitch : 0);
    float* backup = backup_;
    const auto update_column = [&](int column) {
      ElementState element{weights[column]};
      if (!kIsHalf) backup[column] = element.weight;
      if (kMomentCount > 0) element.first_moment = backup[pitch + column] = first_moment[column];
      if (kMomentCount > 1)
        element.second_moment = backup[2 * pitch + column] = second_moment[column];
      element = update_element(kOptimizerKind, coefficients, rowwise.learning_rate, element,
                               gradient[column] * scale);
      const float rounded = weights[column] = round_weight(element.weight, column);
      if (kMomentCount > 0) first_moment[column] = element.first_moment;
      if (kMomentCount > 1) second_moment[column] = element.second_moment;
      const float probe = probe_finiteness(element, kMomentCount);
      return std::bit_cast<std::uint32_t>(kIsHalf ? probe * probe_overflow<Weight>(rounded)
                                                  : probe);
    };
    std::uint32_t probes = 0;
#pragma omp simd reduction(| : probes)
    for (int column = 0; column < static_cast<int>(dim); ++column) probes |= update_column(column);

    if (std::bit_cast<float>(probes) == 0 && is_finite(rowwise.accumulator)) [[likely]] {
      if (kOptimizerKind == OptimizerKind::rowwise_adagrad)
        accumulators_[slot] = rowwise.accumulator;
      return true;
    }
    if (!kIsHalf) std::memcpy(weights, backup, dim * sizeof(float));
    std::memcpy(first_moment, backup + dim, kMomentCount * dim * sizeof(float));
    ++std::atomic_ref(*skipped_row_count_);
    return false;
  }

 private:
  static constexpr int kMomentCount = get_moment_count(kOptimizerKind);
  static constexpr bool kIsHalf = !std::is_same_v<Weight, float>;

  std::int64_t get_row_stride() const {
    return get_row_word_count(kOptimizerKind, dtype_of<Weight>(), dim_);
  }

  float* rows_;
  float* accumulators_;
  OptimizerCoefficients coefficients_;
  float scale_;
  std::int64_t* skipped_row_count_;
  Dim dim_;
  float* backup_;
};

}  // namespace gradshard::detail::cpu
