// The Table class and its lookup results.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/typing.h>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

/// Runs `body(table, stream)` under the cluster lock.
auto run_locked(const PyTable& self, const auto& body) {
  return self.cluster->run_locked(
      [&](Cluster&, Stream stream) { return body(self.table, stream); });
}

DType parse_result_dtype(const Any& dtype) {
  return dtype.is_none() ? DType::float32 : parse_dtype(dtype);
}

struct LookupArguments {
  LookupArguments(const ArrayLike& ids, const Any& out, const Any& dtype)
      : ids(import_array(ids, ArrayRole::indices)),
        out(import_optional_array(out, ArrayRole::out)),
        dtype(parse_result_dtype(dtype)) {}

  FrameworkTensor<Tensor> ids;
  std::optional<Tensor> out;
  DType dtype;
};

PyFound find_into(const PyTable& self, const ArrayLike& ids, const Any& out, const Any& dtype) {
  const LookupArguments arguments(ids, out, dtype);
  const auto lookup = [&](const Table& table, Stream stream) {
    return table.lookup(arguments.ids.tensor, {arguments.out, stream, arguments.dtype});
  };
  return {run_locked(self, lookup), arguments.ids.framework};
}

PyFound find_rows(const PyTable& self, const ArrayLike& ids, const Any& out, const Any& dtype) {
  return find_into(self, ids, get_storage_owner(out), dtype);
}

Any lookup_rows(const PyTable& self, const ArrayLike& ids, const Any& out, const Any& dtype) {
  const PyFound rows = find_into(self, ids, out, dtype);
  return out.is_none() ? export_array(rows.found.values(), rows.framework) : out;
}

auto find_rows_async(const PyTable& self, const ArrayLike& ids, const Any& out, const Any& dtype) {
  const LookupArguments arguments(ids, get_storage_owner(out), dtype);
  auto ticket = run_locked(self, [&](const Table& table, Stream stream) {
    return table.lookup_async(arguments.ids.tensor, {arguments.out, stream, arguments.dtype});
  });
  return wrap_ticket(self.cluster, std::move(ticket),
                     [framework = arguments.ids.framework](const Found& found) {
                       return PyFound{found, framework};
                     });
}

PyBags make_table_bags(const PyTable& self, const PyRagged& bags, std::string_view mode,
                       const Any& weights, bool weights_need_gradient, const Any& out,
                       const Any& dtype) {
  return {
      {self.table,
       bags.tensor,
       {parse_enum<Pooling>("mode", mode, {"sum", "mean"}),
        import_optional_array(get_storage_owner(weights), ArrayRole::rows), weights_need_gradient,
        import_optional_array(get_storage_owner(out), ArrayRole::out), parse_result_dtype(dtype)}},
      bags.framework};
}

PyFound pool_rows(const PyTable& self, const PyRagged& bags, std::string_view mode,
                  const Any& weights, bool weights_need_gradient, const Any& out,
                  const Any& dtype) {
  const auto [table_bags, framework] =
      make_table_bags(self, bags, mode, weights, weights_need_gradient, out, dtype);
  const auto pool = [&](const Table& table, Stream stream) {
    return table.pool(table_bags.bags, table_bags.options, stream);
  };
  return {run_locked(self, pool), framework};
}

template <class Sparse>
void bind_sparse_calls(nb::class_<PyTable>& type) {
  using Wrapped = FrameworkTensor<Sparse>;
  const auto push = [](const PyTable& self, const Wrapped& gradient) {
    run_locked(self, [&](auto& table, Stream stream) { table.push(gradient.tensor, {stream}); });
  };
  const auto pull = [](const PyTable& self, const Wrapped& mask) {
    const Sparse result = run_locked(self, [&](const Table& table, Stream stream) {
      return table.sparse_mask(mask.tensor, {stream});
    });
    return Wrapped{result, mask.framework};
  };
  const auto pull_async = [](const PyTable& self, const Wrapped& mask) {
    auto ticket = run_locked(self, [&](const Table& table, Stream stream) {
      return table.sparse_mask_async(mask.tensor, {stream});
    });
    return wrap_ticket(
        self.cluster, std::move(ticket),
        [framework = mask.framework](const Sparse& result) { return Wrapped{result, framework}; });
  };
  type.def("push", push, "gradient"_a)
      .def("sparse_mask", pull, "mask"_a,
           "Collective. Returns the table's values at the indices of `mask`.")
      .def("sparse_mask_async", pull_async, "mask"_a);
}

