#include "job_records.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace examples {
namespace {

namespace gs = gradshard;

struct Record {
  std::string prefix;  ///< The table's name up to the value.
  std::string value;
  std::string subject;
  const char* remedy;
};

Record make_model_record(const JobDescription& description) {
  return {description.model_name + " model: ", description.model,
          fmt::format("the service's {} model", description.model_name),
          "use the same data and options, or another service"};
}

Record make_job_record(const gs::ConnectOptions& client, const JobDescription& description) {
  // The job's name could exceed the size limit of a table's name.
  return {fmt::format("job {:08x}: ", compute_crc(client.job)),
          fmt::format("{} on {}, --workers {}", description.model_name, description.data,
                      client.workers),
          fmt::format("job '{}'", client.job),
          "use the same data and options to resume it, or another --job to train a new one"};
}

/// If two workers created different records concurrently, the older one counts.
std::optional<std::string> find_stored_value(const gs::Cluster& cluster, const Record& record) {
  for (const gs::Table& table : cluster.tables()) {
    const std::string& name = table.options().name;
    if (name.starts_with(record.prefix)) return name.substr(record.prefix.size());
  }
  return std::nullopt;
}

void check_record(const gs::Cluster& cluster, const Record& record) {
  const std::string stored_value = find_stored_value(cluster, record).value_or(record.value);
  if (stored_value == record.value) return;
  throw std::runtime_error(
      fmt::format("{} has different data or settings: it has '{}', but this "
                  "run has '{}'; {}",
                  record.subject, stored_value, record.value, record.remedy));
}

}  // namespace

void check_job_records(const gs::Cluster& cluster, const gs::ConnectOptions& client,
                       const JobDescription& description) {
  check_record(cluster, make_model_record(description));
  check_record(cluster, make_job_record(client, description));
}

void create_job_records(gs::Cluster& cluster, const gs::ConnectOptions& client,
                        const JobDescription& description) {
  const Record job_record = make_job_record(client, description);
  const bool was_recorded = find_stored_value(cluster, job_record).has_value();
  for (const Record& record : {make_model_record(description), job_record}) {
    // An unnamed job cannot be resumed after it has ended.
    if (client.job.empty() && record.prefix == job_record.prefix) continue;
    if (!find_stored_value(cluster, record))
      cluster.table({.name = record.prefix + record.value, .rows = 1, .dim = 1});
    check_record(cluster, record);
  }

  if (cluster.rank() != 0) return;
  if (cluster.steps() > 0) {
    fmt::print(stderr, "rejoining after step {}{}\n", cluster.steps(),
               was_recorded ? "" : "; the job has no record of its data, so that is not verified");
  } else if (std::ranges::any_of(cluster.tables(), &gs::Table::was_found_trained)) {
    fmt::print(stderr, "starting job '{}' on the service's trained tables\n", client.job);
  }
}

}  // namespace examples
