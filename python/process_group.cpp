// Clusters of the ranks of a torch.distributed process group.

#include "python/cluster_options.h"

namespace gradshard::python {
namespace {

/// `source` is a `_process_group.Rendezvous`, and must outlive the result.
Rendezvous convert_rendezvous(nb::handle source) {
  const auto all_gather = [source](const std::string& bytes) {
    const nb::gil_scoped_acquire gil;
    const nb::object gathered = source.attr("all_gather")(nb::bytes(bytes.data(), bytes.size()));
    std::vector<std::string> records;
    for (const nb::handle item : gathered) {
      const auto record = nb::cast<nb::bytes>(item);
      records.emplace_back(record.c_str(), record.size());
    }
    return records;
  };
  return {.rank = nb::cast<int>(source.attr("rank")),
          .size = nb::cast<int>(source.attr("size")),
          .all_gather = all_gather,
          .interface_name = nb::cast<std::string>(source.attr("interface_name")),
          .coordinator_host = nb::cast<std::string>(source.attr("coordinator_host"))};
}

PyCluster create_from_process_group(const Any& group, int server_count, int thread_count,
                                    double timeout, std::string_view consistency, int staleness,
                                    std::string_view gpu_transport, bool overlap_steps) {
  const ClusterOptions options = make_cluster_options(
      server_count, thread_count, timeout, consistency, staleness, gpu_transport, overlap_steps);
  nb::module_::import_("gradshard._nccl").attr("select_packaged_library")();
  const nb::object source =
      nb::module_::import_("gradshard._process_group").attr("Rendezvous")(group, timeout);
  const Rendezvous rendezvous = convert_rendezvous(source);
  return {SharedCluster::create(
      call_without_gil([&] { return Cluster::from_rendezvous(rendezvous, options); }),
      /*can_outlive_python=*/true)};
}

}  // namespace

void bind_process_group(nb::module_& /*module*/) {
  auto type = nb::borrow<nb::class_<PyCluster>>(nb::type<PyCluster>());
  type.def_static("from_process_group", create_from_process_group, "group"_a = nb::none(),
                  nb::kw_only(), "servers"_a = 0, "threads"_a = 0,
                  "timeout"_a = get_default_timeout(), "consistency"_a = "sync", "staleness"_a = 0,
                  "gpu_transport"_a = "automatic", "overlap_steps"_a = true,
                  "Collective. Creates a cluster of the ranks of a torch.distributed process "
                  "group, by default of all ranks. It requires no MPI.");
  type.def_prop_ro(
      "overlaps_steps",
      [](const PyCluster& self) {
        return self.cluster->run_locked(
            [](Cluster& cluster, Stream) { return cluster.overlaps_steps(); });
      },
      "Whether a progress thread finishes step_async while the caller computes.");
}

}  // namespace gradshard::python
