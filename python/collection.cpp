// The lookups of a fixed list of features, on which the PyTorch modules are built.

#include <nanobind/stl/pair.h>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

struct PyFeatures {
  std::shared_ptr<SharedCluster> cluster;
  std::vector<Feature> features;
};

void construct_features(PyFeatures* self,
                        const std::vector<std::pair<PyTable, std::string>>& tables) {
  if (tables.empty()) detail::throw_error("Features requires at least one table");
  std::vector<Feature> features;
  features.reserve(tables.size());
  for (const auto& [table, mode] : tables)
    features.push_back({table.table, parse_enum<Pooling>("mode", mode, {"sum", "mean"})});
  new (self) PyFeatures{tables.front().first.cluster, std::move(features)};
}

template <bool kIsPooled>
PyFound find_features(const PyFeatures& self, const ArrayLike& ids, const Any& boundaries,
                      std::string_view layout, const Any& weights, bool weights_need_gradient,
                      const Any& dtype, int input_count, const std::vector<int>& input_indices,
                      const std::vector<std::int64_t>& id_counts) {
  const auto [id_tensor, framework] = import_array(ids, ArrayRole::indices);
  const FeatureBatch batch{
      id_tensor,
      import_optional_array(boundaries, ArrayRole::indices),
      parse_enum<BagLayout>("layout", layout, {"lengths", "offsets", "splits"}),
      import_optional_array(weights, ArrayRole::rows),
      input_count,
      input_indices,
      id_counts};
  const DType result_dtype = dtype.is_none() ? DType::float32 : parse_dtype(dtype);
  const auto find = [&](Cluster& cluster, Stream stream) {
    const FeatureOptions options{weights_need_gradient, result_dtype, stream};
    return kIsPooled ? cluster.pool_features(self.features, batch, options)
                     : cluster.lookup_features(self.features, batch, options);
  };
  return {self.cluster->run_locked(find), framework, !kIsPooled};
}

}  // namespace

void bind_features(nb::module_& module) {
  nb::class_<PyFeatures> type(module, "Features",
                              "Tables and pooling modes for lookups of concatenated features.");
  type.def("__init__", construct_features, "tables"_a);
  const auto def_lookup = [&](const char* name, auto function, const char* docstring) {
    type.def(name, function, "ids"_a, "boundaries"_a.none(), "layout"_a = "lengths",
             "weights"_a = nb::none(), "weights_need_gradient"_a = false, "dtype"_a = nb::none(),
             "input_count"_a = 1, "input_indices"_a = nb::tuple(), "id_counts"_a = nb::tuple(),
             docstring);
  };
  def_lookup("pool", find_features<true>,
             "Collective. The result and its gradient are one matrix, with all features' columns.");
  def_lookup("find", find_features<false>, "Collective. Returns each feature's rows.");
  module.def(
      "select_features",
      [](const PyFound& found, const std::vector<int>& indices) {
        return PyFound{select_features(found.found, indices), found.framework,
                       found.is_multi_table};
      },
      "found"_a, "indices"_a, "Returns a lookup whose push covers only these features.");
}

}  // namespace gradshard::python
