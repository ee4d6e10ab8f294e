#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

namespace gradshard {

/// NCCL rejects two ranks on one GPU unless their host ids differ. This configuration tests
/// correctness, not performance. Call it before NCCL is initialized.
inline void configure_nccl_for_shared_gpu() {
  // Overwrites the id that a rank inherits from the test process that started it.
  setenv("NCCL_HOSTID", ("process-" + std::to_string(getpid())).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_NET", "Socket", 0);
  setenv("NCCL_P2P_DISABLE", "1", 0);
  setenv("NCCL_SHM_DISABLE", "1", 0);
  setenv("NCCL_NVLS_ENABLE", "0", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
}

}  // namespace gradshard