void bind_results(nb::module_& module) {
  const auto get_values = [](const PyFound& self, int index) {
    const int size = self.found.size();
    if (index < -size || index >= size)
      throw nb::index_error(
          fmt::format("index {} is out of range for {} tables", index, size).c_str());
    return export_array(self.found.values(index < 0 ? index + size : index), self.framework);
  };
  nb::class_<PyFound>(module, "Found", "A lookup's rows, and the plan that routes their gradients.")
      .def_prop_ro(
          "values", [=](const PyFound& self) { return get_values(self, 0); },
          "The first table's rows.")
      .def("__getitem__", get_values)
      .def("__len__", [](const PyFound& self) { return self.found.size(); });

  const nb::class_<PyBags> bags(module, "Bags",
                                "One table's arguments for Cluster.pool, from Table.bags.");

  module.attr("Result") = nb::type_var("Result");
  nb::class_<PyTicket>(module, "Ticket", "A handle to an asynchronous operation.", nb::is_generic(),
                       nb::sig("class Ticket(typing.Generic[Result])"))
      .def(
          "wait", [](const PyTicket& self) { return self.wait(); },
          nb::sig("def wait(self) -> Result"),
          "Waits for the operation, and returns its result or raises its error.");
}

void bind_properties(nb::class_<PyTable>& type) {
  const auto bind_option = [&]<class T>(const char* name, T TableOptions::* member) {
    type.def_prop_ro(name, [member](const PyTable& self) { return self.options->*member; });
  };
  bind_option("name", &TableOptions::name);
  bind_option("rows", &TableOptions::rows);
  bind_option("dim", &TableOptions::dim);
  bind_option("optimizer", &TableOptions::optimizer);
  bind_option("padding_id", &TableOptions::padding_id);
  bind_option("hashed", &TableOptions::hashed);
  bind_option("init", &TableOptions::init);
  bind_option("seed", &TableOptions::seed);
  bind_option("weight_decay", &TableOptions::weight_decay);
  bind_option("clip_norm", &TableOptions::clip_norm);
  const auto wrap_getter = [](auto getter) {
    return [getter](const PyTable& self) {
      return run_locked(self, [&](const Table& table, Stream) { return (table.*getter)(); });
    };
  };
  type.def_prop_ro("dtype", [](const PyTable& self) { return to_string(self.options->dtype); })
      .def_prop_ro("wire", [](const PyTable& self) { return to_string(self.options->wire); })
      .def_prop_ro("has_pushes", wrap_getter(&Table::has_pushes),
                   "Whether this worker has pushed to it since its last step.")
      .def_prop_ro("optimizer_state_dim", wrap_getter(&Table::optimizer_state_dim),
                   "The number of optimizer state values in a row.")
      .def_prop_ro("device", [](const PyTable& self) { return to_string(self.options->device); })
      .def_prop_ro("was_found_trained", wrap_getter(&Table::was_found_trained),
                   "Whether a service had already updated it when this worker connected.")
      .def_prop_ro("was_found_unassigned", wrap_getter(&Table::was_found_unassigned),
                   "Whether a service had it without any step or complete assignment when this "
                   "worker connected. This worker's next assignment or load resets it.")
      .def_prop_ro("configured_learning_rate", wrap_getter(&Table::configured_learning_rate),
                   "The last value assigned to `learning_rate`, or else the optimizer's `lr`.")
      .def_prop_ro("cluster", [](const PyTable& self) { return PyCluster{self.cluster}; })
      .def_prop_rw("learning_rate", wrap_getter(&Table::learning_rate),
                   [](const PyTable& self, double learning_rate) {
                     run_locked(self, [&](const Table& table, Stream stream) {
                       table.set_learning_rate(learning_rate, {stream});
                     });
                   })
      .def_prop_rw("beta1", wrap_getter(&Table::beta1),
                   [](const PyTable& self, double beta1) {
                     run_locked(self, [&](const Table& table, Stream stream) {
                       table.set_beta1(beta1, {stream});
                     });
                   })
      .def_prop_ro("loaded_step", wrap_getter(&Table::loaded_step),
                   "The step of the checkpoint that this worker last loaded into it.")
      .def_prop_ro(
          "uid", [](const PyTable& self) { return self.table.uid(); },
          "The same for all handles of a table, and never reused in this process.")
      .def("__hash__", [](const PyTable& self) { return self.table.uid(); })
      .def(
          "__eq__",
          [](const PyTable& self, nb::handle other) {
            return nb::isinstance<PyTable>(other) &&
                   nb::cast<const PyTable&>(other).table.uid() == self.table.uid();
          },
          "other"_a.none())
      .def("__repr__", [](const PyTable& self) {
        return nb::str("Table({!r}, rows={}, dim={}, optimizer={})")
            .format(self.options->name, self.options->rows, self.options->dim,
                    self.options->optimizer);
      });
}

