#include "server/engine/gradient_norm.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "server/engine/combined_batch.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

constexpr int kExponentsPerBin = 32;
constexpr int kExponentBias = 320;

/// Uses a fixed number of partial sums, so that the loop vectorises with the same result
/// everywhere.
double sum_row_terms(std::span<const float> row, const auto& get_term) {
  std::array<double, 8> sums = {};
  std::size_t column = 0;
  for (; column + sums.size() <= row.size(); column += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += get_term(row[column + i]);
  }
  for (std::size_t i = 0; column + i < row.size(); ++i) sums[i] += get_term(row[column + i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

double compute_row_term(std::span<const float> row, NormOrder order) {
  if (order == NormOrder::l2) return sum_row_terms(row, [](double x) { return x * x; });
  if (order == NormOrder::l1) return sum_row_terms(row, [](double x) { return std::fabs(x); });
  std::uint32_t max_bits = 0;
  for (const float x : row)
    max_bits = std::max(max_bits, std::bit_cast<std::uint32_t>(std::fabs(x)));
  return std::bit_cast<float>(max_bits);
}

}  // namespace

void NormAccumulator::add_term(double term) {
  max_term_bits_ = std::max(max_term_bits_, std::bit_cast<std::uint64_t>(std::fabs(term)));
  if (!std::isfinite(term)) return;
  int exponent = 0;
  const auto significand =
      static_cast<std::uint64_t>(std::ldexp(std::frexp(term, &exponent), DBL_MANT_DIG));
  const int position = exponent + kExponentBias;
  bins_[position / kExponentsPerBin] += static_cast<unsigned __int128>(significand)
                                        << position % kExponentsPerBin;
}

void visit_gradient_rows(Context& context, const TableOptions& table, const Tensor& ids,
                         const Tensor& gradients,
                         FunctionRef<void(std::int64_t, std::span<const float>)> visit) {
  const Tensor host_ids = context.make_contiguous(ids, Device::cpu());
  const Tensor rows =
      context.convert_dtype(context.make_contiguous(gradients, Device::cpu()), DType::float32);
  const Padding padding = get_padding(table);
  const auto* row = rows.data<float>();
  for (const std::int64_t id : std::span(host_ids.data<std::int64_t>(), host_ids.numel())) {
    const bool is_unused = id == kNoRow && !table.hashed;  // A GPU has not counted the rows.
    if (!is_unused && !padding.matches_id(id)) visit(id, std::span(row, table.dim));
    row += table.dim;
  }
}

void NormAccumulator::add_rows(Context& context, NormOrder order, const TableOptions& table,
                               const Tensor& ids, const Tensor& gradients) {
  visit_gradient_rows(
      context, table, ids, gradients,
      [&](std::int64_t, std::span<const float> row) { add_term(compute_row_term(row, order)); });
}

void NormAccumulator::add_accumulator(const NormAccumulator& other) {
  for (std::size_t i = 0; i < bins_.size(); ++i) bins_[i] += other.bins_[i];
  max_term_bits_ = std::max(max_term_bits_, other.max_term_bits_);
}

double NormAccumulator::get_norm(NormOrder order) const {
  const auto max_term = std::bit_cast<double>(max_term_bits_);
  if (order == NormOrder::infinity || !std::isfinite(max_term)) return max_term;
  double sum = 0;
  for (int exponent = -kExponentBias - DBL_MANT_DIG; const auto bin : bins_) {
    sum += std::ldexp(static_cast<double>(bin), exponent);
    exponent += kExponentsPerBin;
  }
  return order == NormOrder::l2 ? std::sqrt(sum) : sum;
}

std::string compute_shard_norms(ShardEngine& engine, std::span<const PreparedBatch> batches,
                                NormOrder order) {
  Context& context = engine.get_context();
  engine.get_capacity().release_scratch();
  const CombinedBatch combined(engine, batches);
  std::string payload;
  for (const TableUpdate& update : combined.get_updates()) {
    const Tensor sums = update.plan != nullptr
                            ? sum_segments(context, {update.plan, 1}, {&update.values, 1}).front()
                            : update.values.matrix;
    NormAccumulator accumulator;
    accumulator.add_rows(context, order, engine.get_table(update.table_index).get_options(),
                         update.ids, sums);
    payload.append(reinterpret_cast<const char*>(&accumulator), sizeof accumulator);
  }
  return payload;
}

}  // namespace gradshard::detail
