#pragma once

#include <gradshard/bags.h>

#include <memory>
#include <optional>
#include <span>

#include "core/embedding/row_plan.h"
#include "worker/client/pending_call.h"

namespace gradshard::detail {

/// How one table's ids are pooled.
struct PoolingSpec {
  std::int64_t get_bag_count() const { return splits.numel() - 1; }

  Tensor splits;
  Pooling pooling = Pooling::sum;
  Tensor weights = {};      ///< Empty for none.
  bool keeps_rows = false;  ///< For the gradient of the weights.
  Tensor divisors = {};     ///< Of a mean. The lookup computes them.
  /// With `keeps_rows`, a lookup that has no distinct rows keeps its ids and each one's row.
  Tensor kept_ids = {};
  Tensor kept_rows = {};
};

/// One table's part of a lookup, as the user requests it.
struct LookupPart {
  int table_index = 0;
  Tensor ids;
  std::optional<Tensor> output = {};
  DType dtype = DType::float32;
  std::optional<PoolingSpec> bags = {};  ///< All parts of a lookup have them, or none.
};

/// The state of a `Plan`. It owns its parts' ids and weights.
struct PlannedBags {
  PlannedBags(Context& context, std::uint64_t catalog_id)
      : catalog_id(catalog_id),
        parts(context.make_vector<LookupPart>()),
        plans(context.make_vector<RowPlan>()) {}

  std::uint64_t catalog_id;
  PooledVector<LookupPart> parts;
  PooledVector<RowPlan> plans;
};

/// The one result of pooled features, whose columns the parts' results view.
struct JoinedResult {
  struct PartOffsets {
    std::int64_t first_column = 0;
    std::int64_t first_id = 0;  ///< Within the batch.
  };

  Tensor matrix = {};
  std::int64_t id_count = 0;  ///< Of the batch.
  PooledVector<PartOffsets> offsets;
};

/// The state of a `Found`. Each list that is not empty has an element for each part.
struct LookupState {
  LookupState(Context& context, std::uint64_t catalog_id)
      : catalog_id(catalog_id),
        table_indices(context.make_vector<int>()),
        values(context.make_vector<Tensor>()),
        bags(context.make_vector<PoolingSpec>()),
        ids(context.make_vector<Tensor>()),
        plans(context.make_vector<RowPlan>()),
        distinct_rows(context.make_vector<Tensor>()) {}

  /// The results as the user sees them. Each has one gradient.
  std::span<const Tensor> get_results() const {
    return joined ? std::span(&joined->matrix, 1) : std::span(values);
  }

  std::uint64_t catalog_id;
  PooledVector<int> table_indices;
  PooledVector<Tensor> values;
  PooledVector<PoolingSpec> bags;  ///< It owns their weights.
  /// A push needs the plans. A local lookup that needed none keeps the ids instead.
  PooledVector<Tensor> ids;
  PooledVector<RowPlan> plans;
  /// The plans' rows as their tables store them, while they are needed.
  PooledVector<Tensor> distinct_rows;
  std::optional<JoinedResult> joined;

  std::shared_ptr<PendingCall> pull;  ///< Until the lookup is finished.
};

}  // namespace gradshard::detail
