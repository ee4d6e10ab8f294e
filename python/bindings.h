#pragma once

#include <fmt/ranges.h>
#include <gradshard/gradshard.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

#include "core/base/throw_error.h"
#include "python/shared_cluster.h"

// The state of the Python classes, and helpers that the binding files share.

namespace gradshard::python {

using nb::literals::operator""_a;

void bind_hash(nb::module_& module);
void bind_records(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_ragged(nb::module_& module);
void bind_table(nb::module_& module);
void bind_cluster(nb::module_& module);
void bind_features(nb::module_& module);
void bind_process_group(nb::module_& module);

/// Returns the enumerator whose value is the index of `name` in `names`.
template <class Enum>
Enum parse_enum(const char* parameter_name, std::string_view name,
                std::initializer_list<std::string_view> names) {
  const auto* match = std::ranges::find(names, name);
  if (match == names.end())
    detail::throw_error("{} must be '{}', not '{}'", parameter_name, fmt::join(names, "' or '"),
                        name);
  return static_cast<Enum>(match - names.begin());
}

/// Returns the current stream and the calling thread's workspace.
RunOptions get_run_options(Device device);

/// Runs the sparse operation `body(options)` without the GIL.
auto run_operation(Device device, const auto& body) {
  const RunOptions options = get_run_options(device);
  const nb::gil_scoped_release release;
  return body(options);
}

/// Runs `function(self.tensor, arguments..., options)` as a sparse operation.
auto invoke_method(const auto& self, auto function, const auto&... arguments) {
  return run_operation(self.tensor.device(), [&](const RunOptions& options) {
    return std::invoke(function, self.tensor, arguments..., options);
  });
}

/// Returns torch for a PyTorch dtype or device, and otherwise `framework`.
inline ArrayFramework infer_framework(nb::handle dtype_or_device, ArrayFramework framework) {
  return is_from_torch(dtype_or_device) ? ArrayFramework::torch : framework;
}

template <class T>
FrameworkTensor<T> copy_to_device(const T& tensor, ArrayFramework framework, nb::handle device) {
  const Device target = parse_device(device);
  const auto copy = [](const T& source, Device destination) {
    return run_operation(
        destination.is_cuda() ? destination : source.device(),
        [&](const RunOptions& options) { return source.to(destination, options.stream); });
  };
  // Streams of different GPUs are unordered, so first make a completed copy on the source GPU.
  const bool changes_gpu =
      target.is_cuda() && tensor.device().is_cuda() && target.resolved() != tensor.device();
  return {copy(changes_gpu ? copy(tensor, tensor.device()) : tensor, target),
          target.is_cuda() ? ArrayFramework::torch : infer_framework(device, framework)};
}

std::string format_tensor(const auto& tensor) {
  return run_operation(tensor.device(), [&](const RunOptions& options) {
    // `to_string` takes no stream, so pass it a completed copy.
    return to_string(options.stream == nullptr ? tensor
                                               : tensor.to(tensor.device(), options.stream));
  });
}

/// Binds the members that sparse and ragged tensors share.
template <class Self>
void bind_tensor_members(nb::class_<Self>& type) {
  type.def_prop_ro("dtype", [](const Self& self) {
    return export_dtype(self.framework, self.tensor.values().dtype());
  });
  type.def_prop_ro("device", [](const Self& self) {
    return export_device(self.framework, self.tensor.device());
  });
  const auto copy = [](const Self& self, const Any& device) {
    return Self(copy_to_device(self.tensor, self.framework, device));
  };
  type.def("to", copy, "device"_a, "Always returns a copy.");
  type.def("__repr__", [](const Self& self) { return format_tensor(self.tensor); });
}

struct PyRagged : FrameworkTensor<RaggedTensor> {
  explicit PyRagged(const FrameworkTensor<RaggedTensor>& ragged, Any array = {})
      : FrameworkTensor(ragged), array(std::move(array)) {}

  /// Always returns the same object, because autograd tracks its identity.
  const Any& get_values() {
    if (!array) array = export_array(tensor.values(), framework);
    return array;
  }

  Any array;
};

struct PyCluster {
  std::shared_ptr<SharedCluster> cluster;
};

struct PyTable {
  std::shared_ptr<SharedCluster> cluster;
  Table table;
  const TableOptions* options;  ///< Cached, because other threads may be creating tables.
};

struct PyFound {
  Found found;
  ArrayFramework framework;
  /// If true, gradients are passed as a sequence of arrays, even for one table.
  bool is_multi_table = false;
};

/// One table's part of a pooled lookup.
struct PyBags {
  TableBags table_bags;
  ArrayFramework framework;
};

struct PyTicket {
  std::function<nb::object()> wait;
};

template <class Result>
using TypedTicket = nb::typed<PyTicket, Result>;

/// `convert` creates the Python object from the result.
template <class Result, class Convert>
auto wrap_ticket(const std::shared_ptr<SharedCluster>& cluster, Ticket<Result> ticket,
                 Convert convert) {
  Stream stream = get_current_stream(get_last_used_gpu());
  return TypedTicket<std::invoke_result_t<Convert, Result>>{PyTicket{[=] mutable {
    const Result result = cluster->run_locked([&](Cluster&, Stream) { return ticket.wait(); });
    wait_for_stream(stream);  // The wait itself may have queued work on `stream`.
    return nb::cast(convert(result));
  }}};
}

}  // namespace gradshard::python
