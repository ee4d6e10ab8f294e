#include "server/storage/memory_row_store.h"

#include <gradshard/error.h>

#include <algorithm>
#include <functional>

namespace gradshard::detail {
namespace {

void grow_rows(Context& context, Tensor& array, std::int64_t row_count) {
  if (row_count <= array.size(0)) return;
  const Shape shape = Shape{row_count}.joined(array.shape().from(1));
  if (can_remap(array)) {
    array = remap_tensor(array, shape);
    return;
  }
  const Tensor larger = Tensor::zeros(shape, array.dtype(), array.device());
  context.copy_tensor(array, larger.slice(0, array.size(0)));
  array = larger;
}

// In chunks that stay in the CPU's cache.
void gather_to_host(Context& context, const Tensor& array, const SlotSpan& slots,
                    const Tensor& output) {
  constexpr std::int64_t kChunkWordCount = 1 << 18;
  const std::int64_t width = array.strides()[0];
  const std::int64_t rows_per_chunk = std::max<std::int64_t>(1, kChunkWordCount / width);
  for (std::int64_t first = 0; first < slots.size; first += rows_per_chunk) {
    const Tensor target = output.slice(first, std::min(first + rows_per_chunk, slots.size));
    const Tensor chunk = context.allocate_tensor(target.shape(), DType::float32, array.device());
    const auto* values = static_cast<const char*>(slots.values.data);
    const bool is_64_bit = slots.values.is_64_bit;
    const GatherKernelArgs args{.ids = {values + first * (is_64_bit ? 8 : 4), is_64_bit},
                                .id_count = static_cast<std::uint32_t>(chunk.size(0)),
                                .row_count = slots.value_limit,
                                .placement = slots.placement,
                                .matrix = array.data<float>(),
                                .stride = width,
                                .dim = width,
                                .out = chunk.mutable_raw(),
                                .allows_no_row = slots.may_have_missing_rows};
    context.get_backend(array.device()).gather_rows({&args, 1});
    context.copy_tensor(chunk, target);
  }
}

}  // namespace

MemoryRowStore::MemoryRowStore(SlotLayout layout, Device device, bool is_sparse)
    : layout_(layout),
      is_sparse_(is_sparse),
      arrays_{Tensor::zeros({0, layout.row_word_count}, DType::float32, device),
              Tensor::zeros({0}, DType::float32, device)} {}

void MemoryRowStore::reserve_slots(Context& context, std::int64_t slot_count) {
  if (slot_count <= capacity_) return;
  const auto grow_arrays = [&](std::int64_t capacity) {
    grow_rows(context, arrays_.rows, capacity);
    if (layout_.has_accumulator) grow_rows(context, arrays_.accumulators, capacity);
    capacity_ = capacity;
  };
  // Remapping copies nothing, so a small margin suffices, and leaves more of the address space.
  const std::int64_t margin = capacity_ / (can_remap(arrays_.rows) ? 16 : 2);
  try {
    grow_arrays(std::max(slot_count, capacity_ + margin));
  } catch (const OutOfMemory&) {
    grow_arrays(slot_count);  // The margin for later growth may be what does not fit.
  }
  for (const Tensor& array : {arrays_.rows, arrays_.accumulators}) {
    if (is_sparse_ && can_remap(array)) sparse_arrays_.emplace_back(array);
  }
}

ResidentRows MemoryRowStore::pin_rows(SlotSpan slots, AccessMode mode) {
  if (mode == AccessMode::read_write && !sparse_arrays_.empty()) {
    for (WrittenPages& pages : sparse_arrays_) pages.record_slots(slots);
    std::erase_if(sparse_arrays_, std::mem_fn(&WrittenPages::is_finished));
  }
  return {arrays_.rows.mutable_data<float>(), arrays_.accumulators.mutable_data<float>(), capacity_,
          std::move(slots)};
}

SlotArrays MemoryRowStore::pin_range(std::int64_t first, std::int64_t end, AccessMode /*mode*/) {
  return arrays_.slice(first, end);
}

void MemoryRowStore::trim_range(std::int64_t first, std::int64_t end) {
  for (WrittenPages& pages : sparse_arrays_) pages.record_range(first, end);
}

void MemoryRowStore::discard_slots(std::int64_t first) {
  const auto [rows, accumulators] = arrays_.slice(first, capacity_);
  if (get_device().is_cuda()) return;
  for (const Tensor& array : {rows, accumulators})
    release_pages(array.mutable_raw(), array.bytes());
}

void MemoryRowStore::copy_rows(Context& context, const SlotSpan& slots, const SlotArrays& output) {
  gather_to_host(context, arrays_.rows, slots, output.rows);
  if (layout_.has_accumulator)
    gather_to_host(context, arrays_.accumulators, slots, output.accumulators);
}

}  // namespace gradshard::detail
