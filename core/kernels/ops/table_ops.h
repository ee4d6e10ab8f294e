#pragma once

#include <cstdint>

#include "core/base/hash.h"
#include "core/embedding/initial_values.h"
#include "core/embedding/optimizer_update.h"
#include "core/embedding/placement.h"
#include "core/kernels/indices.h"

namespace gradshard::detail {

/// Overwrites distinct rows of a shard. Strides count four-byte words.
struct AssignRows {
  const std::int64_t* ids;  ///< A row whose id is kNoRow is skipped.
  const float* values;
  float* weights;
  std::int64_t stride;
  std::int64_t values_stride;
  Placement placement;
  DType values_dtype = DType::float32;
  DType dtype = DType::float32;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    const auto assign_rows = [&](auto copy_weight) {
      loop([copy_weight, op = *this](std::int64_t row, std::int64_t column) {
        if (op.ids[row] == kNoRow) return;
        copy_weight(op.values + row * op.values_stride,
                    op.weights + op.placement.get_slot(op.ids[row]) * op.stride, column);
      });
    };
    if (values_dtype == DType::float32 && dtype == DType::float32) {
      assign_rows([](const float* source, float* target, std::int64_t column) {
        target[column] = source[column];
      });
    } else {
      assign_rows([source_dtype = values_dtype, target_dtype = dtype](
                      const float* source, float* target, std::int64_t column) {
        write_weight(target, target_dtype, column, read_weight(source, source_dtype, column));
      });
    }
  }
};

/// Copies a contiguous matrix, except the rows whose id is kNoRow, which are uninitialised.
struct CopyUsedRows {
  const std::int64_t* ids;
  const float* source;
  float* target;
  std::int64_t dim;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    if (ids[row] != kNoRow) target[row * dim + column] = source[row * dim + column];
  }
};

struct FillColumns {
  float* matrix;
  std::int64_t stride;
  float value;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    matrix[row * stride + column] = value;
  }
};

struct InitialWeights {
  std::uint64_t seed = 0;
  Padding padding = {};
  bool is_normal = false;
  float offset = 0;
  float scale = 0;

  GRADSHARD_HOST_DEVICE float sample_weight(std::int64_t id, std::int64_t column) const {
    const std::uint64_t bits = generate_random_bits(generate_random_bits(seed, id), column);
    const float sample = is_normal ? sample_standard_normal(bits) : sample_unit_uniform(bits);
    return padding.matches_id(id) ? 0 : offset + scale * sample;
  }
};

/// Writes the initial weights of all slots of a shard, or of the `slots` of the given `keys`.
struct InitializeWeights {
  InitialWeights initial;
  float* weights;
  std::int64_t stride;
  DType dtype;
  Placement placement = {};
  int shard = 0;
  const std::int64_t* keys = nullptr;
  const std::int64_t* slots = nullptr;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    dispatch_weight_type(dtype, [&](auto zero) { initialize_rows<decltype(zero)>(loop); });
  }

  template <class T, class Loop>
  GRADSHARD_HOST_DEVICE void initialize_rows(const Loop& loop) const {
    const auto write_initial_weight = [op = *this](std::int64_t id, std::int64_t slot,
                                                   std::int64_t column) {
      reinterpret_cast<T*>(op.weights + slot * op.stride)[column] =
          round_to_nearest<T>(op.initial.sample_weight(id, column));
    };
    if (keys != nullptr) {
      loop([write_initial_weight, ids = keys, row_slots = slots](std::int64_t row,
                                                                 std::int64_t column) {
        write_initial_weight(ids[row], row_slots[row], column);
      });
    } else {
      loop([write_initial_weight, table_placement = placement, shard_index = shard](
               std::int64_t slot, std::int64_t column) {
        write_initial_weight(table_placement.get_row_id(shard_index, slot), slot, column);
      });
    }
  }
};

struct SetLearningRate {
  OptimizerStepState* step_state;
  double learning_rate;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t /*row*/, std::int64_t /*column*/) const {
    step_state->learning_rate = learning_rate;
  }
};

}  // namespace gradshard::detail
