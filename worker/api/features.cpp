#include "worker/training/features.h"

#include <gradshard/cluster.h>

#include "worker/api/worker.h"

namespace gradshard {

Found Cluster::find_features(Several<Feature> features, const FeatureBatch& batch,
                             const FeatureOptions& options, bool is_pooled) {
  const detail::StreamScope scope = get_worker()->begin_call(options.stream);
  auto table_indices = scope.get_context().make_vector<int>();
  table_indices.reserve(features.size());
  for (const Feature& feature : features) table_indices.push_back(get_table_index(feature.table));
  return worker_->lookups.finish_lookup(start_feature_lookup(
      worker_->training, worker_->lookups,
      detail::FeatureLookup{features, table_indices, batch, options, is_pooled}));
}

Found Cluster::pool_features(Several<Feature> features, const FeatureBatch& batch,
                             const FeatureOptions& options) {
  return find_features(features, batch, options, true);
}

Found Cluster::lookup_features(Several<Feature> features, const FeatureBatch& batch,
                               const FeatureOptions& options) {
  return find_features(features, batch, options, false);
}

Found select_features(const Found& found, std::span<const int> indices) {
  const detail::LookupState& lookup = found.lookups();
  for (const int index : indices) {
    if (!detail::is_index_in_range(index, std::ssize(lookup.table_indices)))
      detail::throw_error("a lookup of {} features has no feature {}", lookup.table_indices.size(),
                          index);
  }
  const auto select_elements = [&](auto& elements) {
    const auto all = std::move(elements);
    elements.clear();
    if (all.empty()) return;
    for (const int index : indices) elements.push_back(all[index]);
  };
  auto selected = std::make_shared<detail::LookupState>(lookup);
  select_elements(selected->table_indices);
  select_elements(selected->values);
  select_elements(selected->bags);
  select_elements(selected->ids);
  select_elements(selected->plans);
  select_elements(selected->distinct_rows);
  if (selected->joined) select_elements(selected->joined->offsets);
  return Found(selected);
}

}  // namespace gradshard
