// RaggedTensor, with k2's method names and pickle state.

#include <nanobind/stl/pair.h>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

using Class = nb::class_<PyRagged>;

/// `axes` has one array per axis after the first. A single array needs no enclosing list.
std::vector<Tensor> import_axes(const Any& axes) {
  const bool is_single_array =
      !(nb::isinstance<nb::list>(axes) || nb::isinstance<nb::tuple>(axes)) || nb::len(axes) == 0 ||
      nb::isinstance<nb::int_>(axes[0]);
  if (is_single_array) return {import_array(axes, ArrayRole::indices).tensor};
  std::vector<Tensor> tensors;
  for (const nb::handle axis : axes)
    tensors.push_back(import_array(axis, ArrayRole::indices).tensor);
  return tensors;
}

/// `construct(axes, values, options)` returns the tensor. Autograd still tracks PyTorch `values`.
PyRagged make_ragged(const Any& axes, const nb::object& values, const auto& construct) {
  const std::vector<Tensor> axis_tensors = import_axes(axes);
  const auto elements = import_array(get_storage_owner(values), ArrayRole::ragged_values);
  const auto body = [&](const RunOptions& options) {
    return construct(axis_tensors, elements.tensor, options);
  };
  // Ids of another dtype have been converted.
  const bool keeps_values =
      elements.framework == ArrayFramework::torch &&
      values.attr("dtype").is(export_dtype(elements.framework, elements.tensor.dtype()));
  return PyRagged({run_operation(elements.tensor.device(), body), elements.framework},
                  keeps_values ? nb::borrow<Any>(values) : Any());
}

PyRagged from_row_splits(const Any& row_splits, const ArrayLike& values) {
  return make_ragged(row_splits, values,
                     [](const auto&... arguments) { return RaggedTensor(arguments...); });
}

RaggedTensor parse_lists(const Any& lists, const Any& dtype) {
  const auto type = dtype.is_none() ? std::nullopt : std::optional(parse_dtype(dtype));
  if (nb::isinstance<nb::str>(lists))
    return RaggedTensor::parse(nb::cast<std::string_view>(lists), type);
  const auto [splits, values] = nb::cast<std::pair<Any, ArrayLike>>(get_package_function(
      "_arrays", "flatten_lists")(lists, type ? nb::cast(to_string(*type)) : nb::none()));
  return from_row_splits(splits, values).tensor;
}

void construct_ragged(PyRagged* self, const Any& lists, const Any& dtype, const Any& device) {
  const RaggedTensor tensor = parse_lists(lists, dtype);
  const ArrayFramework framework = infer_framework(dtype, ArrayFramework::numpy);
  new (self) PyRagged(device.is_none() ? FrameworkTensor<RaggedTensor>{tensor, framework}
                                       : copy_to_device(tensor, framework, device));
}

Any get_item(const PyRagged& self, const Any& index) {
  const auto wrap_result = [&](const RaggedTensor& tensor) {
    return nb::borrow<Any>(nb::cast(PyRagged({tensor, self.framework})));
  };
  const Tensor indices = import_array(index, ArrayRole::indices).tensor;
  if (indices.rank() > 0) return wrap_result(invoke_method(self, &RaggedTensor::select, indices));
  const std::int64_t list_count = self.tensor.dim0();
  auto list_index = nb::cast<std::int64_t>(index.attr("__index__")());
  if (list_index < -list_count || list_index >= list_count)
    throw nb::index_error(
        fmt::format("index {} is out of range for {} lists", list_index, list_count).c_str());
  if (list_index < 0) list_index += list_count;
  if (self.tensor.num_axes() == 2)
    return export_array(invoke_method(self, &RaggedTensor::row, list_index), self.framework);
  return wrap_result(invoke_method(self, &RaggedTensor::at, list_index));
}

void bind_constructors(Class& type) {
  type.def("__init__", construct_ragged, "lists"_a, "dtype"_a = nb::none(), "device"_a = nb::none(),
           "From nested lists, or text such as '[[1 2] [] [3]]'.")
      .def_static("from_row_splits", from_row_splits, "row_splits"_a, "values"_a,
                  "Copies the splits, and shares the values.")
      .def_static(
          "from_row_ids",
          [](const Any& row_ids, const ArrayLike& values, std::optional<std::int64_t> dim0) {
            return make_ragged(row_ids, values, [&](auto& ids, auto& elements, auto& options) {
              return RaggedTensor::from_row_ids(ids, elements, dim0, options);
            });
          },
          "row_ids"_a, "values"_a, "dim0"_a = nb::none())
      .def("__getstate__",
           [](PyRagged& self) {
             nb::list state;
             for (int axis = 1; axis < self.tensor.num_axes(); ++axis) {
               state.append(export_array(self.tensor.row_splits(axis), self.framework));
               state.append(fmt::format("row_ids{}", axis));
             }
             state.append(self.get_values());
             return nb::borrow<Any>(nb::tuple(state));
           })
      .def("__setstate__", [](PyRagged* self, const Any& state) {
        const nb::object splits = state[nb::slice(0, -1, 2)];
        const nb::object values = state[nb::int_(-1)];
        new (self)
            PyRagged(from_row_splits(nb::borrow<Any>(splits), nb::borrow<ArrayLike>(values)));
      });
}

