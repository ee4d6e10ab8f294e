#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "server/engine/shard_engine.h"

namespace gradshard::detail {

/// The numbers are stored in logs.
enum class NormOrder : std::uint8_t { infinity = 0, l1 = 1, l2 = 2 };

/// Visits the `gradients` of the distinct `ids` that a step would apply to `table`, which excludes
/// its padding row. Tensors may be on any device.
void visit_gradient_rows(Context& context, const TableOptions& table, const Tensor& ids,
                         const Tensor& gradients,
                         FunctionRef<void(std::int64_t id, std::span<const float> row)> visit);

/// Adds the rows' terms of a norm exactly, so that the result depends neither on their order nor on
/// their division among shards. A reply to `compute_norms` has its bytes.
class NormAccumulator {
 public:
  /// Adds the rows of `visit_gradient_rows`.
  void add_rows(Context& context, NormOrder order, const TableOptions& table, const Tensor& ids,
                const Tensor& gradients);
  void add_accumulator(const NormAccumulator& other);
  double get_norm(NormOrder order) const;

 private:
  void add_term(double term);

  // Each bin sums the significands of the terms in a range of 32 exponents. A row's sum of squares
  // is 0, or between 2^-298 and 2^280.
  std::array<unsigned __int128, 19> bins_ = {};
  std::uint64_t max_term_bits_ = 0;  // In this order, NaN is above infinity.
  [[maybe_unused]] std::uint64_t padding_ = 0;
};

/// Returns an encoded NormAccumulator for each table of `batches`, of their summed gradients.
std::string compute_shard_norms(ShardEngine& engine, std::span<const PreparedBatch> batches,
                                NormOrder order);

}  // namespace gradshard::detail
