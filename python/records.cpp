// Optimizers, initializers and other value types. Their defaults come from C++.

#include <nanobind/stl/filesystem.h>

#include "python/bindings.h"

namespace gradshard::python {
namespace {

template <class Record, class T>
struct Field {
  const char* name;
  T Record::* member;
};

/// Defines a class that behaves like a frozen dataclass.
template <class Record, class... T>
void bind_record(nb::module_& module, const char* name, const char* docstring,
                 Field<Record, T>... fields) {
  const auto to_tuple = [=](const Record& self) { return nb::make_tuple(self.*fields.member...); };
  nb::class_<Record> type(module, name, docstring);
  (type.def_ro(fields.name, fields.member), ...);
  type.def(
          "__init__",
          [=](Record* self, T... arguments) {
            new (self) Record;
            ((self->*fields.member = arguments), ...);
          },
          (nb::arg(fields.name) = Record{}.*fields.member)...)
      .def("__repr__",
           [=](const Record& self) {
             const std::vector<std::string> field_texts{fmt::format(
                 "{}={}", fields.name, nb::repr(nb::cast(self.*fields.member)).c_str())...};
             return fmt::format("{}({})", name, fmt::join(field_texts, ", "));
           })
      .def(
          "__eq__",
          [=](const Record& self, nb::handle other) {
            return nb::isinstance<Record>(other) &&
                   to_tuple(self).equal(to_tuple(nb::cast<Record>(other)));
          },
          "other"_a.none())
      .def("__hash__", [=](const Record& self) { return nb::hash(to_tuple(self)); })
      .def("__reduce__", [=](const Record& self) {
        return nb::borrow<Any>(nb::make_tuple(nb::type<Record>(), to_tuple(self)));
      });
}

}  // namespace

void bind_records(nb::module_& module) {
  bind_record<Sgd>(module, "Sgd", "Like torch.optim.SGD without momentum.", Field{"lr", &Sgd::lr});
  bind_record<Adagrad>(module, "Adagrad", "Like torch.optim.Adagrad.", Field{"lr", &Adagrad::lr},
                       Field{"initial_accumulator_value", &Adagrad::initial_accumulator_value},
                       Field{"eps", &Adagrad::eps});
  bind_record<RowwiseAdagrad>(module, "RowwiseAdagrad",
                              "Adagrad with one accumulator for each row.",
                              Field{"lr", &RowwiseAdagrad::lr}, Field{"eps", &RowwiseAdagrad::eps});
  bind_record<Adam>(module, "Adam", "Like torch.optim.SparseAdam.", Field{"lr", &Adam::lr},
                    Field{"beta1", &Adam::beta1}, Field{"beta2", &Adam::beta2},
                    Field{"eps", &Adam::eps});
  bind_record<Ftrl>(module, "Ftrl", "Like keras.optimizers.Ftrl.", Field{"lr", &Ftrl::lr},
                    Field{"initial_accumulator_value", &Ftrl::initial_accumulator_value},
                    Field{"l1", &Ftrl::l1}, Field{"l2", &Ftrl::l2}, Field{"beta", &Ftrl::beta});

  bind_record<Zeros>(module, "Zeros", "Initial weights of 0.");
  bind_record<Uniform>(module, "Uniform", "Initial weights from a uniform distribution.",
                       Field{"low", &Uniform::low}, Field{"high", &Uniform::high});
  bind_record<Normal>(module, "Normal", "Initial weights from a normal distribution.",
                      Field{"mean", &Normal::mean}, Field{"stddev", &Normal::stddev});

  bind_record<Hashed>(module, "Hashed", "Options of a table whose ids are arbitrary 64-bit keys.",
                      Field{"admit_after", &Hashed::admit_after},
                      Field{"evict_after", &Hashed::evict_after},
                      Field{"memory_limit", &Hashed::memory_limit});

  bind_record<StepReport>(module, "StepReport", "The result of a step.",
                          Field{"step", &StepReport::step},
                          Field{"skipped_rows", &StepReport::skipped_rows},
                          Field{"is_flag_raised", &StepReport::is_flag_raised});
  bind_record<Traffic>(module, "Traffic", "Bytes that this rank has exchanged with one peer.",
                       Field{"bytes_sent", &Traffic::bytes_sent},
                       Field{"bytes_received", &Traffic::bytes_received});

  nb::class_<Loaded>(module, "Loaded", "The metadata of a loaded checkpoint.")
      .def_ro("folder", &Loaded::folder)
      .def_ro("step", &Loaded::step)
      .def_ro("missing_tables", &Loaded::missing_tables)
      .def_ro("skipped_tables", &Loaded::skipped_tables)
      .def_prop_ro("dense_state",
                   [](const Loaded& self) {
                     return nb::bytes(self.dense_state.data(), self.dense_state.size());
                   })
      .def_prop_ro("blobs", [](const Loaded& self) {
        std::vector<nb::bytes> blobs;
        blobs.reserve(self.blobs.size());
        for (const std::string& blob : self.blobs) blobs.emplace_back(blob.data(), blob.size());
        return blobs;
      });
}

}  // namespace gradshard::python