void bind_structure(Class& type) {
  type.def_prop_ro("values", [](PyRagged& self) { return self.get_values(); })
      .def_prop_ro("num_axes", [](const PyRagged& self) { return self.tensor.num_axes(); })
      .def_prop_ro("dim0", [](const PyRagged& self) { return self.tensor.dim0(); })
      .def("__len__", [](const PyRagged& self) { return self.tensor.dim0(); })
      .def(
          "tot_size", [](const PyRagged& self, int axis) { return self.tensor.tot_size(axis); },
          "axis"_a, "Returns the total number of items on `axis`.")
      .def(
          "row_splits",
          [](const PyRagged& self, int axis) {
            return export_array(self.tensor.row_splits(axis), self.framework);
          },
          "axis"_a)
      .def(
          "row_ids",
          [](const PyRagged& self, int axis) {
            return export_array(invoke_method(self, &RaggedTensor::row_ids, axis), self.framework);
          },
          "axis"_a)
      .def("__getitem__", get_item, "Selects one list, or several by a vector of indices.")
      .def("clone",
           [](const PyRagged& self) {
             const Any device = export_device(self.framework, self.tensor.device());
             return PyRagged(copy_to_device(self.tensor, self.framework, device));
           })
      .def(
          "__eq__",
          [](const PyRagged& self, const PyRagged& other) {
            return invoke_method(self, &RaggedTensor::equals, other.tensor);
          },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"));
}

bool requires_grad(const PyRagged& self) {
  return self.array && nb::getattr(self.array, "requires_grad", Py_False).is(Py_True);
}

void set_requires_grad(PyRagged& self, bool is_required) {
  if (self.framework == ArrayFramework::numpy) {
    if (!is_required) return;
    self.framework = ArrayFramework::torch;
    self.array.reset();
  }
  self.get_values().attr("requires_grad_")(is_required);
}

/// As in NumPy and PyTorch, sums of int32 values are int64.
Any sum_lists(const PyRagged& self) {
  PyRagged operand(self);
  if (self.tensor.dtype() == DType::int32) {
    const nb::object values = get_package_function(
        "_arrays", "convert_to_int64")(export_array(self.tensor.values(), self.framework));
    operand.tensor = self.tensor.with_values(import_array(values, ArrayRole::values).tensor);
  }
  return export_array(invoke_method(operand, &RaggedTensor::sum), self.framework);
}

void bind_autograd(Class& type) {
  type.def_prop_rw("requires_grad", requires_grad, set_requires_grad)
      .def(
          "requires_grad_",
          [](nb::pointer_and_handle<PyRagged> self, bool is_required) {
            set_requires_grad(*self.p, is_required);
            return nb::borrow(self.h);
          },
          "requires_grad"_a = true,
          nb::sig("def requires_grad_(self, requires_grad: bool = True) -> typing.Self"))
      .def_prop_ro(
          "grad",
          [](PyRagged& self) {
            return nb::borrow<Any>(nb::getattr(self.get_values(), "grad", nb::none()));
          },
          "The gradient of the values.")
      .def(
          "sum",
          [](nb::pointer_and_handle<PyRagged> self) {
            Any sums = sum_lists(*self.p);
            if (!requires_grad(*self.p)) return sums;
            return nb::borrow<Any>(
                get_package_function("torch.sparse", "track_sums")(self.h, sums));
          },
          "Returns the sum of each innermost list. Supports autograd.")
      .def(
          "sum_gradient",
          [](const PyRagged& self, const ArrayLike& gradient) {
            const auto imported = import_array(gradient, ArrayRole::values);
            return export_array(invoke_method(self, &RaggedTensor::sum_gradient, imported.tensor),
                                imported.framework);
          },
          "gradient"_a, "Returns the gradient of the values, given the gradient of the sums.");
}

}  // namespace

void bind_ragged(nb::module_& module) {
  Class type(module, "RaggedTensor", "Nested lists of numbers with a uniform depth.");
  bind_constructors(type);
  bind_tensor_members(type);
  bind_structure(type);
  bind_autograd(type);
}

}  // namespace gradshard::python
