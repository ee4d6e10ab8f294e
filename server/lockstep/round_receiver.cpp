#include "server/lockstep/round_receiver.h"

#include <algorithm>
#include <utility>

#include "server/engine/requests.h"

namespace gradshard::detail {

RoundReceiver::RoundReceiver(ShardEngine& engine, Messenger& messenger, int worker_count,
                             Timeout timeout)
    : context_(engine.get_context()),
      engine_(engine),
      messenger_(messenger),
      worker_count_(worker_count),
      timeout_(timeout),
      buffers_(worker_count),
      requests_(worker_count) {}

bool RoundReceiver::receive_round(Timeout first_call_timeout, std::int64_t step) {
  step_ = step;
  if (!wait_for_first_call(first_call_timeout)) return false;
  receive_table_headers();
  is_receiving_headers_ = false;
  for (int rank = 0; rank < worker_count_; ++rank) decode_request(rank);
  allocate_row_buffers();
  receive_rows();
  return true;
}

void RoundReceiver::clear() {
  std::ranges::fill(buffers_, HeaderBuffers{});
  for (Request& request : requests_) request.tables.clear();
  table_buffers_.clear();
}

bool RoundReceiver::has_left(int rank) const {
  return has_received(rank) && get_header(rank).operation == Operation::leave;
}

bool RoundReceiver::wait_for_first_call(Timeout timeout) {
  for (int rank = 0; rank < worker_count_ && !is_receiving_headers_; ++rank) {
    buffers_[rank].header = allocate_records<RequestHeader>(context_);
    messenger_.receive(rank, Channel::request, buffers_[rank].header);
  }
  is_receiving_headers_ = true;
  first_caller_ = -1;
  const auto has_call_or_no_workers = [&] {
    int left_count = 0;
    for (int rank = 0; rank < worker_count_ && first_caller_ < 0; ++rank) {
      if (has_left(rank)) {
        ++left_count;
      } else if (has_received(rank)) {
        first_caller_ = rank;
      }
    }
    return first_caller_ >= 0 || left_count == worker_count_;
  };
  messenger_.wait_until(has_call_or_no_workers, timeout);
  return first_caller_ >= 0;
}

// Each worker's are requested as soon as its header has arrived, so that a timeout can name the
// first caller's tables.
void RoundReceiver::receive_table_headers() {
  int disconnected_worker = -1;
  const auto is_complete = [&] {
    bool has_received_all = true;
    for (int rank = 0; rank < worker_count_; ++rank) {
      HeaderBuffers& buffers = buffers_[rank];
      if (has_received(rank) && !std::exchange(buffers.has_requested_body, true)) {
        if (has_left(rank)) disconnected_worker = rank;
        const RequestHeader& header = get_header(rank);
        buffers.table_headers = allocate_records<TableRequestHeader>(context_, header.table_count);
        buffers.payload = allocate_records<char>(context_, header.payload_bytes);
        messenger_.receive(rank, Channel::request, buffers.table_headers);
        messenger_.receive(rank, Channel::request, buffers.payload);
      }
      has_received_all &= has_received(rank);
    }
    return has_received_all || (disconnected_worker >= 0 && has_received(first_caller_));
  };
  if (!messenger_.wait_until(is_complete, timeout_)) throw_timeout_error();
  if (disconnected_worker >= 0)
    throw_error<PeerError>("step {}: worker rank {} has left the cluster, but rank {} called {}",
                           step_, disconnected_worker, first_caller_, describe_first_call());
}

void RoundReceiver::decode_request(int rank) {
  Request& request = requests_[rank];
  request.header = get_header(rank);
  request.payload = get_bytes(buffers_[rank].payload);
  for (const TableRequestHeader& table : get_table_headers(rank))
    request.tables.push_back(
        {.table_index = table.table_index, .learning_rate = table.learning_rate});
}

void RoundReceiver::allocate_row_buffers() {
  auto row_counts = context_.make_vector<std::pair<int, std::int64_t>>();
  const auto find_table = [&](int table_index) {
    return std::ranges::lower_bound(row_counts, std::pair(table_index, INT64_MIN));
  };
  for (int rank = 0; rank < worker_count_; ++rank) {
    for (const TableRequestHeader& table : get_table_headers(rank)) {
      auto count = find_table(table.table_index);
      if (count == row_counts.end() || count->first != table.table_index)
        count = row_counts.emplace(count, table.table_index, 0);
      count->second += table.row_count;
    }
  }
  const auto allocate_values = [&](int table_index, std::int64_t row_count,
                                   const RequestHeader& header) {
    const ShardTable& table = engine_.get_table(table_index);
    const WireFormat format = get_wire_format(table.get_options(), header);
    return context_.allocate_tensor({row_count, format.column_count}, format.dtype,
                                    table.get_device());
  };
  const RequestHeader& first_header = requests_.front().header;
  for (auto& [table_index, row_count] : row_counts) {
    const Tensor values = allocate_values(table_index, row_count, first_header);
    const Tensor ids = context_.allocate_tensor({row_count}, DType::int64, values.device());
    table_buffers_.push_back({table_index, ids, values});
    row_count = 0;  // It now counts the rows that are assigned to a worker.
  }
  for (int rank = 0; rank < worker_count_; ++rank) {
    Request& request = requests_[rank];
    const bool has_same_format =
        request.header.operation == first_header.operation &&
        request.header.flags.selects_optimizer_state == first_header.flags.selects_optimizer_state;
    for (std::size_t i = 0; TableRows& rows : request.tables) {
      const auto count = find_table(rows.table_index);
      const TableRows& buffer = table_buffers_[count - row_counts.begin()];
      const std::int64_t first = count->second;
      const std::int64_t end = count->second += get_table_headers(rank)[i++].row_count;
      rows.ids = buffer.ids.slice(first, end);
      // A request that will be rejected as a mismatch must still be received, in its own format.
      rows.values = has_same_format
                        ? buffer.values.slice(first, end)
                        : allocate_values(rows.table_index, end - first, request.header);
    }
  }
}

void RoundReceiver::receive_rows() {
  for (int rank = 0; rank < worker_count_; ++rank) {
    for (const TableRows& rows : requests_[rank].tables) {
      messenger_.receive(rank, Channel::request, rows.ids, rows.ids.device());
      if (requests_[rank].header.operation != Operation::pull)
        messenger_.receive(rank, Channel::request, rows.values, rows.ids.device());
    }
  }
  messenger_.flush();
  if (!messenger_.wait_for_receives(Channel::request, timeout_)) throw_timeout_error();
  // CUDA calls may block until the group has finished, and peers launch their part of it only once
  // they have this rank's request.
  if (messenger_.has_groups() &&
      !messenger_.wait_until([this] { return messenger_.is_idle(Channel::request); }, timeout_)) {
    throw_timeout_error();
  }
}

std::string RoundReceiver::describe_first_call() {
  if (is_receiving_headers_) {
    if (!has_received(first_caller_)) return describe_call(get_header(first_caller_).operation, {});
    decode_request(first_caller_);
  }
  return describe_request(engine_, requests_[first_caller_]);
}

void RoundReceiver::throw_timeout_error() {
  throw_error<PeerError>("step {}, {}: the server on rank {} waited {} s for worker {}", step_,
                         describe_first_call(), messenger_.get_rank(), get_seconds(timeout_),
                         describe_ranks(messenger_.get_pending_peers(Channel::request)));
}

}  // namespace gradshard::detail
