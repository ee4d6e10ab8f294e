#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/embedding/placement.h"
#include "server/cli/commands.h"
#include "server/cli/terminal.h"
#include "server/protocol/table_checks.h"
#include "server/protocol/table_spec.h"
#include "server/storage/key_index.h"

namespace gradshard::detail::cli {
namespace {

TableOptions parse_table_argument(const std::string& text) {
  TableOptions table{.name = text};
  const char* end = text.data() + text.size();
  const char* next = std::from_chars(text.data(), end, table.rows).ptr;
  if (*next == 'x') next = std::from_chars(next + 1, end, table.dim).ptr;
  const std::array<Optimizer, 5> optimizers{Sgd{}, Adagrad{}, RowwiseAdagrad{}, Adam{}, Ftrl{}};
  const auto* optimizer = std::ranges::find(
      optimizers, std::string(next),
      [](const Optimizer& candidate) { return std::string(":") + get_optimizer_name(candidate); });
  if (optimizer == optimizers.end())
    throw_error("--table must be ROWSxDIM:(sgd|adagrad|rowwise_adagrad|adam|ftrl), not '{}'", text);
  table.optimizer = *optimizer;
  check_table_options(table);
  return table;
}

}  // namespace

void estimate_memory(const EstimateOptions& options) {
  std::vector<SavedTable> tables;
  if (!options.checkpoint.empty()) tables = open_checkpoint(options.checkpoint).tables;
  for (const std::string& text : options.tables)
    tables.push_back(SavedTable::from_options(parse_table_argument(text)));
  if (tables.empty()) throw_error("estimate requires --table or --checkpoint");

  TextTable rows{{"table", "weights", "state", "per shard"}};
  double total_bytes = 0;
  double max_row_bytes = 0;
  for (const SavedTable& table : tables) {
    const auto slot_count =
        static_cast<double>(Placement(options.shard_count).get_slot_count(table.get_row_count()));
    const double weight_bytes =
        4 * static_cast<double>(get_weight_word_count(table.options.dtype, table.options.dim));
    const auto slot_bytes = static_cast<double>(
        table.get_row_bytes() +
        (table.options.hashed ? KeyIndex::kBytesPerKey - 4 * kKeyRecordWords : 0));
    rows.push_back({escape_control_characters(table.options.name),
                    format_byte_count(slot_count * weight_bytes),
                    format_byte_count(slot_count * (slot_bytes - weight_bytes)),
                    format_byte_count(slot_count * slot_bytes)});
    total_bytes += slot_count * slot_bytes;
    max_row_bytes = std::max(max_row_bytes, 4 * static_cast<double>(table.options.dim));
  }
  // The bound of docs/architecture.md, for a rank that is also a worker, with balanced shards.
  const double worker_count = options.worker_count > 0 ? options.worker_count : options.shard_count;
  const double id_count =
      static_cast<double>(options.id_count) * (1 + worker_count / options.shard_count);
  const double buffer_bytes = id_count * (4 * max_row_bytes + 48) + 64e6;
  rows.push_back({"buffers, at most", "", "", format_byte_count(buffer_bytes)});
  rows.push_back({"total", "", "", format_byte_count(total_bytes + buffer_bytes)});
  print_table(rows);
}

}  // namespace gradshard::detail::cli
