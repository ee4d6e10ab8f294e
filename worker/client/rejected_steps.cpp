#include "worker/client/rejected_steps.h"

#include <algorithm>

namespace gradshard::detail {

void attach_rejected_step_counts(Catalog& catalog, PendingCall& step) {
  const auto has_count = [&](const ShardedRows& rows) {
    return catalog.get_entry(rows.table_index).rejected_step_count > 0;
  };
  if (std::ranges::none_of(step.tables, has_count)) return;
  std::vector<std::int64_t> counts;
  counts.reserve(step.tables.size());
  for (const ShardedRows& rows : step.tables)
    counts.push_back(std::exchange(catalog.get_entry(rows.table_index).rejected_step_count, 0));
  step.payload = encode_table_parameters(counts);
}

void restore_rejected_step_counts(Catalog& catalog, const PendingCall& step) {
  for (std::size_t i = 0; const ShardedRows& rows : step.tables) {
    std::int64_t& count = catalog.get_entry(rows.table_index).rejected_step_count;
    count += get_table_parameter(step.payload, i++);
    if (rows.table_index == step.reply.full_table_index) ++count;
  }
}

Expected<PreparedBatch> prepare_local_step(ShardEngine& engine, Catalog& catalog,
                                           UpdateBatch batch) {
  for (TableUpdate& update : batch.tables) {
    const CatalogEntry& table = catalog.get_entry(update.table_index);
    update.rejected_step_count = table.rejected_step_count;
    update.beta1 = table.beta1;
  }
  Expected<PreparedBatch> prepared = engine.prepare_batch(std::move(batch));
  if (prepared) {
    for (const TableUpdate& update : prepared->get_batch().tables)
      catalog.get_entry(update.table_index).rejected_step_count = 0;
  } else if (const int table_index = prepared.error().full_table_index; table_index >= 0) {
    ++catalog.get_entry(table_index).rejected_step_count;
  }
  return prepared;
}

}  // namespace gradshard::detail
