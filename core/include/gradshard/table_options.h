#pragma once

#include <gradshard/device.h>
#include <gradshard/dtype.h>

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

namespace gradshard {

// Optimizers. docs/api.md has their formulas.

/// As torch.optim.SGD without momentum.
struct Sgd {
  double lr = 1e-3;
};

/// As torch.optim.Adagrad.
struct Adagrad {
  double lr = 1e-2;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};

/// As FBGEMM's: Adagrad with one accumulator per row.
struct RowwiseAdagrad {
  double lr = 1e-2;
  double eps = 1e-8;
};

/// As torch.optim.SparseAdam.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
};

/// As keras.optimizers.Ftrl.
struct Ftrl {
  double lr = 1e-3;
  double initial_accumulator_value = 0.1;
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
};

using Optimizer = std::variant<Sgd, Adagrad, RowwiseAdagrad, Adam, Ftrl>;

// Initial weights. Each depends only on the seed, the table's name, its row and its column.

struct Zeros {};

struct Uniform {
  double low = -0.05;
  double high = 0.05;
};

struct Normal {
  double mean = 0;
  double stddev = 0.01;
};

using Initializer = std::variant<Zeros, Uniform, Normal>;

/// A table whose ids are arbitrary 64-bit keys. Each step that pushes a key counts as one
/// occurrence of it. Only the steps in which some worker pushed to this table are counted.
struct Hashed {
  /// The occurrence that allocates the key's row, and is the first whose gradient is applied.
  std::int64_t admit_after = 1;
  /// A key and its occurrence count are evicted after this many steps without an occurrence.
  std::optional<std::int64_t> evict_after = {};
  /// Bytes on each shard. By default, only the process's memory budget limits the table.
  std::optional<std::int64_t> memory_limit = {};
};

struct TableOptions {
  /// 1 to 255 bytes of UTF-8.
  std::string name = {};
  /// 0 for a hashed table.
  std::int64_t rows = 0;
  std::int64_t dim = 0;
  Optimizer optimizer = Sgd{};
  Initializer init = Normal{};
  std::uint64_t seed = 0;
  /// Decoupled: a touched row is multiplied by `1 - lr * weight_decay` before its update.
  double weight_decay = 0;
  /// A row's gradient, once combined over the workers, is scaled down to this Euclidean norm.
  std::optional<double> clip_norm = {};
  /// This row starts as zeros and is never updated.
  std::optional<std::int64_t> padding_id = {};
  /// The device on which the shards store the table.
  Device device = Device::cpu();
  /// The weights' dtype: float32, or float16 or bfloat16 with stochastic rounding.
  DType dtype = DType::float32;
  /// With bfloat16, each worker's summed gradient is rounded to bfloat16, even for a local shard.
  DType wire = DType::float32;
  /// A hashed table is stored on the host.
  std::optional<Hashed> hashed = {};
};

}  // namespace gradshard
