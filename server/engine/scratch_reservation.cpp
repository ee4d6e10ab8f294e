#include "server/engine/scratch_reservation.h"

namespace gradshard::detail {

void ScratchReservation::count_batch(const UpdateBatch& batch, int sign) {
  constexpr std::int64_t kPlanBytesPerId = 64;
  required_.batch_count += sign;
  for (const TableUpdate& update : batch.tables) {
    const Tensor& values = update.values.matrix;
    const bool is_on_gpu = tables_[update.table_index].get_device().is_cuda();
    std::int64_t bytes =
        kPlanBytesPerId * update.ids.numel() + values.bytes() / 16;  // With partial sums.
    if (values.dtype() != DType::float32) bytes += 4 * values.numel();
    required_.bytes[is_on_gpu ? 1 : 0] += sign * bytes;
    (is_on_gpu ? required_.bytes[1] : required_.concatenation_bytes) += sign * values.bytes();
  }
}

void ScratchReservation::allocate_memory(Context& context, const UpdateBatch* replaced) {
  if (replaced != nullptr) remove_batch(*replaced);
  auto bytes = required_.bytes;
  if (required_.batch_count > 1) bytes[0] += required_.concatenation_bytes;
  if (replaced != nullptr) add_batch(*replaced);
  for (const int i : {0, 1}) {
    const Device device = i == 0 ? Device::cpu() : Device::cuda();
    if (bytes[i] > memory_[i].bytes())
      memory_[i] = context.allocate_tensor({bytes[i] / 8 * 9}, DType::byte, device);
  }
}

}  // namespace gradshard::detail