/// Wraps a Table method that takes `Arguments` and StreamOptions.
template <class... Arguments>
auto wrap_stream_method(auto method) {
  return [method](const PyTable& self, Arguments... arguments) {
    return run_locked(self, [&](const Table& table, Stream stream) {
      return std::invoke(method, table, arguments..., StreamOptions{stream});
    });
  };
}

/// Wraps a Table method that takes ids, their rows and StreamOptions.
auto wrap_assignment(auto method) {
  return [method](const PyTable& self, const ArrayLike& ids, const ArrayLike& values) {
    const Tensor id_tensor = import_array(ids, ArrayRole::indices).tensor;
    const Tensor rows = import_array(values, ArrayRole::rows).tensor;
    wrap_stream_method<const Tensor&, const Tensor&>(method)(self, id_tensor, rows);
  };
}

void scale_pushes(const PyTable& self, const ArrayLike& factor) {
  const auto scale_by = [&](const auto& value) {
    run_locked(self,
               [&](const Table& table, Stream stream) { table.scale_pushes(value, {stream}); });
  };
  if (nb::isinstance<nb::float_>(factor) || nb::isinstance<nb::int_>(factor))
    return scale_by(nb::cast<double>(factor));
  scale_by(import_array(factor, ArrayRole::rows).tensor);
}

void bind_push_calls(nb::class_<PyTable>& type) {
  type.def("discard_pushes", wrap_stream_method(&Table::discard_pushes),
           "Discards the gradients that this worker has pushed to it since its last step.")
      .def("scale_pushes", scale_pushes, "factor"_a,
           "Multiplies those gradients by a number, or by an array of one element.")
      .def(
          "read_pushes",
          [](const PyTable& self) {
            const auto [ids, values] = wrap_stream_method(&Table::read_pushes)(self);
            return std::pair(export_array(ids, ArrayFramework::numpy),
                             export_array(values, ArrayFramework::numpy));
          },
          "Returns the distinct ids and the rows of the sum of those gradients.");
}

void bind_optimizer_state(nb::class_<PyTable>& type) {
  type.def(
          "read_optimizer_state",
          [](const PyTable& self, const ArrayLike& ids) {
            const auto [tensor, framework] = import_array(ids, ArrayRole::indices);
            const auto read_state = wrap_stream_method<const Tensor&>(&Table::read_optimizer_state);
            return export_array(read_state(self, tensor), framework);
          },
          "ids"_a, "Collective. Returns `optimizer_state_dim` values for each id, on the host.")
      .def("assign_optimizer_state", wrap_assignment(&Table::assign_optimizer_state), "ids"_a,
           "state"_a, "Collective. Overwrites optimizer state, but not weights.")
      .def("read_step_count", wrap_stream_method(&Table::read_step_count),
           "Collective. Returns the number of steps that have pushed to the table.")
      .def("set_step_count", wrap_stream_method<std::int64_t>(&Table::set_step_count),
           "step_count"_a, "Collective. All workers pass the same value.");
}

