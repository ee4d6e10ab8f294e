#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "core/base/function_ref.h"

namespace gradshard::detail {

/// The descriptors that a forked child must not inherit, because it would keep a connection open or
/// a file locked after its parent has died. O_CLOEXEC covers only a child that calls `exec`.
class ForkHandler {
 public:
  static ForkHandler& get_instance() {
    static auto* const instance = new ForkHandler;  // Descriptors may be closed during exit.
    return *instance;
  }

  /// Registers the descriptor that `open` returns, unless it is negative. No fork can intervene.
  void open_descriptor(FunctionRef<int()> open) {
    const std::scoped_lock lock(mutex_);
    if (const int descriptor = open(); descriptor >= 0) descriptors_.insert(descriptor);
  }

  /// Unregisters `descriptor`, which `close` must close. No fork can intervene.
  void close_descriptor(int descriptor, FunctionRef<void()> close) {
    const std::scoped_lock lock(mutex_);
    descriptors_.erase(descriptor);
    close();
  }

 private:
  ForkHandler() {
    pthread_atfork([] { get_instance().mutex_.lock(); }, [] { get_instance().mutex_.unlock(); },
                   [] { get_instance().release_descriptors_in_child(); });
  }

  // A placeholder keeps each number in use, because its owner may still close it in the child.
  void release_descriptors_in_child() {
    const int placeholder = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    for (const int descriptor : descriptors_) dup3(placeholder, descriptor, O_CLOEXEC);
    close(placeholder);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace gradshard::detail
