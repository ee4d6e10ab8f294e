#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/messenger.h"
#include "server/engine/shard_engine.h"
#include "server/protocol/request.h"

namespace gradshard::detail {

/// Receives one request from every worker. All workers' rows of a table arrive in one buffer on the
/// table's device, in rank order.
class RoundReceiver {
 public:
  RoundReceiver(ShardEngine& engine, Messenger& messenger, int worker_count, Timeout timeout);

  /// Returns false if all workers have left, or if none calls within `first_call_timeout`. The
  /// others then have the cluster's timeout to follow. `step` is for error messages.
  bool receive_round(Timeout first_call_timeout, std::int64_t step);
  /// Frees the round's memory.
  void clear();

  /// The `values` of a pull are a buffer for its reply.
  std::span<const Request> get_requests() const { return requests_; }
  /// Each table's entire buffer, by table index.
  std::span<const TableRows> get_table_buffers() const { return table_buffers_; }

 private:
  /// A request's parts that precede its rows.
  struct HeaderBuffers {
    Tensor header;
    Tensor table_headers;
    Tensor payload;
    bool has_requested_body = false;
  };

  bool wait_for_first_call(Timeout timeout);
  void receive_table_headers();
  void decode_request(int rank);
  void allocate_row_buffers();
  void receive_rows();

  bool has_received(int rank) const { return !messenger_.is_receiving(rank, Channel::request); }
  const RequestHeader& get_header(int rank) const {
    return get_records<RequestHeader>(buffers_[rank].header).front();
  }
  std::span<const TableRequestHeader> get_table_headers(int rank) const {
    return get_records<TableRequestHeader>(buffers_[rank].table_headers);
  }
  bool has_left(int rank) const;
  std::string describe_first_call();
  [[noreturn]] void throw_timeout_error();

  Context& context_;
  ShardEngine& engine_;
  Messenger& messenger_;
  int worker_count_;
  Timeout timeout_;

  std::vector<HeaderBuffers> buffers_;
  std::vector<Request> requests_;
  std::vector<TableRows> table_buffers_;
  std::int64_t step_ = 0;
  int first_caller_ = 0;
  bool is_receiving_headers_ = false;
};

}  // namespace gradshard::detail
