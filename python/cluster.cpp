// The Cluster class: construction, tables, lookups, steps and checkpoints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "python/bindings.h"
#include "python/cluster_options.h"

namespace gradshard::python {
namespace {

using Class = nb::class_<PyCluster>;
using Path = std::filesystem::path;
using TableIdsList = std::vector<std::pair<PyTable, ArrayLike>>;
using SteppedTables = std::optional<std::vector<PyTable>>;

struct PyPlan {
  Plan plan;
  ArrayFramework framework;
};

PyTable wrap_table(const PyCluster& self, const Table& table) {
  return {self.cluster, table, &table.options()};
}

std::vector<Table> unwrap_tables(const std::vector<PyTable>& tables) {
  std::vector<Table> handles;
  handles.reserve(tables.size());
  for (const PyTable& table : tables) handles.push_back(table.table);
  return handles;
}

/// Wraps a Cluster method that returns tables.
auto wrap_table_list(auto method) {
  return [method](const PyCluster& self) {
    return self.cluster->run_locked([&](Cluster& cluster, Stream) {
      std::vector<PyTable> tables;
      for (const Table& table : (cluster.*method)()) tables.push_back(wrap_table(self, table));
      return tables;
    });
  };
}

Reduction parse_reduction(std::string_view name) {
  return parse_enum<Reduction>("reduction", name, {"sum", "mean"});
}

void bind_constructors(Class& type) {
  type.def_static(
      "local",
      [](int thread_count) {
        return PyCluster{SharedCluster::create(Cluster::local({.threads = thread_count}))};
      },
      nb::kw_only(), "threads"_a = 0, "Creates a single-process cluster with one shard.");
  type.def_static(
      "mpi",
      [](int server_count, const Any& comm, int thread_count, double timeout,
         std::string_view consistency, int staleness, std::string_view gpu_transport,
         bool overlap_steps) {
        return PyCluster{SharedCluster::create_with_mpi(
            comm.is_none() ? std::nullopt : std::optional(nb::cast<int>(comm.attr("py2f")())),
            make_cluster_options(server_count, thread_count, timeout, consistency, staleness,
                                 gpu_transport, overlap_steps))};
      },
      "servers"_a = 0, nb::kw_only(), "comm"_a = nb::none(), "threads"_a = 0,
      "timeout"_a = get_default_timeout(), "consistency"_a = "sync", "staleness"_a = 0,
      "gpu_transport"_a = "automatic", "overlap_steps"_a = false,
      "Collective. Creates a cluster of all ranks, or of the mpi4py communicator `comm`.");
  type.def_static(
      "connect",
      [](const std::vector<std::string>& addresses, int worker_index, int worker_count,
         const std::string& job, std::string_view consistency, int staleness, bool read_only,
         const std::string& token, const std::optional<Path>& ca_file, int thread_count,
         double timeout) {
        const ConnectOptions options{
            worker_index, worker_count,        job,           parse_consistency(consistency),
            staleness,    read_only,           token,         ca_file.value_or(Path()),
            thread_count, to_timeout(timeout), is_interrupted};
        return PyCluster{SharedCluster::create(
            call_without_gil([&] { return Cluster::connect(addresses, options); }), true)};
      },
      "addresses"_a, nb::kw_only(), "worker"_a = 0, "workers"_a = 1, "job"_a = "",
      "consistency"_a = "sync", "staleness"_a = 0, "read_only"_a = false, "token"_a = "",
      "ca_file"_a = nb::none(), "threads"_a = 0, "timeout"_a = get_default_timeout(),
      "Connects to `gradshard serve`. `addresses` has each shard's 'host:port', in shard order.");
}

/// Wraps a Cluster method that takes `Arguments` and no stream.
template <class... Arguments>
auto wrap_locked_method(auto method) {
  return [method](const PyCluster& self, Arguments... arguments) {
    return self.cluster->run_locked(
        [&](Cluster& cluster, Stream) { return std::invoke(method, cluster, arguments...); });
  };
}

void bind_membership(Class& type) {
  type.def_prop_ro("rank", wrap_locked_method(&Cluster::rank))
      .def_prop_ro("workers", wrap_locked_method(&Cluster::workers))
      .def_prop_ro("shards", wrap_locked_method(&Cluster::shards))
      .def_prop_ro("is_worker", wrap_locked_method(&Cluster::is_worker))
      .def_prop_ro("is_service", wrap_locked_method(&Cluster::is_service))
      .def_prop_ro("consistency", wrap_locked_method([](const Cluster& cluster) {
                     return std::string(to_string(cluster.consistency()));
                   }))
      .def("__hash__",
           [](const PyCluster& self) { return std::hash<SharedCluster*>()(self.cluster.get()); })
      .def(
          "__eq__",
          [](const PyCluster& self, nb::handle other) {
            return nb::isinstance<PyCluster>(other) &&
                   nb::cast<const PyCluster&>(other).cluster == self.cluster;
          },
          "other"_a.none())
      .def_prop_ro("steps", wrap_locked_method(&Cluster::steps))
      .def("traffic", wrap_locked_method<int>(&Cluster::traffic), "rank"_a)
      .def("serve", wrap_locked_method([](Cluster& cluster) { cluster.serve(); }),
           "On a dedicated server, serves requests until every worker has closed.")
      .def("barrier", wrap_locked_method(&Cluster::barrier),
           "Waits until every worker has called it.")
      .def(
          "close", [](const PyCluster& self) { self.cluster->close_and_check(); },
          "Completes pending operations and leaves the cluster. Raises the error of an operation "
          "that was never waited for.")
      .def(
          "__enter__", [](nb::handle self) { return nb::borrow(self); },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def(
          "__exit__",
          [](const PyCluster& self, nb::handle /*type*/, nb::handle error, nb::handle /*trace*/) {
            const bool is_exit = PyErr_GivenExceptionMatches(error.ptr(), PyExc_SystemExit) != 0;
            const bool has_failed =
                is_exit ? static_cast<bool>(nb::bool_(error.attr("code"))) : !error.is_none();
            has_failed ? self.cluster->close(true) : self.cluster->close_and_check();
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none());
}

void bind_tables(Class& type) {
  const TableOptions defaults;
  type.def(
      "table",
      [=](const PyCluster& self, const std::string& name, std::int64_t row_count, std::int64_t dim,
          const Optimizer& optimizer, const Initializer& init, std::uint64_t seed,
          double weight_decay, std::optional<double> clip_norm,
          std::optional<std::int64_t> padding_id, const Any& device, const Any& dtype,
          const Any& wire, const std::optional<Hashed>& hashed) {
        TableOptions options{name, row_count, dim, optimizer, init, seed, weight_decay, clip_norm};
        options.padding_id = padding_id;
        options.device = parse_device(device);
        options.dtype = parse_dtype(dtype);
        options.wire = parse_dtype(wire);
        options.hashed = hashed;
        return self.cluster->run_locked(
            [&](Cluster& cluster, Stream) { return wrap_table(self, cluster.table(options)); });
      },
      "name"_a, nb::kw_only(), "rows"_a = 0, "dim"_a,
      "optimizer"_a.sig("Sgd()") = defaults.optimizer, "init"_a.sig("Normal()") = defaults.init,
      "seed"_a = defaults.seed, "weight_decay"_a = defaults.weight_decay,
      "clip_norm"_a = nb::none(), "padding_id"_a = nb::none(), "device"_a = "cpu",
      "dtype"_a = "float32", "wire"_a = "float32", "hashed"_a = nb::none(),
      "Collective. Creates the table, or returns the one that has exactly these options.");
  type.def(
      "find_table",
      [=](const PyCluster& self, std::string_view name) {
        return self.cluster->run_locked(
            [&](Cluster& cluster, Stream) { return wrap_table(self, cluster.find_table(name)); });
      },
      "name"_a);
  type.def("has_table", wrap_locked_method<std::string_view>(&Cluster::has_table), "name"_a,
           "Whether `tables` has one of this name.");
  type.def_prop_ro("tables", wrap_table_list(&Cluster::tables));
  type.def("get_pushed_tables", wrap_table_list(&Cluster::get_pushed_tables),
           "Returns the tables that this worker has pushed to since their last step.");
  type.def_prop_ro("has_pushes", wrap_locked_method([](const Cluster& cluster) {
                     return !cluster.get_pushed_tables().empty();
                   }));
  type.def_prop_ro("learning_rates", wrap_locked_method([](const Cluster& cluster) {
                     std::vector<double> rates;
                     for (const Table& table : cluster.tables())
                       rates.push_back(table.learning_rate());
                     return rates;
                   }),
                   "The `learning_rate` of each of `tables`.");
}

/// The arguments of a multi-table lookup, converted for the C++ API.
template <class Tables>
struct MultiTableArguments {
  Tables tables;
  ArrayFramework framework = ArrayFramework::numpy;
};

auto convert_arguments(const TableIdsList& tables) {
  MultiTableArguments<std::vector<TableIds>> arguments;
  for (const auto& [table, ids] : tables) {
    const auto [tensor, framework] = import_array(ids, ArrayRole::indices);
    arguments.tables.push_back({table.table, tensor});
    arguments.framework = framework;
  }
  return arguments;
}

auto convert_arguments(const std::vector<PyBags>& tables) {
  MultiTableArguments<std::vector<TableBags>> arguments;
  for (const auto& [table_bags, framework] : tables) {
    arguments.tables.push_back(table_bags);
    arguments.framework = framework;
  }
  return arguments;
}

auto convert_arguments(const PyPlan& plan) {
  return MultiTableArguments<Plan>{plan.plan, plan.framework};
}

/// Binds `start_lookup(cluster, tables, stream)` as a blocking and an `_async` method.
template <class Tables>
void bind_lookup(Class& type, const std::string& name, const char* docstring, auto start_lookup) {
  type.def(
      name.c_str(),
      [=](const PyCluster& self, const Tables& tables) {
        const auto arguments = convert_arguments(tables);
        const Found found = self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          return start_lookup(cluster, arguments.tables, stream).wait();
        });
        return PyFound{found, arguments.framework, true};
      },
      "tables"_a, docstring);
  type.def((name + "_async").c_str(),
           [=](const PyCluster& self, const Tables& tables) {
             const auto arguments = convert_arguments(tables);
             auto ticket = self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
               return start_lookup(cluster, arguments.tables, stream);
             });
             return wrap_ticket(self.cluster, std::move(ticket),
                                [framework = arguments.framework](const Found& found) {
                                  return PyFound{found, framework, true};
                                });
           },
           "tables"_a);
}

