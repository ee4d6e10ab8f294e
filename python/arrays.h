#pragma once

#include <gradshard/tensor.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

// DLPack conversions between tensors and NumPy or PyTorch arrays. All functions require the GIL.

namespace gradshard::python {

namespace nb = nanobind;

inline bool accept_any_object(PyObject* /*object*/) { return true; }

// These accept any object, and differ only in the type name that signatures show.
class ArrayLike : public nb::object {
  NB_OBJECT_DEFAULT(ArrayLike, object, "numpy.typing.ArrayLike", accept_any_object)
};
class Any : public nb::object {
  NB_OBJECT_DEFAULT(Any, object, "typing.Any", accept_any_object)
};

/// Results use the same framework as the arguments.
enum class ArrayFramework : std::uint8_t { numpy, torch };

template <class T>
struct FrameworkTensor {
  T tensor;
  ArrayFramework framework = ArrayFramework::numpy;
};

/// Determines the dtype that a list converts to. `indices` and `ragged_values`, which may be ids,
/// can have any integer dtype. An `out` array is never copied.
enum class ArrayRole : std::uint8_t { indices, rows, values, ragged_values, out };

/// Shares the array's memory. Lists and unsupported layouts are copied.
FrameworkTensor<Tensor> import_array(nb::handle array, ArrayRole role);
std::optional<Tensor> import_optional_array(nb::handle array, ArrayRole role);
/// Returns an object that keeps the memory alive even if `array` later gets other memory. Import
/// that object if the tensor outlives the call.
Any get_storage_owner(nb::handle array);

/// Shares the tensor's memory. A GPU tensor is always exported to PyTorch.
Any export_array(const Tensor& tensor, ArrayFramework framework);

/// Accepts a name, or a NumPy or PyTorch dtype.
DType parse_dtype(nb::handle dtype);
Any export_dtype(ArrayFramework framework, DType dtype);
/// Accepts a name such as "cuda:1", or a torch.device.
Device parse_device(nb::handle device);
Any export_device(ArrayFramework framework, Device device);
/// Whether a dtype or a device is PyTorch's.
bool is_from_torch(nb::handle object);

/// Returns PyTorch's current stream on `device`.
Stream get_current_stream(Device device);
/// Makes PyTorch's current stream wait for the work queued on `other_stream`.
void wait_for_stream(Stream other_stream);
/// Returns the GPU of the last device or array argument, or the CPU if there was none.
Device get_last_used_gpu();

nb::object get_package_function(const char* module, const char* name);

}  // namespace gradshard::python
