#pragma once

#include <gradshard/table.h>

#include <cstdint>
#include <optional>
#include <span>

namespace gradshard {

/// One table's part of `Cluster::pool_features` or `lookup_features`. Features may share a table.
struct Feature {
  Table table;
  Pooling pooling = Pooling::sum;
};

/// The meaning of `FeatureBatch::boundaries`.
enum class BagLayout : std::uint8_t {
  lengths,  ///< Each bag's number of ids.
  offsets,  ///< The position of each bag's first id.
  splits    ///< The offsets, followed by the number of ids.
};

/// The concatenated bags of several inputs, each with the same number of bags. This is the layout
/// of TorchRec's KeyedJaggedTensor.
struct FeatureBatch {
  /// A vector or, for pooling without `boundaries`, a matrix with a row for each bag.
  Tensor ids;
  /// An int32 or int64 vector. `lookup_features` only needs it to compute `id_counts`.
  std::optional<Tensor> boundaries = {};
  BagLayout layout = BagLayout::lengths;
  /// For pooling: a factor for each id's row.
  std::optional<Tensor> weights = {};
  int input_count = 1;
  /// The input of each feature. By default, feature `i` reads input `i`.
  std::span<const int> input_indices = {};
  /// Each input's number of ids. If it is empty, a call with several inputs on a GPU waits for
  /// them.
  std::span<const std::int64_t> id_counts = {};
};

struct FeatureOptions {
  /// For these two, see PoolOptions.
  bool weights_need_gradient = false;
  DType dtype = DType::float32;
  Stream stream = nullptr;
};

/// Returns a lookup whose push covers only the features at `indices`. If it is pooled, its gradient
/// still has the columns of all features.
Found select_features(const Found& found, std::span<const int> indices);

}  // namespace gradshard
