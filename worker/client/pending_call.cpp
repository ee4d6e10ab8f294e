#include "worker/client/pending_call.h"

#include <algorithm>

namespace gradshard::detail {

void PendingCall::send_request(Context& context, Messenger& messenger, const Catalog& catalog,
                               int shard_index, int peer) const {
  RequestHeader encoded = header;
  encoded.table_count = static_cast<std::int32_t>(tables.size());
  encoded.payload_bytes = static_cast<std::int32_t>(payload.size());
  messenger.send(peer, Channel::request, encode_record(context, encoded));
  if (!tables.empty()) {
    const Tensor table_headers = allocate_records<TableRequestHeader>(context, encoded.table_count);
    auto* table_header = static_cast<TableRequestHeader*>(table_headers.mutable_raw());
    for (const ShardedRows& rows : tables) {
      const auto* bounds = rows.bounds.data<std::int32_t>() + shard_index;
      *table_header++ = {rows.table_index, bounds[1] - bounds[0], rows.learning_rate};
    }
    messenger.send(peer, Channel::request, table_headers);
  }
  if (!payload.empty()) messenger.send(peer, Channel::request, encode_bytes(context, payload));
  for (const ShardedRows& rows : tables) {
    const Device table_device = catalog.get_options(rows.table_index).device;
    messenger.send(peer, Channel::request, rows.slice_shard(rows.ids, shard_index), table_device);
    if (header.operation != Operation::pull)
      messenger.send(peer, Channel::request, rows.slice_shard(rows.values, shard_index),
                     table_device);
  }
}

void PendingCall::receive_rows(Messenger& messenger, const Catalog& catalog, int shard_index,
                               int peer) const {
  for (const ShardedRows& rows : tables)
    messenger.receive(peer, Channel::reply, rows.slice_shard(rows.values, shard_index),
                      catalog.get_options(rows.table_index).device);
}

void PendingCall::add_reply(int shard_index, int shard_count, Reply added,
                            FunctionRef<std::string()> get_shard_name) {
  reply.skipped_row_count += added.header.skipped_row_count;
  reply.next_assign_worker = added.header.next_assign_worker;
  reply.full_table_index = std::max(reply.full_table_index, added.header.full_table_index);
  reply.flags.user_flag |= added.header.flags.user_flag;
  reply.flags.task_has_more_work |= added.header.flags.task_has_more_work;
  reply.flags.is_aborted |= added.header.flags.is_aborted;
  if (!added.is_ok()) reply.status = added.header.status;
  if (added.payload.empty()) return;  // A rejection without a message follows another shard's.
  if (added.is_ok()) {
    reply_payloads.resize(shard_count);
    reply_payloads[shard_index] = std::move(added.payload);
    return;
  }
  error_message = std::move(added.payload);
  const bool is_same_on_all_shards = reply.status == Status::mismatch || reply.flags.is_aborted;
  if (const std::string name = is_same_on_all_shards ? "" : get_shard_name(); !name.empty())
    error_message += fmt::format(" (on {})", name);
}

void PendingCall::throw_if_rejected(const Catalog& catalog, std::int64_t next_step) const {
  if (reply.status == Status::ok) return;
  std::string prefix;
  if (reply.status == Status::mismatch) prefix = fmt::format("step {}: ", next_step);
  if (reply.status == Status::out_of_memory || reply.status == Status::device_error)
    prefix = get_description(catalog) + ": ";
  throw_status_error({reply.status, prefix + error_message});
}

std::string PendingCall::get_description(const Catalog& catalog) const {
  if (!description.empty()) return description;
  std::vector<std::string> names;
  names.reserve(tables.size());
  for (const ShardedRows& rows : tables)
    names.push_back(catalog.get_options(rows.table_index).name);
  return describe_call(header.operation, names);
}

}  // namespace gradshard::detail
