// SelectedRows, COO and compressed tensors, and their products.

#include <nanobind/stl/tuple.h>

#include <tuple>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

using Sizes = std::vector<std::int64_t>;
using Rows = FrameworkTensor<SelectedRows>;
using Coo = FrameworkTensor<CooTensor>;
using Compressed = FrameworkTensor<CompressedTensor>;

Tensor import_indices(const nb::handle& array) {
  return import_array(get_storage_owner(array), ArrayRole::indices).tensor;
}
Layout parse_layout(std::string_view name) {
  return parse_enum<Layout>("layout", name, {"csr", "csc"});
}
const char* get_layout_name(Layout layout) { return layout == Layout::csr ? "csr" : "csc"; }

auto export_shape(const Shape& shape) {
  return nb::typed<nb::tuple, int, nb::ellipsis>(nb::cast(Sizes(shape.begin(), shape.end())));
}

// Conversions of results to Python, and of arguments to C++.
Any export_result(const Tensor& tensor, ArrayFramework framework) {
  return export_array(tensor, framework);
}
double export_result(double value, ArrayFramework /*framework*/) { return value; }
template <class Sparse>
FrameworkTensor<Sparse> export_result(const Sparse& tensor, ArrayFramework framework) {
  return {tensor, framework};
}

template <class T>
T unwrap_argument(const T& value) {
  return value;
}
template <class Sparse>
const Sparse& unwrap_argument(const FrameworkTensor<Sparse>& sparse) {
  return sparse.tensor;
}

/// Wraps a C++ method that takes `Arguments` followed by RunOptions.
template <class Sparse, class... Arguments>
auto wrap_method(auto function) {
  return [function](const FrameworkTensor<Sparse>& self, const Arguments&... arguments) {
    return export_result(invoke_method(self, function, unwrap_argument(arguments)...),
                         self.framework);
  };
}

/// Runs `body(dense, options)`. The result uses the framework of `dense`.
auto run_with_dense(const ArrayLike& dense, const auto& body) {
  const auto operand = import_array(dense, ArrayRole::values);
  return export_result(invoke_method(operand, body), operand.framework);
}

bool is_tracked_by_autograd(nb::handle array) {
  return nb::getattr(array, "requires_grad", Py_False).is(Py_True) &&
         nb::module_::import_("torch").attr("is_grad_enabled")().is(Py_True);
}

/// `run_with_dense` for an operation whose result is sparse, and so cannot have a gradient.
auto run_without_gradient(const char* operation, const ArrayLike& dense, const auto& body) {
  if (is_tracked_by_autograd(dense))
    detail::throw_error(
        "{}: dense requires a gradient, which a sparse result cannot propagate: pass "
        "dense.detach(), or use an operation with a dense result, such as mm",
        operation);
  return run_with_dense(dense, body);
}

/// Adds `result`, which is `beta * addend + alpha * sparse @ dense`, to the autograd graph.
/// `addend` or `dense` may be None.
Any track_result(Any result, nb::handle addend, const auto& sparse, nb::handle dense,
                 const Factors& factors) {
  if (!is_tracked_by_autograd(addend) && !is_tracked_by_autograd(dense)) return result;
  return nb::borrow<Any>(get_package_function("torch.sparse", "track_product")(
      result, addend, sparse, dense, factors.beta, factors.alpha));
}

template <class Sparse>
auto wrap_array_getter(const Tensor& (Sparse::*getter)() const) {
  return [getter](const FrameworkTensor<Sparse>& self) {
    return export_array((self.tensor.*getter)(), self.framework);
  };
}

template <class Sparse>
auto wrap_getter(auto getter) {
  return [getter](const FrameworkTensor<Sparse>& self) { return (self.tensor.*getter)(); };
}

/// Declares the class, with the members that all three sparse types have.
template <class Sparse>
auto declare_class(nb::module_& module, const char* name, const char* docstring) {
  using Self = FrameworkTensor<Sparse>;
  nb::class_<Self> type(module, name, docstring);
  type.attr("__array_ufunc__") = nb::none();  // NumPy scalars then defer to our operators.
  bind_tensor_members(type);
  return type.def_prop_ro("values", wrap_array_getter(&Sparse::values))
      .def(
          "to_torch",
          [](const Self& self) {
            return nb::borrow<Any>(get_package_function(
                "torch.sparse", "to_torch")(Self{self.tensor, ArrayFramework::torch}));
          },
          "Returns a torch.sparse tensor that shares the values.");
}

