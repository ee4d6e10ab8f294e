#include "comm/messenger.h"

#include <algorithm>

#include "core/base/throw_error.h"

namespace gradshard::detail {

Messenger::Messenger(Context& context, std::unique_ptr<Transport> transport,
                     std::int64_t chunk_bytes, std::function<bool()> is_interrupted)
    : context_(context),
      transport_(std::move(transport)),
      chunk_bytes_(chunk_bytes),
      is_interrupted_(std::move(is_interrupted)),
      peers_(transport_->get_rank_count()) {}

std::int64_t Messenger::get_chunk_row_count(const Tensor& tensor) const {
  if (tensor.numel() == 0) return 1;
  return get_rows_per_chunk(chunk_bytes_, tensor.bytes() / tensor.size(0));
}

void Messenger::connect_gpus(Device gpu) {
  if (route_.kind != GpuTransport::automatic) return;
  std::optional<Device> local_gpu = context_.get_gpu();
  if (!local_gpu && cuda_device_count() > std::max(gpu.index(), 0)) local_gpu = gpu.resolved();
  route_ = transport_->connect_gpus(local_gpu);
  if (has_groups()) context_.get_backend(route_.transport->get_device());
}

bool Messenger::is_grouped(std::optional<Device> table_device) const {
  return table_device && has_groups() &&
         table_device->is_cuda() == route_.transport->get_device().is_cuda();
}

void Messenger::send(int peer, Channel channel, const Tensor& tensor,
                     std::optional<Device> table_device) {
  start_transfer({Direction::send, channel, peer, tensor}, table_device);
  peers_[peer].bytes_sent += tensor.bytes();
}

void Messenger::receive(int peer, Channel channel, const Tensor& tensor,
                        std::optional<Device> table_device) {
  start_transfer({Direction::receive, channel, peer, tensor}, table_device);
  peers_[peer].bytes_received += tensor.bytes();
}

void Messenger::flush() {
  if (has_groups()) route_.transport->flush(context_.get_stream());
}

bool Messenger::has_pending_group() const {
  return has_groups() && std::ranges::any_of(peers_, &Peer::is_in_pending_group);
}

bool Messenger::poll_groups() {
  if (!has_pending_group()) return true;
  if (!route_.transport->poll_completion()) return false;
  for (Peer& peer : peers_) peer.is_in_pending_group = false;
  for (const Transfer& transfer : staged_group_receives_)
    context_.copy_tensor(transfer.data, *transfer.destination);
  staged_group_receives_.clear();
  return true;
}

std::vector<int> Messenger::get_group_peers() const {
  std::vector<int> ranks;
  for (int peer = 0; peer < get_rank_count(); ++peer) {
    if (peer != get_rank() && peers_[peer].is_in_pending_group) ranks.push_back(peer);
  }
  return ranks.empty() ? std::vector{get_rank()} : ranks;
}

void Messenger::send_chunked(int peer, Channel channel, const Tensor& tensor,
                             FunctionRef<void(std::int64_t, std::int64_t)> fill_rows) {
  const std::int64_t chunk_row_count = get_chunk_row_count(tensor);
  for (std::int64_t begin = 0; begin < tensor.size(0); begin += chunk_row_count) {
    const std::int64_t end = std::min(begin + chunk_row_count, tensor.size(0));
    if (begin > 0) poll();
    fill_rows(begin, end);
    send(peer, channel, tensor.slice(begin, end), Device::cpu());
  }
}

void Messenger::start_transfer(Transfer transfer, std::optional<Device> table_device) {
  if (transfer.data.numel() == 0) return;
  if (!is_grouped(table_device)) return start_chunked_transfer(transfer);
  if (const Device device = route_.transport->get_device(); transfer.data.device() != device) {
    stage_transfer(transfer,
                   context_.allocate_tensor(transfer.data.shape(), transfer.data.dtype(), device));
  }
  if (transfer.destination) staged_group_receives_.push_back(transfer);
  transfer.destination.reset();
  peers_[transfer.peer].is_in_pending_group = true;
  ++get_pending_count(transfer);
  route_.transport->start_transfer(std::move(transfer));
}

void Messenger::start_chunked_transfer(const Transfer& transfer) {
  const bool is_on_gpu = transfer.data.device().is_cuda();
  const bool is_staged = is_on_gpu && !transport_->supports_gpu_memory();
  if (is_on_gpu && !is_staged) context_.synchronize();  // MPI is not stream-ordered.
  const std::int64_t row_count = transfer.data.size(0);
  const std::int64_t chunk_row_count = get_chunk_row_count(transfer.data);
  for (std::int64_t first = 0; first < row_count; first += chunk_row_count) {
    Transfer chunk{transfer.direction, transfer.channel, transfer.peer,
                   transfer.data.slice(first, std::min(first + chunk_row_count, row_count))};
    if (is_staged) {
      MemoryPool& pinned_pool = context_.get_backend(transfer.data.device()).get_pinned_pool();
      stage_transfer(chunk, pinned_pool.allocate_tensor(chunk.data.shape(), chunk.data.dtype()));
    }
    ++get_pending_count(chunk);
    transport_->start_transfer(std::move(chunk));
    if (is_staged && transfer.direction == Direction::send)
      poll();  // Overlaps this send with the next chunk's copy.
  }
}

void Messenger::stage_transfer(Transfer& transfer, const Tensor& staging_buffer) {
  if (transfer.direction == Direction::send) {
    context_.copy_tensor(transfer.data, staging_buffer);
  } else {
    transfer.destination = transfer.data;
  }
  transfer.data = staging_buffer;
}

int& Messenger::get_pending_count(const Transfer& transfer) {
  Peer& peer = peers_[transfer.peer];
  auto& counts = transfer.direction == Direction::send ? peer.pending_send_counts
                                                       : peer.pending_receive_counts;
  return counts[static_cast<int>(transfer.channel)];
}

void Messenger::complete_transfer(const Transfer& transfer) {
  --get_pending_count(transfer);
  if (transfer.destination) {
    context_.get_backend(Device::cuda())
        .copy_bytes(transfer.data.raw(), transfer.destination->mutable_raw(),
                    transfer.data.bytes());
    buffers_being_copied_.push_back(transfer.data);
  }
}

bool Messenger::poll() {
  bool has_progressed = false;
  const auto on_done = [&](const Transfer& transfer) {
    complete_transfer(transfer);
    has_progressed = true;
  };
  transport_->poll(on_done);
  if (has_groups()) route_.transport->poll(on_done);
  return has_progressed;
}

void Messenger::abort_transfers() {
  transport_->abort_transfers();
  if (has_groups()) route_.transport->abort_transfers();
}

bool Messenger::wait_until(FunctionRef<bool()> is_done, Timeout timeout) {
  Clock::time_point last_interrupt_poll = Clock::now();
  const auto poll_once = [&] {
    const bool has_progressed = poll();
    if (is_done()) return PollResult::done;
    if (is_interrupted_ && Clock::now() > last_interrupt_poll + kInterruptPollInterval) {
      if (is_interrupted_()) throw PeerError(kInterruptedMessage);
      last_interrupt_poll = Clock::now();
    }
    return has_progressed || transport_->wait_for_event() ? PollResult::progressed
                                                          : PollResult::idle;
  };
  const bool has_completed = is_done() || poll_until(poll_once, timeout);
  if (!buffers_being_copied_.empty() && !has_pending_group()) {
    context_.synchronize();
    buffers_being_copied_.clear();
  }
  return has_completed;
}

bool Messenger::wait_for_receives(Channel channel, Timeout timeout) {
  const auto is_idle = [channel](const Peer& peer) {
    return peer.pending_receive_counts[static_cast<int>(channel)] == 0;
  };
  return wait_until([&] { return std::ranges::all_of(peers_, is_idle); }, timeout);
}

bool Messenger::wait_for_sends(Timeout timeout) {
  const auto is_idle = [](const Peer& peer) {
    return peer.pending_send_counts == std::array<int, kChannelCount>{};
  };
  return wait_until([&] { return std::ranges::all_of(peers_, is_idle); }, timeout);
}

std::vector<int> Messenger::get_pending_peers(Channel channel) const {
  std::vector<int> ranks;
  for (const auto counts : {&Peer::pending_receive_counts, &Peer::pending_send_counts}) {
    for (int peer = 0; peer < get_rank_count(); ++peer) {
      if (peer != get_rank() && (peers_[peer].*counts)[static_cast<int>(channel)] > 0)
        ranks.push_back(peer);
    }
    if (!ranks.empty()) return ranks;
  }
  return get_group_peers();
}

bool Messenger::is_idle(Channel channel) const {
  return std::ranges::all_of(peers_, [index = static_cast<int>(channel)](const Peer& peer) {
    return peer.pending_send_counts[index] == 0 && peer.pending_receive_counts[index] == 0;
  });
}

}  // namespace gradshard::detail
