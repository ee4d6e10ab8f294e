#include "python/arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/base/throw_error.h"

namespace gradshard::python {
namespace {

using detail::throw_error;
using ImportedArray = nb::ndarray<nb::ro>;

struct ElementType {
  DType dtype;
  nb::dlpack::dtype dlpack_dtype;
};

constexpr nb::dlpack::dtype make_dlpack_dtype(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

constexpr std::array kElementTypes{
    ElementType{DType::int64, nb::dtype<std::int64_t>()},
    ElementType{DType::float32, nb::dtype<float>()},
    ElementType{DType::int32, nb::dtype<std::int32_t>()},
    ElementType{DType::float64, nb::dtype<double>()},
    ElementType{DType::float16, make_dlpack_dtype(nb::dlpack::dtype_code::Float, 16)},
    ElementType{DType::bfloat16, make_dlpack_dtype(nb::dlpack::dtype_code::Bfloat, 16)}};

constexpr const char* kTypeNames = "int32, int64, float16, bfloat16, float32 or float64";

constexpr const char* kNotWritableMessage =
    "cannot write to a list, or to a read-only, reversed, byte-swapped or negated array";

Device last_used_gpu;

/// The PyTorch objects that every call uses. They are cached for the process's lifetime.
struct TorchApi {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle from_dlpack;
  nb::handle increment_version;
  // Methods of `tensor_type`.
  nb::handle is_neg;
  nb::handle storage_offset;
  nb::handle untyped_storage;
};

/// Returns null if the program has not imported PyTorch and `force_import` is false.
const TorchApi* get_torch_api(bool force_import) {
  static std::optional<TorchApi> cached_api;
  if (cached_api) return &*cached_api;
  const nb::handle torch_module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!force_import && (!torch_module || torch_module.is_none())) return nullptr;
  const auto get_attribute = [](const char* module, const char* name) {
    return nb::getattr(nb::module_::import_(module), name).release();
  };
  const nb::handle tensor_type = get_attribute("torch", "Tensor");
  cached_api = TorchApi{tensor_type,
                        get_attribute("torch.utils.dlpack", "to_dlpack"),
                        get_attribute("torch._C", "_from_dlpack"),
                        get_attribute("torch.autograd.graph", "increment_version"),
                        nb::getattr(tensor_type, "is_neg").release(),
                        nb::getattr(tensor_type, "storage_offset").release(),
                        nb::getattr(tensor_type, "untyped_storage").release()};
  return &*cached_api;
}

bool can_hold_ids(ArrayRole role) {
  return role == ArrayRole::indices || role == ArrayRole::ragged_values;
}

DType get_dtype(const ImportedArray& array, nb::handle source, ArrayRole role) {
  const auto* type = std::ranges::find(kElementTypes, array.dtype(), &ElementType::dlpack_dtype);
  if (type != kElementTypes.end() && type->dtype == DType::int32) return DType::int32;
  // Hashed keys may be unsigned, and NumPy's empty arrays default to floats.
  if ((can_hold_ids(role) && array.dtype() == nb::dtype<std::uint64_t>()) ||
      (role == ArrayRole::indices && array.size() == 0))
    return DType::int64;
  if (type != kElementTypes.end()) return type->dtype;
  throw nb::type_error(fmt::format("array dtype must be {}, not {}", kTypeNames,
                                   nb::str(nb::getattr(source, "dtype", source.type())).c_str())
                           .c_str());
}

Device get_device(const ImportedArray& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type != nb::device::cuda::value) throw_error("arrays must be on the CPU or on a CUDA device");
  return last_used_gpu = Device::cuda(array.device_id());
}

/// Returns the number of elements from the first to the last one of a non-empty array.
std::int64_t get_extent(const ImportedArray& array) {
  std::int64_t extent = 1;
  for (std::size_t axis = 0; axis < array.ndim(); ++axis)
    extent += (array.shape_ptr()[axis] - 1) * array.stride(axis);
  return extent;
}

Tensor make_tensor_view(const ImportedArray& array, nb::handle source, ArrayRole role,
                        bool is_writable) {
  const Shape shape(std::span(array.shape_ptr(), array.ndim()));
  const Shape strides(std::span(array.stride_ptr(), array.ndim()));
  const DType dtype = get_dtype(array, source, role);
  if (shape.numel() == 0) return {nullptr, dtype, shape, get_device(array), nullptr, true};
  return Tensor(array.data(), dtype, {get_extent(array)}, get_device(array),
                std::make_shared<ImportedArray>(array), is_writable)
      .strided(shape, strides);
}

bool is_zero_copy_compatible(const ImportedArray& array) {
  return array.device_type() == nb::device::cpu::value &&
         reinterpret_cast<std::uintptr_t>(array.data()) % array.itemsize() == 0 &&
         std::none_of(array.stride_ptr(), array.stride_ptr() + array.ndim(),
                      [](std::int64_t stride) { return stride < 0; });
}

bool needs_widening(const ImportedArray& array, ArrayRole role) {
  using enum nb::dlpack::dtype_code;
  const auto code = static_cast<nb::dlpack::dtype_code>(array.dtype().code);
  return can_hold_ids(role) &&
         ((code == Int && array.itemsize() < 4) || (code == UInt && array.itemsize() < 8));
}

ImportedArray import_dlpack(const TorchApi& api, nb::handle tensor) try {
  return nb::cast<ImportedArray>(api.to_dlpack(tensor));
} catch (nb::python_error& error) {
  nb::raise_from(error, PyExc_TypeError,
                 "expected a dense tensor; convert sparse tensors with gradshard.from_torch");
}

/// A storage can be freed or shrunk while tensors refer to it.
void check_storage(const TorchApi& api, nb::handle tensor, const ImportedArray& array) {
  if (array.size() == 0) return;
  const auto item_bytes = static_cast<std::int64_t>(array.itemsize());
  const auto offset_bytes = nb::cast<std::int64_t>(api.storage_offset(tensor)) * item_bytes;
  const std::int64_t required_bytes = offset_bytes + get_extent(array) * item_bytes;
  const std::int64_t storage_bytes =
      reinterpret_cast<std::intptr_t>(array.data()) == offset_bytes
          ? 0
          : static_cast<std::int64_t>(nb::len(api.untyped_storage(tensor)));
  if (storage_bytes < required_bytes)
    throw_error("the tensor requires a storage of {} bytes, but its storage has {}", required_bytes,
                storage_bytes);
}

Tensor import_torch_tensor(nb::handle source, ArrayRole role) {
  const TorchApi& api = *get_torch_api(true);
  const bool is_output = role == ArrayRole::out;
  const nb::object tensor =
      source.type().is(api.tensor_type)
          ? nb::borrow(source)
          : get_package_function("torch.memory", "resolve_tensor")(source, is_output);
  const ImportedArray array = import_dlpack(api, tensor);
  check_storage(api, tensor, array);
  // A lazily negated view stores the values before negation.
  if (api.is_neg(tensor).is(Py_True)) {
    if (is_output) throw_error(kNotWritableMessage);
    return import_torch_tensor(tensor.attr("resolve_neg")(), role);
  }
  if (needs_widening(array, role)) return import_torch_tensor(tensor.attr("long")(), role);
  // Autograd then detects that a saved tensor has been overwritten.
  if (is_output) api.increment_version(tensor);
  return make_tensor_view(array, tensor, role, true);
}

Tensor import_other_array(nb::handle source, ArrayRole role) {
  const auto can_share = [&](const ImportedArray& candidate) {
    return is_zero_copy_compatible(candidate) && !needs_widening(candidate, role);
  };
  nb::ndarray<> writable;
  if (nb::try_cast(source, writable, false) && can_share(ImportedArray(writable)))
    return make_tensor_view(ImportedArray(writable), source, role, true);
  ImportedArray array;
  if (nb::try_cast(source, array, false) && can_share(array))
    return make_tensor_view(array, source, role, false);
  if (role == ArrayRole::out) throw_error(kNotWritableMessage);
  const std::array role_names{"indices", "rows", "values", "ragged_values"};
  const nb::object copy = get_package_function("_arrays", "copy_to_native_array")(
      source, role_names.at(static_cast<int>(role)));
  return make_tensor_view(nb::cast<ImportedArray>(copy), copy, role, true);
}

template <class... Traits>
nb::object make_ndarray(const Tensor& tensor) {
  static std::max_align_t empty_data;  // NumPy rejects a null pointer.
  std::array<std::size_t, Shape::kMaxRank> shape{};
  std::ranges::copy(tensor.shape(), shape.begin());
  const nb::capsule owner(new Tensor(tensor),
                          [](void* owned) noexcept { delete static_cast<Tensor*>(owned); });
  const auto* type = std::ranges::find(kElementTypes, tensor.dtype(), &ElementType::dtype);
  if (type == kElementTypes.end()) throw_error("array dtype must be {}, not byte", kTypeNames);
  const bool is_on_gpu = tensor.device().is_cuda();
  void* data = tensor.numel() == 0 && !is_on_gpu ? &empty_data : const_cast<void*>(tensor.raw());
  return nb::cast(nb::ndarray<Traits...>(
      data, tensor.rank(), shape.data(), owner, tensor.strides().begin(), type->dlpack_dtype,
      is_on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
      is_on_gpu ? tensor.device().index() : 0));
}

bool is_torch_tensor(nb::handle array) {
  const TorchApi* api = get_torch_api(false);
  return api != nullptr &&
         PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(api->tensor_type.ptr()));
}

}  // namespace