void bind_lookups(Class& type) {
  bind_lookup<TableIdsList>(type, "find", "Collective. Table.find for (table, ids) pairs.",
                            [](Cluster& cluster, const auto& tables, Stream stream) {
                              return cluster.lookup_async(tables, {stream});
                            });
  const auto pool = [](Cluster& cluster, const auto& tables, Stream stream) {
    return cluster.pool_async(tables, {stream});
  };
  bind_lookup<std::vector<PyBags>>(type, "pool", "Collective. Table.pool in several tables.", pool);
  bind_lookup<PyPlan>(type, "pool", "Collective. Pools a batch from Cluster.plan.", pool);
  type.def(
      "plan",
      [](const PyCluster& self, const std::vector<PyBags>& tables) {
        const auto arguments = convert_arguments(tables);
        return self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          return PyPlan{cluster.plan(arguments.tables, {stream}), arguments.framework};
        });
      },
      "tables"_a, "Runs the local phase of pool in advance.");
  type.def(
      "gradient_of_weights",
      [](const PyCluster& self, const PyFound& found, int index, const ArrayLike& gradient) {
        const auto rows = import_array(gradient, ArrayRole::rows);
        const Tensor result = self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          return cluster.gradient_of_weights(found.found, index, rows.tensor, {stream});
        });
        return export_array(result, rows.framework);
      },
      "found"_a, "index"_a, "gradient"_a,
      "Returns the gradient of the per-id weights of found[index], given the result's gradient.");
}

