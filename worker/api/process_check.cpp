#include "worker/api/process_check.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "core/base/throw_error.h"

namespace gradshard::detail {

int get_process_id() {
  static int process_id = [] {
    pthread_atfork(nullptr, nullptr, [] { process_id = getpid(); });
    return getpid();
  }();
  return process_id;
}

void check_owner_process(int owner_process_id) {
  if (owner_process_id == get_process_id()) return;
  throw_error(
      "a cluster cannot be used in a forked child: process {} created it, but this is process {}",
      owner_process_id, get_process_id());
}

void leak_object(std::shared_ptr<void> object) {
  // The objects stay reachable, so that leak checkers do not report them.
  struct LeakedObject {
    std::shared_ptr<void> object;
    LeakedObject* previous = nullptr;
  };
  static std::atomic<LeakedObject*> last = nullptr;
  auto* leaked = new LeakedObject{std::move(object)};
  leaked->previous = last.exchange(leaked);
}

}  // namespace gradshard::detail
