// The symbols that code compiled by GCC 16 needs, and that the libstdc++ of GCC 12 does not export.
// Every binary of the Python package links a hidden copy, so it loads with either version.
//
// Linking libstdc++ statically would instead give each shared library its own exception state, and
// std::uncaught_exceptions would miscount exceptions that cross them.

#include <cxxabi.h>

#include <exception>
#include <ios>
#include <string>

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-std-namespace-modification)
// NOLINTBEGIN(misc-use-internal-linkage,readability-identifier-naming): the ABI fixes the names

/// CXXABI_1.3.15. It is called when `exception` leaves a noexcept function.
extern "C" [[noreturn]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

// GLIBCXX_3.4.31.
template void std::string::_M_replace_cold(char*, size_type, const char*, size_type, size_type);

namespace std {

/// GLIBCXX_3.4.32. <iostream> refers to it, to require a libstdc++ that initialises std::cout when
/// it is loaded. With an older one, `stream_initializer` does that.
void ios_base_library_init() {}

}  // namespace std

// NOLINTEND(misc-use-internal-linkage,readability-identifier-naming)
// NOLINTEND(bugprone-reserved-identifier,bugprone-std-namespace-modification)

namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as in the <iostream> of GCC 12
[[gnu::init_priority(101)]] const std::ios_base::Init stream_initializer;

}  // namespace