/// Also binds pickling. `get_state` returns the tuple of constructor arguments.
template <class Self, class... Arguments, class... Names>
void bind_constructor(nb::class_<Self>& type, void (*construct)(Self*, Arguments...),
                      auto get_state, const Names&... names) {
  type.def("__init__", construct, names...)
      .def("__getstate__",
           [get_state](const Self& self) { return nb::borrow<Any>(get_state(self)); })
      .def("__setstate__",
           [construct](Self* self, const std::tuple<std::decay_t<Arguments>...>& state) {
             std::apply([&](const auto&... arguments) { construct(self, arguments...); }, state);
           });
}

void construct_selected_rows(Rows* self, const ArrayLike& rows, const ArrayLike& values,
                             std::int64_t row_count) {
  const auto [matrix, framework] = import_array(get_storage_owner(values), ArrayRole::rows);
  new (self) Rows{{import_indices(rows), matrix, row_count}, framework};
}

void bind_selected_rows(nb::class_<Rows>& type) {
  bind_constructor(
      type, construct_selected_rows,
      [](const Rows& self) {
        return nb::make_tuple(export_array(self.tensor.rows(), self.framework),
                              export_array(self.tensor.values(), self.framework),
                              self.tensor.height());
      },
      "rows"_a, "values"_a, "height"_a);
  type.def_prop_ro("rows", wrap_array_getter(&SelectedRows::rows))
      .def_prop_ro("height", wrap_getter<SelectedRows>(&SelectedRows::height))
      .def_prop_ro("dim", wrap_getter<SelectedRows>(&SelectedRows::dim))
      .def("merge", wrap_method<SelectedRows>(&SelectedRows::merge),
           "Sorts the rows, and sums duplicates.")
      .def("to_coo", [](const Rows& self) { return Coo{self.tensor.to_coo(), self.framework}; });
}

void construct_coo(Coo* self, const ArrayLike& indices, const ArrayLike& values,
                   const std::optional<Sizes>& shape, bool coalesce) {
  const Tensor index_tensor = import_indices(indices);
  const auto entries = import_array(get_storage_owner(values), ArrayRole::values);
  const auto construct = [&](const RunOptions& options) {
    const CooTensor tensor(
        index_tensor, entries.tensor,
        shape ? Shape(*shape) : CooTensor::smallest_shape(index_tensor, entries.tensor, options));
    return coalesce ? tensor.coalesce(options) : tensor;
  };
  new (self) Coo{run_operation(index_tensor.device(), construct), entries.framework};
}

void bind_coo(nb::class_<Coo>& type) {
  bind_constructor(
      type, construct_coo,
      [](const Coo& self) {
        return nb::make_tuple(export_array(self.tensor.indices(), self.framework),
                              export_array(self.tensor.values(), self.framework),
                              export_shape(self.tensor.shape()), self.tensor.is_coalesced());
      },
      "indices"_a, "values"_a, "shape"_a = nb::none(), nb::kw_only(), "coalesce"_a = false);
  const auto to_layout = [](auto& self, const std::string& layout, const RunOptions& options) {
    return CompressedTensor::from_coo(self, parse_layout(layout), options);
  };
  type.def_static(
          "from_dense",
          [](const ArrayLike& dense, std::optional<int> sparse_dim) {
            return run_without_gradient("from_dense", dense, [&](auto& source, auto& options) {
              return CooTensor::from_dense(source, sparse_dim, options);
            });
          },
          "dense"_a, "sparse_dim"_a = nb::none())
      .def_prop_ro("indices", wrap_array_getter(&CooTensor::indices))
      .def_prop_ro("sparse_dim", wrap_getter<CooTensor>(&CooTensor::sparse_dim))
      .def_prop_ro("dense_dim", wrap_getter<CooTensor>(&CooTensor::dense_dim))
      .def_prop_ro("is_coalesced", wrap_getter<CooTensor>(&CooTensor::is_coalesced))
      .def("coalesce", wrap_method<CooTensor>(&CooTensor::coalesce),
           "Sorts the indices in row-major order, and sums duplicates.")
      .def("to_selected_rows", wrap_method<CooTensor>(&CooTensor::to_selected_rows))
      .def("to_layout", wrap_method<CooTensor, std::string>(to_layout), "layout"_a,
           "Converts to 'csr' or 'csc'.")
      .def("transpose", wrap_method<CooTensor, int, int>(&CooTensor::transpose), "axis"_a,
           "other_axis"_a)
      .def("norm", wrap_method<CooTensor, double>(&CooTensor::norm), "p"_a = 2.0)
      .def("clip_norm", wrap_method<CooTensor, double>(&CooTensor::clip_norm), "limit"_a)
      .def("clip_values", wrap_method<CooTensor, double>(&CooTensor::clip_values), "limit"_a);
}