std::vector<Tensor> import_gradients(const PyFound& found, const Any& gradients) {
  if (!found.is_multi_table) return {import_array(gradients, ArrayRole::rows).tensor};
  std::vector<Tensor> tensors;
  for (const nb::handle gradient : gradients)
    tensors.push_back(import_array(gradient, ArrayRole::rows).tensor);
  return tensors;
}

/// Starts a step, and calls `handle_ticket(ticket)` before releasing the cluster lock.
auto start_step(const PyCluster& self, const PyFound* found, const Any& gradients,
                std::string_view reduction, bool raise_flag, const SteppedTables& tables,
                const auto& handle_ticket) {
  if (found != nullptr && tables)
    throw nb::type_error("step accepts `found` or `tables`, but not both");
  if ((found == nullptr) != gradients.is_none())
    throw nb::type_error("step requires both `found` and `gradients`, or neither");
  const auto rows = found != nullptr ? import_gradients(*found, gradients) : std::vector<Tensor>();
  const Reduction reduction_kind = parse_reduction(reduction);
  return self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
    const StepOptions options{reduction_kind, stream, raise_flag};
    if (tables) return handle_ticket(cluster.step_tables_async(unwrap_tables(*tables), options));
    return handle_ticket(found != nullptr ? cluster.step_async(found->found, rows, options)
                                          : cluster.step_async(options));
  });
}

