#include "server/storage/row_initializer.h"

#include <xxhash.h>

#include <algorithm>

#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

InitialWeights get_initial_weights(const TableOptions& options) {
  InitialWeights weights{XXH64(options.name.data(), options.name.size(), options.seed),
                         get_padding(options)};
  if (const auto* normal = std::get_if<Normal>(&options.init)) {
    weights.is_normal = true;
    weights.offset = static_cast<float>(normal->mean);
    weights.scale = static_cast<float>(normal->stddev);
  } else if (const auto* uniform = std::get_if<Uniform>(&options.init)) {
    weights.offset = static_cast<float>(uniform->low);
    weights.scale = static_cast<float>(uniform->high - uniform->low);
  }
  return weights;
}

float get_initial_moment(const Optimizer& optimizer) {
  return std::visit(
      [](const auto& settings) {
        if constexpr (requires { settings.initial_accumulator_value; })
          return static_cast<float>(settings.initial_accumulator_value);
        return 0.F;
      },
      optimizer);
}

}  // namespace

RowInitializer::RowInitializer(const TableOptions& options)
    : weights_(get_initial_weights(options)),
      has_zero_weights_(std::holds_alternative<Zeros>(options.init)),
      initial_moment_(get_initial_moment(options.optimizer)),
      dtype_(options.dtype),
      dim_(options.dim) {}

void RowInitializer::initialize_shard(Context& context, const Tensor& rows, Placement placement,
                                      int shard_index) const {
  Backend& backend = context.get_backend(rows.device());
  auto* weights = rows.mutable_data<float>();
  const std::int64_t stride = rows.size(1);
  if (!has_zero_weights_) {
    backend.for_each_element(
        InitializeWeights{weights_, weights, stride, dtype_, placement, shard_index}, rows.size(0),
        dim_);
  }
  if (initial_moment_ != 0) {
    float* moments = weights + get_weight_word_count(dtype_, dim_);
    backend.for_each_element(FillColumns{moments, stride, initial_moment_}, rows.size(0), dim_);
  }
  backend.synchronize();
}

void RowInitializer::write_moments(float* row) const {
  if (initial_moment_ != 0)
    std::fill_n(row + get_weight_word_count(dtype_, dim_), dim_, initial_moment_);
}

void RowInitializer::initialize_slots(Context& context, RowStore& store, SlotLayout layout,
                                      const NewRows& new_rows) const {
  if (new_rows.slots.empty()) return;
  const ResidentRows resident = store.pin_rows(
      {{new_rows.slots.data()}, std::ssize(new_rows.slots), INT64_MAX}, AccessMode::read_write);
  const auto* indices = static_cast<const std::int64_t*>(resident.indices.values.data);
  for (const std::int64_t index : std::span(indices, new_rows.slots.size())) {
    float* row = resident.rows + index * layout.row_word_count;
    std::fill_n(row, layout.row_word_count, 0);
    write_moments(row);
    if (layout.has_accumulator) resident.accumulators[index] = 0;
  }
  write_weights(context, new_rows.keys, indices, resident.rows, layout.row_word_count);
}

// Copying a row costs far less than generating it, so a small cache finds most repeated keys.
void RowInitializer::initialize_missing_rows(Context& context, IndexArray ids,
                                             const SlotSpan& slots, const Tensor& output) const {
  constexpr std::int64_t kMaxCacheSize = 1 << 14;
  if (has_zero_weights_) return;
  NewRows missing(context);
  auto cached_positions = context.make_vector<std::int64_t>();
  auto copies = context.make_vector<std::pair<std::int64_t, std::int64_t>>();
  for (std::int64_t i = 0; i < slots.size; ++i) {
    if (slots.values[i] != kNoRow) continue;
    if (cached_positions.empty()) cached_positions.resize(std::min(slots.size, kMaxCacheSize), i);
    std::int64_t& cached = cached_positions[map_hash_to_range(generate_random_bits(0, ids[i]),
                                                              std::ssize(cached_positions))];
    if (cached < i && ids[cached] == ids[i]) {
      copies.emplace_back(cached, i);
    } else {
      missing.add_row(ids[i], cached = i);
    }
  }
  auto* rows = output.mutable_data<float>();
  const std::int64_t width = get_weight_word_count(dtype_, dim_);
  write_weights(context, missing.keys, missing.slots.data(), rows, width);
  for (const auto& [from, to] : copies) std::copy_n(rows + from * width, width, rows + to * width);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes `rows`
void RowInitializer::write_weights(Context& context, std::span<const std::int64_t> keys,
                                   const std::int64_t* row_indices, float* rows,
                                   std::int64_t stride) const {
  if (keys.empty() || has_zero_weights_) return;
  const InitializeWeights operation{weights_, rows, stride,      dtype_,
                                    {},       0,    keys.data(), row_indices};
  context.get_backend(Device::cpu()).for_each_element(operation, std::ssize(keys), dim_);
}

}  // namespace gradshard::detail