void bind_coo_operators(nb::class_<Coo>& type) {
  const auto multiply = [](const CooTensor& self, const auto& other, const RunOptions& options) {
    return self.multiply(other, options);
  };
  const auto scale = wrap_method<CooTensor, double>(multiply);
  const nb::is_operator op;
  type.def("__add__", wrap_method<CooTensor, Coo>(&CooTensor::add), op)
      .def("__sub__", wrap_method<CooTensor, Coo>(&CooTensor::subtract), op)
      .def("__mul__", wrap_method<CooTensor, Coo>(multiply), op)
      .def("__mul__", scale, op)
      .def("__rmul__", scale, op)
      .def("__neg__", [=](const Coo& self) { return scale(self, -1); })
      .def("__truediv__", wrap_method<CooTensor, double>(&CooTensor::divide), op)
      .def("__pow__", wrap_method<CooTensor, double>(&CooTensor::pow), op)
      .def(
          "__eq__",
          [](const Coo& self, const Coo& other) {
            return invoke_method(self, &CooTensor::equals, other.tensor);
          },
          op, nb::sig("def __eq__(self, other: object, /) -> bool"));
}

void construct_compressed(Compressed* self, const std::string& layout,
                          const ArrayLike& compressed_indices, const ArrayLike& plain_indices,
                          const ArrayLike& values, const Sizes& shape) {
  const Tensor splits = import_indices(compressed_indices);
  const Tensor index_tensor = import_indices(plain_indices);
  const auto entries = import_array(get_storage_owner(values), ArrayRole::values);
  const auto construct = [&](const RunOptions& options) {
    return CompressedTensor(parse_layout(layout), splits, index_tensor, entries.tensor,
                            Shape(shape), options);
  };
  new (self) Compressed{run_operation(index_tensor.device(), construct), entries.framework};
}

void bind_compressed(nb::class_<Compressed>& type) {
  bind_constructor(
      type, construct_compressed,
      [](const Compressed& self) {
        const auto& [tensor, framework] = self;
        return nb::make_tuple(
            get_layout_name(tensor.layout()), export_array(tensor.compressed_indices(), framework),
            export_array(tensor.plain_indices(), framework),
            export_array(tensor.values(), framework), export_shape(tensor.shape()));
      },
      "layout"_a, "compressed_indices"_a, "plain_indices"_a, "values"_a, "shape"_a);
  const auto to_layout = [](auto& self, const std::string& layout, const RunOptions& options) {
    return self.to_layout(parse_layout(layout), options);
  };
  type.def_prop_ro("layout",
                   [](const Compressed& self) { return get_layout_name(self.tensor.layout()); })
      .def_prop_ro("compressed_indices", wrap_array_getter(&CompressedTensor::compressed_indices))
      .def_prop_ro("plain_indices", wrap_array_getter(&CompressedTensor::plain_indices))
      .def("to_coo", wrap_method<CompressedTensor>(&CompressedTensor::to_coo))
      .def("to_layout", wrap_method<CompressedTensor, std::string>(to_layout), "layout"_a)
      .def("transpose", [](const Compressed& self) {
        return Compressed{self.tensor.transpose(), self.framework};
      });
}

