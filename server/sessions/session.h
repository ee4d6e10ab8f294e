#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/byte_stream.h"
#include "comm/tcp/tokens.h"
#include "server/checkpoint/checkpoint_directory.h"
#include "server/durability/durable_shard.h"

namespace gradshard::detail {

/// One client's requests to one shard, from their first byte to the last byte of their replies. It
/// reads ahead of the current request, so one that waits delays only the later replies.
class Session {
 public:
  /// A pull's rows are gathered as `stream` sends them, `chunk_bytes` at a time. Only a client that
  /// can reconnect has `on_termination`.
  Session(DurableShard& shard, ByteStream& stream, Access access, std::string peer_name,
          std::int64_t chunk_bytes, std::function<void()> on_termination = {});

  Access get_access() const { return access_; }
  const std::string& get_peer_name() const { return peer_name_; }
  /// Negative unless the client has joined the job.
  int get_worker_index() const { return worker_index_; }
  void set_worker_index(int worker_index) { worker_index_ = worker_index; }
  CheckpointDirectory& get_checkpoint_directory() { return checkpoint_directory_; }

  // These two return whether they made progress.
  bool read_requests(RequestReader::Admit admit);
  /// Requires that the shard's log is synced.
  bool write_replies();

  /// The request to serve. Null if there is none, or if the previous reply has not been sent.
  Request* get_current_request();
  /// Whether there is a current request that arrived at least `duration` ago.
  bool has_waited(Timeout duration);
  /// Finishes the current request.
  void queue_reply(const Reply& reply);
  /// Likewise for a valid pull.
  void queue_rows();
  /// Notifies the client of what its request is waiting for, unless that is unchanged.
  void send_wait_notice(std::string reason, bool is_progressing);
  /// Drops all requests, and sends the client `reason`.
  void terminate_session(std::string reason);

  bool is_terminated() const { return is_terminated_; }
  bool is_idle() const { return queue_.empty() && !has_output(); }
  /// Whether it has nothing to do until more bytes arrive, and holds no request.
  bool is_awaiting_request() const {
    return is_idle() && !is_terminated_ && !reader_.has_partial_request() && stream_.is_receiving();
  }
  bool has_output() const { return !output_.empty() || pull_ || stream_.is_sending(); }
  /// Whether progress depends on the client, so that a stall is its fault.
  bool is_waiting_for_client() const {
    return stream_.is_sending() || (reader_.has_partial_request() && stream_.is_receiving());
  }
  /// Of the complete requests that have no reply yet.
  std::int64_t get_queued_bytes() const;
  std::int64_t get_held_bytes() const {
    return get_queued_bytes() + reader_.get_partial_request_bytes();
  }

 private:
  struct QueuedRequest {
    Request request;
    Clock::time_point arrival_time;
  };
  /// The next row to send of the current request.
  struct PullCursor {
    std::size_t table_position = 0;
    std::int64_t row = 0;
  };

  void encode_reply(const Reply& reply);
  void send_row_chunks();

  Context& context_;
  DurableShard& shard_;
  ByteStream& stream_;
  Access access_;
  std::string peer_name_;
  std::int64_t chunk_bytes_;
  std::function<void()> on_termination_;
  int worker_index_ = -1;
  CheckpointDirectory checkpoint_directory_;

  RequestReader reader_;
  std::vector<QueuedRequest> queue_;
  std::string protocol_error_;  // In the bytes that follow the queued requests.
  std::vector<Tensor> output_;
  std::optional<PullCursor> pull_;
  std::string last_wait_reason_;
  bool has_stopped_reading_ = false;
  bool is_terminated_ = false;
};

}  // namespace gradshard::detail