void bind_steps(Class& type) {
  const auto def_step = [&](const char* name, auto function, const char* docstring) {
    type.def(name, function, "found"_a = nb::none(), "gradients"_a = nb::none(), nb::kw_only(),
             "reduction"_a = "sum", "raise_flag"_a = false, "tables"_a = nb::none(), docstring);
  };
  def_step(
      "step",
      [](const PyCluster& self, const PyFound* found, const Any& gradients,
         std::string_view reduction, bool raise_flag, const SteppedTables& tables) {
        return start_step(self, found, gradients, reduction, raise_flag, tables,
                          [](Ticket<StepReport> ticket) { return ticket.wait(); });
      },
      "Collective. Pushes `gradients`, if given, and applies one update to each pushed row of "
      "`tables`, or by default of all tables.");
  def_step(
      "step_async",
      [](const PyCluster& self, const PyFound* found, const Any& gradients,
         std::string_view reduction, bool raise_flag, const SteppedTables& tables) {
        auto ticket = start_step(self, found, gradients, reduction, raise_flag, tables,
                                 [](Ticket<StepReport> started) { return started; });
        return wrap_ticket(self.cluster, std::move(ticket),
                           [](StepReport report) { return report; });
      },
      "Non-blocking version of step.");
  type.def(
          "push",
          [](const PyCluster& self, const PyFound& found, const Any& gradients) {
            const std::vector<Tensor> rows = import_gradients(found, gradients);
            self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
              cluster.push(found.found, rows, {stream});
            });
          },
          "found"_a, "gradients"_a, "Atomically calls Table.push for each table of `found`.")
      .def(
          "discard_pushes",
          [](const PyCluster& self) {
            self.cluster->run_locked(
                [](Cluster& cluster, Stream stream) { cluster.discard_pushes({stream}); });
          },
          "Discards the gradients that this worker has pushed since its last step.");
  type.def(
      "compute_push_norms",
      [](const PyCluster& self, const std::vector<PyTable>& tables, double order,
         std::string_view reduction) {
        const Reduction reduction_kind = parse_reduction(reduction);
        return self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          return cluster.compute_push_norms(unwrap_tables(tables), {order, reduction_kind, stream});
        });
      },
      "tables"_a, nb::kw_only(), "order"_a = NormOptions().order, "reduction"_a = "sum",
      "Collective. Returns the norm of each table's pushes, combined over the workers.");
}

SaveOptions make_save_options(const nb::bytes& blob, const nb::bytes& dense_state) {
  return {.blob = {blob.c_str(), blob.size()},
          .dense_state = {dense_state.c_str(), dense_state.size()}};
}

void bind_checkpoints(Class& type) {
  type.def(
      "save",
      [](const PyCluster& self, const Path& directory, const nb::bytes& blob,
         const nb::bytes& dense_state) {
        SaveOptions options = make_save_options(blob, dense_state);
        self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          options.stream = stream;
          cluster.save(directory, options);
        });
      },
      "folder"_a, nb::kw_only(), "blob"_a = nb::bytes(""), "dense_state"_a = nb::bytes(""),
      "Collective. Saves all tables, this worker's `blob` of up to 64 KiB, and the first worker's "
      "`dense_state` of any size.");
  type.def(
      "save_next",
      [](const PyCluster& self, const Path& series, int keep_count, const nb::bytes& blob,
         const nb::bytes& dense_state) {
        SaveOptions options = make_save_options(blob, dense_state);
        return self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
          options.stream = stream;
          return cluster.save_next(series, keep_count, options);
        });
      },
      "series"_a, "keep"_a, nb::kw_only(), "blob"_a = nb::bytes(""),
      "dense_state"_a = nb::bytes(""),
      "Collective. Adds a checkpoint to a series, then removes all but the newest `keep`.");

  const auto def_load = [&](const char* name, auto load, const char* docstring) {
    type.def(
        name,
        [load](const PyCluster& self, const Path& directory,
               const std::optional<std::vector<std::string>>& tables, bool weights_only,
               const Any& device, bool strict) {
          const Device target_device = parse_device(device);
          return self.cluster->run_locked([&](Cluster& cluster, Stream stream) {
            return (cluster.*load)(directory,
                                   {tables, weights_only, target_device, stream, strict});
          });
        },
        "folder"_a, nb::kw_only(), "tables"_a = nb::none(), "weights_only"_a = false,
        "device"_a = "cpu", "strict"_a = true, docstring);
  };
  def_load("load", &Cluster::load, "Collective. Loads a checkpoint, creating missing tables.");
  def_load("load_newest", &Cluster::load_newest,
           "Collective. Loads the newest valid checkpoint of a series, if there is one.");
}

}  // namespace

void bind_cluster(nb::module_& module) {
  const nb::class_<PyPlan> plan(module, "Plan",
                                "A batch of bags, validated and sorted before its lookup.");
  Class type(module, "Cluster", "One rank's handle to a cluster, as a worker, a server or both.");
  bind_constructors(type);
  bind_membership(type);
  bind_tables(type);
  bind_lookups(type);
  bind_steps(type);
  bind_checkpoints(type);
}

}  // namespace gradshard::python
