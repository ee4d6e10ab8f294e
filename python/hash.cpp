// A stable hash from strings to the keys of a hashed table.

#include <xxhash.h>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

/// The result is valid as long as `item` is alive.
std::string_view get_utf8_bytes(nb::handle item, std::size_t index) {
  if (nb::isinstance<nb::bytes>(item)) {
    const auto bytes = nb::borrow<nb::bytes>(item);
    return {bytes.c_str(), bytes.size()};
  }
  if (!nb::isinstance<nb::str>(item))
    throw nb::type_error(fmt::format("hash_strings: element {} must be str or bytes, not {}", index,
                                     nb::type_name(item.type()).c_str())
                             .c_str());
  Py_ssize_t byte_count = 0;
  const char* data = PyUnicode_AsUTF8AndSize(item.ptr(), &byte_count);
  if (data == nullptr) throw nb::python_error();
  return {data, static_cast<std::size_t>(byte_count)};
}

Any hash_strings(const ArrayLike& strings, std::uint64_t seed) {
  const nb::object array = nb::module_::import_("numpy").attr("asarray")(strings, "object");
  const nb::list items(array.attr("ravel")().attr("tolist")());
  std::vector<std::int64_t> keys;
  keys.reserve(items.size());
  for (const nb::handle item : items) {
    const std::string_view bytes = get_utf8_bytes(item, keys.size());
    keys.push_back(static_cast<std::int64_t>(XXH64(bytes.data(), bytes.size(), seed)));
  }
  const Any flat_keys = export_array(Tensor(std::move(keys)), ArrayFramework::numpy);
  return nb::borrow<Any>(flat_keys.attr("reshape")(array.attr("shape")));
}

}  // namespace

void bind_hash(nb::module_& module) {
  module.def("hash_strings", hash_strings, "strings"_a, nb::kw_only(), "seed"_a = 0,
             "Returns an int64 NumPy array of the same shape, with the XXH64 of each string's "
             "UTF-8 bytes. The keys are identical in every process, platform and version.");
}

}  // namespace gradshard::python