Any get_storage_owner(nb::handle array) {
  if (!is_torch_tensor(array)) return nb::borrow<Any>(array);
  return nb::borrow<Any>(get_package_function("torch.memory", "retain_memory")(array));
}

FrameworkTensor<Tensor> import_array(nb::handle array, ArrayRole role) {
  if (is_torch_tensor(array)) return {import_torch_tensor(array, role), ArrayFramework::torch};
  return {import_other_array(array, role), ArrayFramework::numpy};
}

std::optional<Tensor> import_optional_array(nb::handle array, ArrayRole role) {
  if (array.is_none()) return std::nullopt;
  return import_array(array, role).tensor;
}

Any export_array(const Tensor& tensor, ArrayFramework framework) {
  if (framework == ArrayFramework::numpy && tensor.device().is_cpu()) {
    if (tensor.dtype() == DType::bfloat16)
      throw nb::type_error("NumPy has no bfloat16: use PyTorch's tensors");
    return nb::borrow<Any>(tensor.is_writable() ? make_ndarray<nb::numpy>(tensor)
                                                : make_ndarray<nb::numpy, nb::ro>(tensor));
  }
  // PyTorch has no read-only tensors, and validated indices must not change.
  return nb::borrow<Any>(get_torch_api(true)->from_dlpack(make_ndarray<>(
      tensor.is_writable() ? tensor
                           : tensor.to(tensor.device(), get_current_stream(tensor.device())))));
}

