#include "server/sessions/session.h"

#include "comm/log.h"
#include "comm/messenger.h"

namespace gradshard::detail {

Session::Session(DurableShard& shard, ByteStream& stream, Access access, std::string peer_name,
                 std::int64_t chunk_bytes, std::function<void()> on_termination)
    : context_(shard.get_engine().get_context()),
      shard_(shard),
      stream_(stream),
      access_(access),
      peer_name_(std::move(peer_name)),
      chunk_bytes_(chunk_bytes),
      on_termination_(std::move(on_termination)),
      checkpoint_directory_(shard.get_options().checkpoint_paths),
      reader_(shard.create_request_reader()) {}

bool Session::read_requests(RequestReader::Admit admit) {
  constexpr std::size_t kMaxQueuedRequestCount = 16;
  bool has_read = false;
  while (!has_stopped_reading_ && queue_.size() < kMaxQueuedRequestCount) {
    try {
      std::optional<Request> request = reader_.poll_request(stream_, admit);
      if (!request) break;
      has_stopped_reading_ = request->header.operation == Operation::leave;
      if (has_stopped_reading_ && worker_index_ >= 0) {  // The client abandons its other requests.
        queue_.clear();
        pull_.reset();
      }
      queue_.push_back({*std::move(request), Clock::now()});
    } catch (const Error& error) {
      protocol_error_ = error.what();
      has_stopped_reading_ = true;
    }
    has_read = true;
  }
  if (protocol_error_.empty() || !queue_.empty() || is_terminated_) return has_read;
  terminate_session(protocol_error_);
  return true;
}

Request* Session::get_current_request() {
  return queue_.empty() || has_output() ? nullptr : &queue_.front().request;
}

bool Session::has_waited(Timeout duration) {
  return get_current_request() != nullptr && Clock::now() - queue_.front().arrival_time >= duration;
}

void Session::queue_reply(const Reply& reply) {
  encode_reply(reply);
  queue_.erase(queue_.begin());
}

void Session::queue_rows() {
  encode_reply({});
  pull_ = PullCursor{};
}

void Session::send_wait_notice(std::string reason, bool is_progressing) {
  if (reason == last_wait_reason_ && !is_progressing) return;
  encode_reply({{.status = Status::waiting, .flags = {.is_progressing = is_progressing}}, reason});
  last_wait_reason_ = std::move(reason);
}

void Session::terminate_session(std::string reason) {
  if (is_terminated_) return;
  log_info(fmt::format("terminating the session of {}: {:?}", peer_name_, reason));
  worker_index_ = -1;
  // In the middle of a pull, the client would read the reply as rows.
  if (!pull_) encode_reply(Reply::from_error({Status::terminated, std::move(reason)}));
  pull_.reset();
  queue_.clear();
  checkpoint_directory_.abort_save();  // The client's next session may repeat the save at once.
  has_stopped_reading_ = is_terminated_ = true;
  if (on_termination_) on_termination_();
}

std::int64_t Session::get_queued_bytes() const {
  std::int64_t bytes = 0;
  for (const QueuedRequest& queued : queue_) bytes += get_encoded_bytes(queued.request);
  return bytes;
}

void Session::encode_reply(const Reply& reply) {
  SessionReplyHeader header{.reply = reply.get_encoded_header(),
                            .log_sequence_number = shard_.get_log_sequence_number(),
                            .checkpoint_step = shard_.get_checkpoint_step()};
  if (worker_index_ >= 0) {
    const WorkerState& worker = shard_.get_scheduler().get_worker(worker_index_);
    header.committed_transaction_id = worker.last_committed_transaction_id;
    header.worker_step_count = worker.step_count;
  }
  output_.push_back(encode_record(context_, header));
  if (!reply.payload.empty()) output_.push_back(encode_bytes(context_, reply.payload));
  last_wait_reason_.clear();
}

// A load must neither change a reply's remaining rows nor delay them, as no wait notice can come
// between rows. So a client that can reconnect repeats its pull, and any other gets all rows first.
bool Session::write_replies() {
  if (pull_ && shard_.is_loading() && on_termination_)
    terminate_session("a load has interrupted a lookup");
  const bool can_gather = pull_ && (!stream_.is_sending() || shard_.is_loading());
  if (output_.empty() && !can_gather) return false;
  for (const Tensor& part : output_) stream_.send(part);
  output_.clear();
  if (can_gather) send_row_chunks();
  while (pull_ && shard_.is_loading()) send_row_chunks();
  return true;
}

// It sends about `chunk_bytes_`, so that a slow client holds little memory and others are served in
// between.
void Session::send_row_chunks() {
  constexpr std::size_t kMaxTablesPerCall = 32;
  const auto& [request, arrival_time] = queue_.front();
  auto& [position, row] = *pull_;
  const std::size_t end_position = std::min(request.tables.size(), position + kMaxTablesPerCall);
  for (std::int64_t sent_bytes = 0; position < end_position && sent_bytes < chunk_bytes_;) {
    const TableRows& table = request.tables[position];
    const ShardTable& shard_table = shard_.get_engine().get_table(table.table_index);
    const WireFormat format = get_wire_format(shard_table.get_options(), request.header);
    const std::int64_t end_row =
        std::min(table.ids.numel(), row + get_rows_per_chunk(chunk_bytes_, format.get_row_bytes()));
    const Tensor rows =
        shard_.get_row_pool().allocate_tensor({end_row - row, format.column_count}, format.dtype);
    const Tensor ids = table.ids.slice(row, end_row);
    if (request.header.flags.selects_optimizer_state) {
      shard_table.read_optimizer_state(context_, ids, rows);
    } else {
      shard_.get_engine().pull_rows(table.table_index, ids, rows);
    }
    stream_.send(rows);
    sent_bytes += rows.bytes();
    row = end_row;
    if (row < table.ids.numel()) return;
    ++position;
    row = 0;
  }
  if (position < request.tables.size()) return;
  shard_.get_metrics().record_pull(request, arrival_time, worker_index_,
                                   shard_.get_scheduler().get_worker_count());
  pull_.reset();
  queue_.erase(queue_.begin());
}

}  // namespace gradshard::detail
