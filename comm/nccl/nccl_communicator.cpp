#include "comm/nccl/nccl_communicator.h"

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "comm/log.h"
#include "comm/nccl/nccl_transport.h"
#include "core/base/shared_library.h"
#include "core/base/throw_error.h"
#include "core/kernels/cuda/api.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail {
namespace {

std::string get_library_name() {
  const char* path = std::getenv("GRADSHARD_NCCL_LIBRARY");
  return path != nullptr && *path != 0 ? path : fmt::format("libnccl.so.{}", NCCL_MAJOR);
}

struct Api {
  SharedLibrary library{get_library_name()};
  GRADSHARD_IMPORT(ncclCommAbort);
  GRADSHARD_IMPORT(ncclCommGetAsyncError);
  GRADSHARD_IMPORT(ncclCommInitRankConfig);
  GRADSHARD_IMPORT(ncclGetErrorString);
  GRADSHARD_IMPORT(ncclGetLastError);
  GRADSHARD_IMPORT(ncclGetUniqueId);
  GRADSHARD_IMPORT(ncclGetVersion);
  GRADSHARD_IMPORT(ncclGroupEnd);
  GRADSHARD_IMPORT(ncclGroupStart);
  GRADSHARD_IMPORT(ncclRecv);
  GRADSHARD_IMPORT(ncclSend);
};

const Api& get_api() {
  static const Api api;
  return api;
}

void check_status(ncclResult_t status, const char* operation) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw_error<PeerError>("NCCL failed while {}: {}. {}", operation,
                         get_api().ncclGetErrorString(status), get_api().ncclGetLastError(nullptr));
}

}  // namespace

int get_nccl_version() try {
  int version = 0;
  check_status(get_api().ncclGetVersion(&version), "reporting its version");
  return version;
} catch (const Error& error) {
  log_info(fmt::format("NCCL is not available: {}", error.what()));
  return 0;
}

ncclUniqueId create_nccl_id() {
  ncclUniqueId id{};
  check_status(get_api().ncclGetUniqueId(&id), "creating an id");
  return id;
}

struct NcclCommunicator::State {
  /// Throws if the watchdog has aborted the communicator.
  std::unique_lock<std::mutex> lock_communicator() {
    std::unique_lock lock(mutex);
    if (communicator == nullptr)
      throw_error<PeerError>("an NCCL transfer timed out, and was aborted");
    return lock;
  }

  Device gpu;
  gpu::UniqueStream stream = gpu::make_stream();
  std::vector<Tensor> memory_in_use = {};

  std::mutex mutex = {};
  std::condition_variable abort_requested = {};
  ncclComm_t communicator = nullptr;
  Clock::time_point deadline = Clock::time_point::max();
};

NcclCommunicator::NcclCommunicator(Device gpu, const ncclUniqueId& id, int rank, int rank_count,
                                   Timeout abort_timeout)
    : state_(new State{gpu}), abort_timeout_(abort_timeout) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check_status(
      get_api().ncclCommInitRankConfig(&state_->communicator, rank_count, id, rank, &config),
      "creating a communicator");
  std::packaged_task watchdog(
      [state = state_] mutable { run_watchdog(*std::exchange(state, {})); });
  watchdog_exit_ = watchdog.get_future();
  std::thread(std::move(watchdog)).detach();
}

// Aborting loses no data, because a rank exits only after it has received all replies. An abort can
// block on a frozen rank on this host, so the wait for it has a timeout.
NcclCommunicator::~NcclCommunicator() {
  constexpr std::chrono::seconds kAbortTimeout{10};
  abort();
  watchdog_exit_.wait_for(kAbortTimeout);
}

void NcclCommunicator::run_watchdog(State& state) {
  // It polls the deadline, so that launching a group does not have to wake it.
  constexpr std::chrono::seconds kPollInterval{1};
  gpu::set_device(state.gpu.index());
  std::unique_lock lock(state.mutex);
  while (Clock::now() < state.deadline) state.abort_requested.wait_for(lock, kPollInterval);
  ncclComm_t communicator = std::exchange(state.communicator, nullptr);
  lock.unlock();
  get_api().ncclCommAbort(communicator);
}

Stream NcclCommunicator::get_stream() const { return state_->stream.get(); }

bool NcclCommunicator::is_busy() const {
  const auto lock = state_->lock_communicator();
  ncclResult_t status = ncclSuccess;
  check_status(get_api().ncclCommGetAsyncError(state_->communicator, &status),
               "reporting its state");
  check_status(status, "communicating with the other ranks");
  return status == ncclInProgress;
}

void NcclCommunicator::launch_group(std::span<const Transfer> transfers) {
  const auto lock = state_->lock_communicator();
  state_->deadline = Clock::now() + abort_timeout_;
  for (const Transfer& transfer : transfers) state_->memory_in_use.push_back(transfer.data);
  const Api& api = get_api();
  check_status(api.ncclGroupStart(), "opening a group");
  for (const Transfer& transfer : transfers) {
    // ncclGroupEnd reports any failure of these calls.
    const Tensor& data = transfer.data;
    if (transfer.direction == Direction::send) {
      api.ncclSend(data.raw(), data.bytes(), ncclChar, transfer.peer, state_->communicator,
                   get_stream());
    } else {
      api.ncclRecv(data.mutable_raw(), data.bytes(), ncclChar, transfer.peer, state_->communicator,
                   get_stream());
    }
  }
  check_status(api.ncclGroupEnd(), "launching a group");
}

void NcclCommunicator::release_groups() {
  const auto lock = state_->lock_communicator();
  state_->deadline = Clock::time_point::max();
  state_->memory_in_use.clear();
}

void NcclCommunicator::abort() {
  const std::scoped_lock lock(state_->mutex);
  state_->deadline = Clock::time_point::min();
  state_->abort_requested.notify_one();
}

}  // namespace gradshard::detail