DType parse_dtype(nb::handle dtype) {
  const auto name = nb::cast<std::string>(get_package_function("_arrays", "get_dtype_name")(dtype));
  for (const ElementType& type : kElementTypes) {
    if (to_string(type.dtype) == name) return type.dtype;
  }
  throw_error("dtype must be {}, not {}", kTypeNames, name);
}

Any export_dtype(ArrayFramework framework, DType dtype) {
  const std::string name = to_string(dtype);
  if (framework == ArrayFramework::torch)
    return nb::borrow<Any>(nb::getattr(nb::module_::import_("torch"), name.c_str()));
  return nb::borrow<Any>(nb::module_::import_("numpy").attr("dtype")(name));
}

Device parse_device(nb::handle device) {
  const std::string name = nb::str(device).c_str();
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return last_used_gpu = Device::cuda().resolved();
  for (int index = 0; name.starts_with("cuda:") && index < 1000; ++index) {
    if (name == fmt::format("cuda:{}", index))
      return last_used_gpu = Device::cuda(index).resolved();
  }
  throw_error("device must be 'cpu', 'cuda' or 'cuda:N', not '{}'", name);
}

Any export_device(ArrayFramework framework, Device device) {
  nb::object name = nb::cast(to_string(device));
  if (framework == ArrayFramework::torch) name = nb::module_::import_("torch").attr("device")(name);
  return nb::borrow<Any>(name);
}

bool is_from_torch(nb::handle object) {
  return nb::getattr(object.type(), "__module__").equal(nb::str("torch"));
}

Stream get_current_stream(Device device) {
  if (device.is_cpu() || get_torch_api(false) == nullptr) return nullptr;
  const auto handle = nb::cast<std::uintptr_t>(
      get_package_function("torch.streams", "get_current_stream")(device.index()));
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

void wait_for_stream(Stream other_stream) {
  if (get_current_stream(last_used_gpu) == other_stream) return;
  get_package_function("torch.streams", "wait_for_stream")(
      last_used_gpu.index(), reinterpret_cast<std::uintptr_t>(other_stream));
}

Device get_last_used_gpu() { return last_used_gpu; }

nb::object get_package_function(const char* module, const char* name) {
  const std::string module_name = fmt::format("gradshard.{}", module);
  // Importing a loaded module takes longer than most of its functions.
  const nb::handle loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module_name.c_str());
  nb::object function = loaded ? nb::getattr(loaded, name, nb::handle()) : nb::object();
  return function ? function : nb::getattr(nb::module_::import_(module_name.c_str()), name);
}

}  // namespace gradshard::python
