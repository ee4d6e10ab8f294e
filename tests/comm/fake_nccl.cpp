// An NCCL library that creates communicators, but cannot transfer anything. FAKE_NCCL_VERSION sets
// its version. A group fails at once, or with FAKE_NCCL_HANGS never leaves the state "in progress".

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

// The values of ncclResult_t.
constexpr int kSuccess = 0;
constexpr int kSystemError = 2;
constexpr int kInProgress = 7;

int state = kSuccess;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL's names. Unused parameters are left out.
extern "C" {

int ncclGetVersion(int* version) {
  std::puts("the fake NCCL is loaded");
  const char* setting = std::getenv("FAKE_NCCL_VERSION");
  *version = setting != nullptr ? std::stoi(setting) : 22809;
  return kSuccess;
}

int ncclCommInitRankConfig(void** communicator) {
  *communicator = &state;
  return kSuccess;
}

int ncclCommGetAsyncError(void* /*communicator*/, int* result) {
  *result = state;
  return kSuccess;
}

int ncclGroupEnd() {
  state = std::getenv("FAKE_NCCL_HANGS") != nullptr ? kInProgress : kSystemError;
  return kInProgress;
}

const char* ncclGetErrorString() { return "system error"; }
const char* ncclGetLastError() { return "no peer access"; }
int ncclCommAbort() { return kSuccess; }
int ncclGetUniqueId() { return kSuccess; }
int ncclGroupStart() { return kSuccess; }
int ncclRecv() { return kSuccess; }
int ncclSend() { return kSuccess; }
}
// NOLINTEND(readability-identifier-naming)
