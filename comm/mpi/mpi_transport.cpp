#include "comm/mpi/mpi_transport.h"

#include <array>
#include <atomic>
#include <mutex>

#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include "comm/mpi/mpi_runtime.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

// Process-wide, like MPI's own state.
std::atomic<bool> has_any_peer_been_lost = false;

/// MPI may access the buffer of a pending request at any time, so the buffer is never freed.
void leak_pending_buffer(const Tensor& buffer) {
  static std::mutex mutex;
  static auto* const leaked_buffers = new std::vector<Tensor>;
  const std::scoped_lock lock(mutex);
  leaked_buffers->push_back(buffer);
}

void check_mpi_status(int status, const char* operation, int peer = -1) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> message{};
  int length = 0;
  MPI_Error_string(status, message.data(), &length);
  throw_error<PeerError>("MPI failed while {}{}: {}", operation,
                         peer < 0 ? "" : fmt::format(" rank {}", peer), message.data());
}

/// Calls `function` with the lock that MPI's thread level requires, and throws if it fails.
void call_mpi(const char* operation, int peer, FunctionRef<int()> function) {
  const auto lock = lock_mpi();
  check_mpi_status(function(), operation, peer);
}

/// Open MPI 4 reports how it was built, although this setting may have turned the support off.
[[maybe_unused]] bool is_cuda_support_disabled() {
  int thread_level = 0;
  if (MPI_T_init_thread(MPI_THREAD_SINGLE, &thread_level) != MPI_SUCCESS) return true;
  bool is_enabled = true;
  int index = 0;
  int count = 0;
  MPI_T_cvar_handle handle = MPI_T_CVAR_HANDLE_NULL;
  if (MPI_T_cvar_get_index("opal_cuda_support", &index) == MPI_SUCCESS &&
      MPI_T_cvar_handle_alloc(index, nullptr, &handle, &count) == MPI_SUCCESS) {
    MPI_T_cvar_read(handle, &is_enabled);
    MPI_T_cvar_handle_free(&handle);
  }
  MPI_T_finalize();
  return !is_enabled;
}

bool is_mpi_cuda_aware() {
#ifdef MPIX_CUDA_AWARE_SUPPORT
  const auto lock = lock_mpi();
  static const bool is_aware =
      MPIX_Query_cuda_support() != 0 && (OMPI_MAJOR_VERSION >= 5 || !is_cuda_support_disabled());
  return is_aware;
#else
  return false;
#endif
}

}  // namespace

GpuCapabilities get_gpu_capabilities(std::optional<Device> gpu) {
  return get_gpu_capabilities(gpu, is_mpi_cuda_aware());
}

MpiTransport::MpiTransport(MPI_Comm communicator, Timeout timeout, GpuTransport requested_transport)
    : JobTransport("Cluster::mpi", timeout, requested_transport) {
  if (!is_mpi_running())
    throw_error("MPI is not running: create an MpiEnvironment, or call MPI_Init");
  if (communicator == MPI_COMM_NULL)
    throw_error("Cluster::mpi: communicator must not be MPI_COMM_NULL");
  check_mpi_thread();
  check_launcher_task_count();
  supports_gpu_memory_ = requested_transport != GpuTransport::pinned && is_mpi_cuda_aware();
  const Tensor handle = Tensor::zeros({sizeof(MPI_Comm)}, DType::byte);
  auto* duplicate = static_cast<MPI_Comm*>(handle.mutable_raw());
  MPI_Request request = MPI_REQUEST_NULL;
  call_mpi("duplicating a communicator", -1,
           [&] { return MPI_Comm_idup(communicator, duplicate, &request); });
  wait_for_request(request, handle);
  communicator_ = *duplicate;
  const auto lock = lock_mpi();
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(communicator_, &rank_);
  MPI_Comm_size(communicator_, &rank_count_);
}

MpiTransport::~MpiTransport() {
  if (!is_mpi_running()) return;
  const auto lock = lock_mpi();
  bool is_idle = !is_aborted();
  for (std::size_t slot = 0; slot < requests_.size(); ++slot) {
    if (requests_[slot] == MPI_REQUEST_NULL) continue;
    if (transfers_[slot].direction == Direction::receive) MPI_Cancel(&requests_[slot]);
    MPI_Request_free(&requests_[slot]);
    leak_pending_buffer(transfers_[slot].data);
    is_idle = false;
  }
  // Otherwise leak it: messages in flight could reach a new communicator that reuses its id.
  if (is_idle) MPI_Comm_free(&communicator_);
}

void MpiTransport::start_transfer(Transfer transfer) {
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<int>(requests_.size()));
    requests_.push_back(MPI_REQUEST_NULL);
    transfers_.emplace_back();
    completed_slots_.emplace_back();
    statuses_.emplace_back();
  }
  const int slot = free_slots_.back();
  const auto byte_count = static_cast<int>(transfer.data.bytes());
  const auto tag = static_cast<int>(transfer.channel);
  check_mpi_thread();
  const auto lock = lock_mpi();
  if (transfer.direction == Direction::send) {
    check_mpi_status(MPI_Isend(transfer.data.raw(), byte_count, MPI_BYTE, transfer.peer, tag,
                               communicator_, &requests_[slot]),
                     "sending to", transfer.peer);
  } else {
    check_mpi_status(MPI_Irecv(transfer.data.mutable_raw(), byte_count, MPI_BYTE, transfer.peer,
                               tag, communicator_, &requests_[slot]),
                     "receiving from", transfer.peer);
  }
  free_slots_.pop_back();
  transfers_[slot] = std::move(transfer);
}

void MpiTransport::poll(FunctionRef<void(const Transfer&)> on_done) {
  int count = 0;
  int status = MPI_SUCCESS;
  call_mpi("waiting for messages", -1, [&] {
    status = MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                          completed_slots_.data(), statuses_.data());
    return status == MPI_ERR_IN_STATUS ? MPI_SUCCESS : status;
  });
  for (int i = 0; count != MPI_UNDEFINED && i < count; ++i) {
    const Transfer transfer = std::move(transfers_[completed_slots_[i]]);
    free_slots_.push_back(completed_slots_[i]);
    if (status != MPI_SUCCESS)
      call_mpi("communicating with", transfer.peer, [&] { return statuses_[i].MPI_ERROR; });
    on_done(transfer);
  }
}

void MpiTransport::abort_transfers() {
  JobTransport::abort_transfers();
  has_any_peer_been_lost = true;
}

bool MpiTransport::has_lost_peer() { return has_any_peer_been_lost; }

void MpiTransport::exchange_records(const Tensor& records) {
  MPI_Request request = MPI_REQUEST_NULL;
  call_mpi("running a collective operation", -1, [&] {
    return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, records.mutable_raw(),
                          static_cast<int>(records.size(1)), MPI_BYTE, communicator_, &request);
  });
  wait_for_request(request, records);
}

void MpiTransport::wait_for_request(MPI_Request request, const Tensor& buffer) try {
  wait_for_all_ranks([&] {
    int is_done = 0;
    call_mpi("running a collective operation", -1,
             [&] { return MPI_Test(&request, &is_done, MPI_STATUS_IGNORE); });
    return is_done != 0 ? PollResult::done : PollResult::idle;
  });
} catch (const PeerError&) {
  leak_pending_buffer(buffer);
  throw;
}

}  // namespace gradshard::detail
