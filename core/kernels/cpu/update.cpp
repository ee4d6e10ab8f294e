#include "core/kernels/cpu/row_updater.h"

namespace gradshard::detail::cpu {
namespace {

/// A row's key is its id or, in a hashed table, its slot.
template <OptimizerKind kOptimizerKind, class Dim>
class UpdateSink {
 public:
  UpdateSink(const UpdateKernelArgs& args, Dim dim)
      : updater_(args, dim), padding_id_(args.table.padding_id), placement_(args.table.placement) {}

  const void* get_address(std::int64_t key) const {
    return updater_.get_row(placement_.get_slot(key));
  }
  void prefetch_row(std::int64_t key) const { updater_.prefetch_row(placement_.get_slot(key)); }

  void consume_sum(std::int64_t key, const float* gradient) const {
    if (key == padding_id_) return;
    const std::int64_t slot = placement_.get_slot(key);
    updater_.update_row(slot, updater_.get_row(slot), gradient,
                        [](float weight, int) { return weight; });
  }

 private:
  RowUpdater<kOptimizerKind, float, Dim> updater_;
  std::int64_t padding_id_;
  Placement placement_;
};

}  // namespace

void update_rows(const CpuKernelContext& context, const UpdateKernelArgs& args) {
  if (args.table.dtype != DType::float32) return update_half_precision_rows(context, args);
  dispatch_optimizer_kind(args.table.optimizer_kind, [&]<OptimizerKind kOptimizerKind> {
    for_each_sum<float>(
        context, args.input, DType::float32,
        args.slots != nullptr ? args.slots : args.input.segments.rows,
        [&]<class Dim>(Dim dim) { return UpdateSink<kOptimizerKind, Dim>(args, dim); });
  });
}

}  // namespace gradshard::detail::cpu
