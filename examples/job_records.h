#pragma once

#include <gradshard/gradshard.h>
#include <zlib.h>

#include <cstdint>
#include <span>
#include <string>

// A service identifies a job by its name, and does not know its data. So an example records its
// data and settings there. A record is a table of one element, whose name is "key: value".

namespace examples {

struct JobDescription {
  std::string model_name;
  /// What every job that trains the model's tables must agree on.
  std::string model;
  /// What determines the batch of each step, besides `model` and the worker count.
  std::string data;
};

/// Throws if the service has a record that differs from `description`.
void check_job_records(const gradshard::Cluster& cluster, const gradshard::ConnectOptions& client,
                       const JobDescription& description);

/// Creates the missing records, and checks all. Worker 0 prints which state the job starts from.
void create_job_records(gradshard::Cluster& cluster, const gradshard::ConnectOptions& client,
                        const JobDescription& description);

/// Returns the CRC-32 of a contiguous range's bytes, continuing from `crc`.
std::uint32_t compute_crc(const auto& values, std::uint32_t crc = 0) {
  const std::span span(values);
  return crc32_z(crc, reinterpret_cast<const Bytef*>(span.data()), span.size_bytes());
}

}  // namespace examples
