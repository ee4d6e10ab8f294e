#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/protocol/shard_state.h"
#include "worker/client/node.h"
#include "worker/client/pending_call.h"

namespace gradshard::detail {

/// A worker's session with one shard. To a service it connects when it has a request, and after a
/// lost connection it repeats every request that has no reply.
class ShardConnection {
 public:
  ShardConnection(Node& node, const Catalog& catalog, int shard_index);

  /// Sends the call's request or, if it `is_commit`, the `commit` of its transaction. The reply is
  /// added to `call`.
  void post_request(PendingCall& call, bool is_commit = false);
  /// Processes the replies that have arrived. Throws if the shard has terminated the session.
  void poll_replies();

  bool is_sending() const {
    return has_sent_handshake_ && node_.get_messenger().is_sending(rank_, Channel::request);
  }
  bool is_idle() const { return requests_.empty(); }
  /// Whether the shard has terminated the session, as opposed to being unreachable.
  bool is_terminated() const { return is_terminated_; }
  /// Whether the shard has reported progress on a long task since the last call.
  bool consume_progress_notice() { return std::exchange(has_progress_notice_, false); }
  /// The last one that was not a wait notice.
  const SessionReplyHeader& get_last_reply() const { return last_reply_; }

  /// Once it is set, each new connection starts with this request.
  JoinRequest& get_join_request() { return join_ ? *join_ : join_.emplace(); }

  std::string get_address() const;
  /// Such as "shard 1 at host:7070", or "server rank 3".
  std::string get_name() const;
  /// The name, and what is known to delay the shard.
  std::string describe_delay() const;

 private:
  struct InFlightRequest {
    PendingCall* call;
    bool is_commit;
  };
  enum class State : std::uint8_t { idle, reading_header, reading_body };
  /// Which reply comes next on a new connection to a service.
  enum class Setup : std::uint8_t { handshake, join, done };

  void send_request(const InFlightRequest& request);
  void receive_body();
  void handle_reply();

  /// Returns whether requests can be sent.
  bool ensure_connected();
  void send_handshake();
  void disconnect();

  Node& node_;
  const Catalog& catalog_;
  int shard_index_;
  int rank_;

  std::vector<InFlightRequest> requests_;  // Oldest first.
  State state_ = State::idle;
  Tensor header_buffer_;
  SessionReplyHeader header_;
  Tensor payload_;
  SessionReplyHeader last_reply_;
  std::string delay_reason_;
  bool has_progress_notice_ = false;
  bool is_terminated_ = false;

  std::optional<JoinRequest> join_;
  bool has_sent_handshake_ = false;
  bool has_sent_join_ = false;
  Setup setup_ = Setup::done;
  Timeout backoff_{0};
  Clock::time_point retry_time_;
};

}  // namespace gradshard::detail
