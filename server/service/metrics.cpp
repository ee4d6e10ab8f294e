#include "server/service/metrics.h"

#include <fmt/format.h>

#include <algorithm>

namespace gradshard::detail {
namespace {

std::string format_label(const char* name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

class MetricsWriter {
 public:
  explicit MetricsWriter(DurableShard& shard) : shard_(shard) {}

  void begin_metric(const char* name, const char* type, const char* help) {
    name_ = fmt::format("gradshard_{}", name);
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
  }

  template <class Number>
  void add_sample(const std::string& labels, Number value, const char* suffix = "") {
    text_ +=
        fmt::format("{}{}{} {}\n", name_, suffix, labels.empty() ? "" : "{" + labels + "}", value);
  }

  void add_sample(const std::string& labels, const LatencyHistogram& histogram) {
    const std::string prefix = labels.empty() ? "" : labels + ",";
    std::int64_t count = 0;
    for (std::size_t i = 0; i < histogram.counts.size(); ++i) {
      const bool is_last = i == LatencyHistogram::kUpperBounds.size();
      add_sample(
          prefix + format_label(
                       "le", is_last ? "+Inf" : fmt::to_string(LatencyHistogram::kUpperBounds[i])),
          count += histogram.counts[i], "_bucket");
    }
    add_sample(labels, histogram.total_seconds, "_sum");
    add_sample(labels, count, "_count");
  }

  template <class Value>
  void add_metric(const char* name, const char* type, const char* help, const Value& value) {
    begin_metric(name, type, help);
    add_sample("", value);
  }

  struct Table {
    std::string labels;
    ShardTable& rows;
    const TableMetrics& metrics;

    std::int64_t get_wire_bytes(std::int64_t count, Operation operation) const {
      return count * get_wire_format(rows.get_options(), operation).get_row_and_id_bytes();
    }
  };

  void add_table_metric(const char* name, const char* type, const char* help,
                        FunctionRef<void(const Table&)> add_samples) {
    begin_metric(name, type, help);
    for (int table_index = 0; table_index < shard_.get_engine().get_table_count(); ++table_index) {
      ShardTable& table = shard_.get_engine().get_table(table_index);
      add_samples({format_label("table", table.get_options().name), table,
                   shard_.get_metrics().tables[table_index]});
    }
  }

  const std::string& get_text() const { return text_; }

 private:
  DurableShard& shard_;
  std::string name_;
  std::string text_;
};

void add_table_metrics(MetricsWriter& writer, Context& context) {
  using Table = MetricsWriter::Table;
  const auto get_pull_labels = [](const Table& table) {
    return table.labels + ",operation=\"pull\"";
  };
  const auto get_push_labels = [](const Table& table) {
    return table.labels + ",operation=\"push\"";
  };
  writer.add_table_metric("rows_total", "counter", "Distinct rows of each request.",
                          [&](const Table& t) {
                            writer.add_sample(get_pull_labels(t), t.metrics.pulled_row_count);
                            writer.add_sample(get_push_labels(t), t.metrics.pushed_row_count);
                          });
  writer.add_table_metric(
      "bytes_total", "counter", "Bytes of those rows and ids.", [&](const Table& t) {
        writer.add_sample(get_pull_labels(t),
                          t.get_wire_bytes(t.metrics.pulled_row_count, Operation::pull));
        writer.add_sample(get_push_labels(t),
                          t.get_wire_bytes(t.metrics.pushed_row_count, Operation::step));
      });
  writer.add_table_metric("latency_seconds", "histogram",
                          "From a request's arrival to its last row, or to its update.",
                          [&](const Table& t) {
                            writer.add_sample(get_pull_labels(t), t.metrics.pull_latency);
                            writer.add_sample(get_push_labels(t), t.metrics.step_latency);
                          });
  writer.add_table_metric("staleness_steps", "summary",
                          "Updates between a worker's last pull and its push.",
                          [&](const Table& t) {
                            writer.add_sample(t.labels, t.metrics.total_staleness, "_sum");
                            writer.add_sample(t.labels, t.metrics.push_count, "_count");
                          });
  writer.add_table_metric(
      "table_steps", "gauge", "Updates that the table has had.", [&](const Table& t) {
        writer.add_sample(t.labels, t.rows.get_optimizer().read_step_count(context));
      });
  writer.add_table_metric(
      "table_memory_bytes", "gauge", "Weights and optimizer state on this shard.",
      [&](const Table& t) { writer.add_sample(t.labels, t.rows.get_byte_count()); });
  writer.add_table_metric(
      "table_log_bytes", "gauge", "Rows and ids logged since the last snapshot.",
      [&](const Table& t) { writer.add_sample(t.labels, t.metrics.logged_bytes); });
  writer.add_table_metric(
      "checkpoint_age_seconds", "gauge", "Since the table was last saved, or was in a snapshot.",
      [&](const Table& t) {
        if (!t.metrics.save_time) return;
        const std::chrono::duration<double> age = Clock::now() - *t.metrics.save_time;
        writer.add_sample(t.labels, age.count());
      });
}

}  // namespace

std::string format_metrics(DurableShard& shard, const ShardStatus& status) {
  MetricsWriter writer(shard);
  add_table_metrics(writer, shard.get_engine().get_context());
  writer.add_metric("log_bytes", "gauge", "The log's size.",
                    std::max<std::int64_t>(0, status.log_bytes));
  writer.add_metric("sync_seconds", "histogram", "Syncs of the log.",
                    shard.get_metrics().sync_latency);
  writer.add_metric("snapshots_total", "counter", "Snapshots taken.",
                    shard.get_metrics().snapshot_count);
  writer.add_metric("skipped_rows_total", "counter", "Rows that would not have been finite.",
                    shard.get_metrics().skipped_row_count);
  writer.add_metric("clients", "gauge", "Sessions.", status.client_count);
  writer.add_metric("awaited_workers", "gauge", "Workers that others wait for.",
                    status.awaited_workers.size());
  writer.begin_metric("worker_steps", "gauge", "Steps that each worker of the job has finished.");
  for (int worker = 0; const WorkerState& state : status.state.workers)
    writer.add_sample(format_label("worker", std::to_string(worker++)), state.step_count);
  return writer.get_text();
}

}  // namespace gradshard::detail
