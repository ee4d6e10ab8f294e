#include "comm/nccl/nccl_transport.h"

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "comm/nccl/nccl_communicator.h"
#include "core/base/throw_error.h"
#include "core/kernels/cuda/api.h"

namespace gradshard::detail {
namespace {

/// Launches one group at a time, and orders each against the caller's stream with events.
class NcclTransport final : public GroupedTransport {
 public:
  NcclTransport(Device gpu, const ncclUniqueId& id, int rank, int rank_count, Timeout abort_timeout)
      : gpu_(gpu),
        rank_(rank),
        rank_count_(rank_count),
        communicator_(gpu, id, rank, rank_count, abort_timeout) {}

  /// NCCL connects two ranks at their first transfer, so only a transfer verifies the connection.
  void connect_to_all_ranks(Timeout timeout) {
    const Tensor bytes = Tensor::zeros({2, rank_count_, 1}, DType::byte, gpu_);
    const gpu::UniqueStream stream = gpu::make_stream();
    bool is_flushed = false;
    const auto poll_connection = [&] {
      if (!is_flushed && !communicator_.is_busy()) {
        for (int peer = 0; peer < rank_count_; ++peer) {
          start_transfer({Direction::send, Channel::request, peer, bytes[0][peer]});
          start_transfer({Direction::receive, Channel::request, peer, bytes[1][peer]});
        }
        flush(stream.get());
        is_flushed = true;
      }
      poll([](const Transfer&) {});
      return is_flushed && poll_completion() ? PollResult::done : PollResult::idle;
    };
    if (!poll_until(poll_connection, timeout))
      throw_error<PeerError>("NCCL did not connect to every rank within {} s",
                             get_seconds(timeout));
  }

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return rank_count_; }
  Device get_device() const override { return gpu_; }

  void start_transfer(Transfer transfer) override { queue_.push_back(std::move(transfer)); }

  void flush(Stream stream) override {
    const std::size_t flushed_count = group_ends_.empty() ? 0 : group_ends_.back();
    if (is_aborted_ || flushed_count == queue_.size()) return;
    const gpu::DeviceScope scope(gpu_.index());
    caller_stream_ = stream;
    gpu::order_streams(stream, communicator_.get_stream(), ordering_event_);
    group_ends_.push_back(queue_.size());
    if (group_ends_.size() == 1) launch_first_group();
  }

  void poll(FunctionRef<void(const Transfer&)> on_done) override {
    if (is_aborted_ || group_ends_.empty()) return;
    const gpu::DeviceScope scope(gpu_.index());
    if (communicator_.is_busy()) return;
    gpu::order_streams(communicator_.get_stream(), caller_stream_, ordering_event_);
    is_completion_recorded_ = false;
    const std::size_t count = group_ends_.front();
    for (const Transfer& transfer : std::span(queue_).first(count)) on_done(transfer);
    queue_.erase(queue_.begin(), queue_.begin() + count);
    group_ends_.erase(group_ends_.begin());
    for (std::size_t& end : group_ends_) end -= count;
    if (!group_ends_.empty()) launch_first_group();
  }

  bool poll_completion() override {
    if (is_aborted_ || !queue_.empty()) return false;
    const gpu::DeviceScope scope(gpu_.index());
    if (!std::exchange(is_completion_recorded_, true))
      gpu::check_status(cudaEventRecord(completion_event_.get(), caller_stream_),
                        "waiting for NCCL");
    const cudaError_t status = cudaEventQuery(completion_event_.get());
    if (communicator_.is_busy() || status == cudaErrorNotReady) return false;
    gpu::check_status(status, "waiting for NCCL");
    communicator_.release_groups();
    return true;
  }

  void abort_transfers() override {
    is_aborted_ = true;
    communicator_.abort();
  }

 private:
  void launch_first_group() {
    communicator_.launch_group(std::span(queue_).first(group_ends_.front()));
  }

  Device gpu_;
  int rank_;
  int rank_count_;
  gpu::Event ordering_event_ = gpu::make_event();
  gpu::Event completion_event_ = gpu::make_event();
  Stream caller_stream_ = nullptr;
  std::vector<Transfer> queue_;          // Started, and not yet reported by `poll`.
  std::vector<std::size_t> group_ends_;  // In `queue_`. NCCL is launching the first group.
  bool is_completion_recorded_ = false;
  bool is_aborted_ = false;
  NcclCommunicator communicator_;  // Last, so that its abort comes before any memory is freed.
};

/// Collective, also if rank 0 cannot create the id.
ncclUniqueId broadcast_new_id(JobTransport& job) {
  std::optional<ncclUniqueId> id;
  std::exception_ptr error;
  try {
    if (job.get_rank() == 0) id = create_nccl_id();
  } catch (const PeerError&) {
    error = std::current_exception();
  }
  id = job.all_gather(id).front();
  if (error) std::rethrow_exception(error);
  if (!id) throw_error<PeerError>("NCCL failed while creating an id on rank 0");
  return *id;
}

}  // namespace

std::unique_ptr<GroupedTransport> make_nccl_transport(JobTransport& job, Device gpu,
                                                      Timeout connect_timeout, Timeout timeout) {
  const gpu::DeviceScope scope(gpu.index());
  // Later than the callers' own timeouts, whose errors name the step and the ranks.
  const Timeout abort_timeout = 2 * timeout + std::chrono::seconds(10);
  auto transport = std::make_unique<NcclTransport>(gpu, broadcast_new_id(job), job.get_rank(),
                                                   job.get_rank_count(), abort_timeout);
  transport->connect_to_all_ranks(connect_timeout);
  return transport;
}

}  // namespace gradshard::detail
