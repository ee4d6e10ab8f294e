#pragma once

#include <exception>
#include <string>
#include <vector>

#include "comm/messenger.h"
#include "server/protocol/reply.h"
#include "server/protocol/request.h"
#include "worker/client/catalog.h"
#include "worker/client/sharded_rows.h"

namespace gradshard::detail {

/// One call of a worker, from its request to each shard to their replies.
struct PendingCall {
  PendingCall(Context& context, RequestHeader header, std::string description = {},
              std::string payload = {})
      : header(header),
        tables(context.make_vector<ShardedRows>()),
        unrounded_gradients(context.make_vector<Tensor>()),
        payload(std::move(payload)),
        description(std::move(description)),
        stream(context.get_stream()) {}

  /// Sends the request for one shard, which is rank `peer`.
  void send_request(Context& context, Messenger& messenger, const Catalog& catalog, int shard_index,
                    int peer) const;
  /// Receives what follows that shard's reply to a pull.
  void receive_rows(Messenger& messenger, const Catalog& catalog, int shard_index, int peer) const;

  /// Combines a shard's reply with the others'. `get_shard_name` is for its error message, and may
  /// return nothing.
  void add_reply(int shard_index, int shard_count, Reply added,
                 FunctionRef<std::string()> get_shard_name);
  /// `next_step` is for the message.
  void throw_if_rejected(const Catalog& catalog, std::int64_t next_step) const;
  std::string get_description(const Catalog& catalog) const;

  RequestHeader header;
  PooledVector<ShardedRows> tables;  ///< The replies to a pull fill their `values`.
  /// For a step: each table's `values` before their conversion to the wire type.
  PooledVector<Tensor> unrounded_gradients;
  std::string payload;
  std::string description;  ///< For messages, if the call has no tables.
  Stream stream;
  /// The error of invalid input, which was sent as an empty call. The call fails with it.
  std::exception_ptr input_error;

  ReplyHeader reply;                        ///< Combined over the shards.
  std::string error_message;                ///< If its status is not `ok`.
  std::vector<std::string> reply_payloads;  ///< One for each shard, or none if all are empty.
  /// The worker's finished steps after this call. Negative until it is known.
  std::int64_t step_count = -1;
  int awaited_reply_count = 0;  ///< In a session.

  // RequestQueue sets these.
  bool is_done = false;
  std::exception_ptr error;
  bool is_error_observed = false;
};

}  // namespace gradshard::detail