void bind_key_calls(nb::class_<PyTable>& type) {
  type.def(
      "list_keys",
      [](const PyTable& self) {
        return export_array(
            run_locked(self, [](const Table& table, Stream) { return table.list_keys(); }),
            ArrayFramework::numpy);
      },
      "Collective. Returns a hashed table's keys that have a row, in ascending order.");
  type.def(
      "erase_keys",
      [](const PyTable& self, const ArrayLike& keys) {
        const Tensor ids = import_array(keys, ArrayRole::indices).tensor;
        run_locked(self,
                   [&](const Table& table, Stream stream) { table.erase_keys(ids, {stream}); });
      },
      "keys"_a, "Collective. Removes keys from a hashed table.");
  type.def(
      "read_key_counters",
      [](const PyTable& self) {
        const auto [keys, counters] =
            run_locked(self, [](const Table& table, Stream) { return table.read_key_counters(); });
        return std::pair(export_array(keys, ArrayFramework::numpy),
                         export_array(counters, ArrayFramework::numpy));
      },
      "Collective. Returns all keys of a hashed table, and their idle step and occurrence counts.");
  type.def(
      "assign_key_counters",
      [](const PyTable& self, const ArrayLike& keys, const ArrayLike& counters) {
        const Tensor ids = import_array(keys, ArrayRole::indices).tensor;
        const Tensor values = import_array(counters, ArrayRole::indices).tensor;
        run_locked(self, [&](const Table& table, Stream stream) {
          table.assign_key_counters(ids, values, {stream});
        });
      },
      "keys"_a, "counters"_a, "Collective. Restores the result of read_key_counters.");
}

}  // namespace

void bind_table(nb::module_& module) {
  bind_results(module);
  nb::class_<PyTable> type(module, "Table", "A worker's handle to a sharded table.");
  bind_properties(type);

  const auto def_lookup = [&](const char* name, auto function, const char* docstring) {
    type.def(name, function, "ids"_a, nb::kw_only(), "out"_a = nb::none(), "dtype"_a = nb::none(),
             docstring);
  };
  def_lookup("lookup", lookup_rows, "Collective. Returns one row for each id.");
  def_lookup("find", find_rows, "Collective. Like lookup, but keeps the plan for a push.");
  def_lookup("find_async", find_rows_async, "Non-blocking version of find.");

  const auto def_pooling = [&](const char* name, auto function, const char* docstring) {
    type.def(name, function, "bags"_a, nb::kw_only(), "mode"_a = "sum", "weights"_a = nb::none(),
             "weights_need_gradient"_a = false, "out"_a = nb::none(), "dtype"_a = nb::none(),
             docstring);
  };
  def_pooling("pool", pool_rows, "Collective. Like find, but returns each bag's sum or mean.");
  def_pooling("bags", make_table_bags, "Packs pool's arguments for Cluster.pool or Cluster.plan.");

  type.def(
      "push",
      [](const PyTable& self, const PyFound& found, const ArrayLike& gradients) {
        const Tensor rows = import_array(gradients, ArrayRole::rows).tensor;
        run_locked(self, [&](const Table& table, Stream stream) {
          table.push(found.found, rows, {stream});
        });
      },
      "found"_a, "gradients"_a, "Adds gradients to this worker's next step.");
  bind_sparse_calls<SelectedRows>(type);
  bind_sparse_calls<CooTensor>(type);
  bind_sparse_calls<CompressedTensor>(type);

  bind_push_calls(type);
  bind_optimizer_state(type);
  bind_key_calls(type);

  type.def("assign", wrap_assignment(&Table::assign), "ids"_a, "weights"_a,
           "Collective. Overwrites weights, but not optimizer state.")
      .def(
          "assign_all",
          [](const PyTable& self, const Any& weights) {
            const Tensor rows = import_optional_array(weights, ArrayRole::rows).value_or(Tensor());
            run_locked(
                self, [&](const Table& table, Stream stream) { table.assign_all(rows, {stream}); });
          },
          "weights"_a.none(), "Collective. All workers but one may pass None.");
}

}  // namespace gradshard::python
