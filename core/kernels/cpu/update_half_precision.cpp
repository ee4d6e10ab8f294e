// Half-precision updates: a row is converted to float32, updated, and rounded stochastically.

#include "core/kernels/cpu/half_rows.h"
#include "core/kernels/cpu/row_updater.h"

namespace gradshard::detail::cpu {
namespace {

/// A row's key is its id or, in a hashed table, its index in the plan: rounding needs the id too.
template <OptimizerKind kOptimizerKind, class T, class Dim>
class HalfPrecisionUpdateSink {
 public:
  HalfPrecisionUpdateSink(InstructionSet isa, const UpdateKernelArgs& args, Dim dim)
      : updater_(args, dim),
        args_(args),
        dim_(dim),
        isa_(isa),
        rounding_seed_(args.table.step_state->coefficients.rounding_seed),
        float32_row_(static_cast<float*>(
            get_thread_scratch(ScratchPurpose::float32_row, dim * sizeof(float)))) {}

  const void* get_address(std::int64_t key) const { return updater_.get_row(get_slot(key)); }
  void prefetch_row(std::int64_t key) const { updater_.prefetch_row(get_slot(key)); }

  void consume_sum(std::int64_t key, const float* gradient) const {
    const std::int64_t id = args_.slots != nullptr ? args_.input.segments.rows[key] : key;
    if ((args_.slots != nullptr ? args_.slots[key] : id) == args_.table.padding_id) return;
    const std::int64_t slot = get_slot(key);
    auto* row = reinterpret_cast<T*>(updater_.get_row(slot));
    const auto round_weight = [noise = RoundingNoise(rounding_seed_, id)](float weight,
                                                                          int column) {
      return round_stochastically<T>(weight, noise(column));
    };
    widen_row(isa_, row, dim_, float32_row_);
    if (updater_.update_row(slot, float32_row_, gradient, round_weight))
      narrow_row(isa_, float32_row_, dim_, row);
  }

 private:
  std::int64_t get_slot(std::int64_t key) const {
    if (args_.slots != nullptr) return args_.slots[key];
    return args_.table.placement.get_slot(key);
  }

  RowUpdater<kOptimizerKind, T, Dim> updater_;
  UpdateKernelArgs args_;
  Dim dim_;
  InstructionSet isa_;
  std::uint64_t rounding_seed_;
  float* float32_row_;
};

template <class T>
void update_as(const CpuKernelContext& context, const UpdateKernelArgs& args) {
  dispatch_optimizer_kind(args.table.optimizer_kind, [&]<OptimizerKind kOptimizerKind> {
    for_each_sum<float>(
        context, args.input, DType::float32,
        args.slots != nullptr ? nullptr : args.input.segments.rows, [&]<class Dim>(Dim dim) {
          return HalfPrecisionUpdateSink<kOptimizerKind, T, Dim>(context.isa, args, dim);
        });
  });
}

}  // namespace

void update_half_precision_rows(const CpuKernelContext& context, const UpdateKernelArgs& args) {
  (args.table.dtype == DType::float16 ? update_as<Float16> : update_as<BFloat16>)(context, args);
}

}  // namespace gradshard::detail::cpu