/// Binds the operations that COO and compressed tensors share.
template <class Sparse>
void bind_matrix_calls(nb::module_& module, nb::class_<FrameworkTensor<Sparse>>& type) {
  using Self = FrameworkTensor<Sparse>;
  const auto product = [](const Self& sparse, const ArrayLike& dense) {
    Any result = run_with_dense(dense, [&](const Tensor& matrix, const RunOptions& options) {
      return mm(sparse.tensor, matrix, options);
    });
    return track_result(std::move(result), nb::none(), sparse, dense, {});
  };
  type.def_prop_ro("shape", [](const Self& self) { return export_shape(self.tensor.shape()); })
      .def_prop_ro("nnz", wrap_getter<Sparse>(&Sparse::nnz))
      .def("to_dense", wrap_method<Sparse>(&Sparse::to_dense))
      .def(
          "with_values",
          [](const Self& self, const ArrayLike& values) {
            const auto [tensor, framework] =
                import_array(get_storage_owner(values), ArrayRole::values);
            return Self{self.tensor.with_values(tensor), framework};
          },
          "values"_a)
      .def("__matmul__", product);
  module.def("mm", product, "sparse"_a, "dense"_a);
  module.def(
      "addmm",
      [](const ArrayLike& addend, const Self& sparse, const ArrayLike& dense, double beta,
         double alpha) {
        const Tensor addend_tensor = import_array(addend, ArrayRole::values).tensor;
        Any result = run_with_dense(dense, [&](const Tensor& matrix, const RunOptions& options) {
          return addmm(addend_tensor, sparse.tensor, matrix, {beta, alpha}, options);
        });
        return track_result(std::move(result), addend, sparse, dense, {beta, alpha});
      },
      "addend"_a, "sparse"_a, "dense"_a, nb::kw_only(), "beta"_a = 1.0, "alpha"_a = 1.0);
  module.def(
      "sparse_mask",
      [](const ArrayLike& dense, const Self& mask) {
        return run_without_gradient("sparse_mask", dense, [&](auto& source, auto& options) {
          return sparse_mask(source, mask.tensor, options);
        });
      },
      "dense"_a, "mask"_a, "Returns the values of `dense` at the indices of `mask`.");
}

void bind_coo_functions(nb::module_& module) {
  module.def(
      "add",
      [](const ArrayLike& dense, const Coo& sparse, double alpha) {
        Any result = run_with_dense(dense, [&](const Tensor& addend, const RunOptions& options) {
          return add(addend, sparse.tensor, alpha, options);
        });
        return track_result(std::move(result), dense, sparse, nb::none(), {});
      },
      "dense"_a, "sparse"_a, nb::kw_only(), "alpha"_a = 1.0);
  module.def(
      "add_in_place",
      [](const Any& dense, const Coo& sparse, double alpha) {
        invoke_method(import_array(dense, ArrayRole::out), [&](auto& target, auto& options) {
          add_in_place(target, sparse.tensor, alpha, options);
        });
      },
      "dense"_a, "sparse"_a, nb::kw_only(), "alpha"_a = 1.0);
  for (const auto& [name, product] : {std::pair{"smm", &smm}, {"hsmm", &hsmm}}) {
    module.def(
        name,
        [name = name, product = product](const Coo& sparse, const ArrayLike& dense) {
          return run_without_gradient(name, dense, [&](auto& matrix, auto& options) {
            return product(sparse.tensor, matrix, options);
          });
        },
        "sparse"_a, "dense"_a);
  }
}

}  // namespace

void bind_sparse(nb::module_& module) {
  auto rows =
      declare_class<SelectedRows>(module, "SelectedRows", "Rows of a matrix; ids may repeat.");
  auto coo = declare_class<CooTensor>(module, "CooTensor", "A sparse tensor in coordinate form.");
  auto compressed =
      declare_class<CompressedTensor>(module, "CompressedTensor", "A CSR or CSC matrix.");
  bind_selected_rows(rows);
  bind_coo(coo);
  bind_coo_operators(coo);
  bind_compressed(compressed);
  bind_matrix_calls(module, coo);
  bind_matrix_calls(module, compressed);
  bind_coo_functions(module);
}

}  // namespace gradshard::python
