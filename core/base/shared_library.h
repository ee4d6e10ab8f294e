#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/throw_error.h"

namespace gradshard::detail {

/// A library that is loaded on first use and never unloaded. A host needs only the libraries that
/// it uses, and a copy that the process has already loaded, such as PyTorch's, is reused.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) throw_error<Error>("cannot load {}: {}", name, dlerror());
  }

  template <class Function>
  Function* get_function(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr)
      throw_error<Error>("cannot find {}; the library may be too old: {}", name, dlerror());
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_;
};

/// Declares a member that calls the function of that name in the member `library`.
#define GRADSHARD_IMPORT(name) \
  decltype(::name)* const name = library.get_function<decltype(::name)>(#name)

}  // namespace gradshard::detail
