#pragma once

#include <gradshard/device.h>

#include <memory>

namespace gradshard {

namespace detail {
class Context;
}

/// Threads and memory that sparse operations reuse. With one, a repeated operation allocates
/// nothing: a result stays valid while it is held, and its memory is reused once it is released.
/// For one thread at a time, and at most one GPU.
class Workspace {
 public:
  /// With 0 threads, uses every core that the process may run on.
  explicit Workspace(int threads = 0);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  detail::Context& context() { return *context_; }

 private:
  std::unique_ptr<detail::Context> context_;
};

/// How a sparse operation runs. On a GPU its result is ordered on `stream`.
struct RunOptions {
  Stream stream = nullptr;
  Workspace* workspace = nullptr;
};

}  // namespace gradshard
