// The extension module, its exceptions, and process-wide settings.

#include <map>

#include "comm/launcher.h"
#include "python/bindings.h"

namespace gradshard::python {
namespace {

int sparse_thread_count = 0;

template <class Exception>
void translate_exception(const std::exception_ptr& exception, void* type) {
  try {
    std::rethrow_exception(exception);
  } catch (const Exception& error) {
    const std::string text = error.what();  // It may contain a path that is not UTF-8.
    const auto message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

template <class Exception>
nb::object bind_error(nb::module_& module, const char* name, nb::handle bases) {
  nb::exception<Exception> type(module, name, bases);
  nb::register_exception_translator(translate_exception<Exception>, type.ptr());
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::object base = bind_error<Error>(module, "Error", PyExc_Exception);
  const auto with_builtin = [&](PyObject* builtin) {
    return nb::make_tuple(base, nb::handle(builtin));
  };
  bind_error<InvalidArgument>(module, "InvalidArgument", with_builtin(PyExc_ValueError));
  bind_error<OutOfMemory>(module, "OutOfMemory", with_builtin(PyExc_MemoryError));
  bind_error<DeviceError>(module, "DeviceError", with_builtin(PyExc_RuntimeError));
  bind_error<FileError>(module, "FileError", with_builtin(PyExc_OSError));
  bind_error<MismatchError>(module, "MismatchError", with_builtin(PyExc_RuntimeError));
  bind_error<PeerError>(module, "PeerError", with_builtin(PyExc_ConnectionError));
}

}  // namespace

RunOptions get_run_options(Device device) {
  thread_local std::map<int, Workspace> workspaces;  // One for each device.
  thread_local int thread_count = 0;
  if (std::exchange(thread_count, sparse_thread_count) != sparse_thread_count) workspaces.clear();
  return {get_current_stream(device),
          &workspaces.try_emplace(device.index(), thread_count).first->second};
}

}  // namespace gradshard::python

NB_MODULE(_engine, module) {
  using namespace gradshard::python;
  nb::set_leak_warnings(false);  // PyTorch keeps objects until the process ends.
  bind_errors(module);
  bind_hash(module);
  bind_records(module);
  bind_sparse(module);
  bind_ragged(module);
  bind_table(module);
  bind_cluster(module);
  bind_features(module);
  bind_process_group(module);

  module.attr("__version__") = GRADSHARD_VERSION;
  module.def("cuda_device_count", gradshard::cuda_device_count,
             "The number of GPUs: 0 without a driver, or in a build without CUDA.");
  module.def("set_cuda_device", gradshard::set_cuda_device, "index"_a,
             "Sets the calling thread's current GPU.");
  module.def("has_launcher", gradshard::detail::has_launcher,
             "Whether mpirun or srun started this process, or torchrun as one of several.");
  module.def(
      "rank_on_host", gradshard::detail::get_local_rank,
      "This process's index among its job's processes on this host. Use it to select a GPU.");
  module.def(
      "set_num_threads",
      [](int thread_count) {
        const gradshard::Workspace validated(thread_count);
        sparse_thread_count = thread_count;
      },
      "threads"_a,
      "Sets the thread count of sparse operations, but not of clusters. 0 uses all cores.");
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&SharedCluster::close_all));
}
