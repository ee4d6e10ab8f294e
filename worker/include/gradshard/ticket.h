#pragma once

#include <memory>
#include <utility>

namespace gradshard {

/// An operation that has been started. A worker's operations take effect in the order in which they
/// were started, and waiting for one finishes all before it. Destroying a ticket does not cancel
/// it: a later call throws its error, or else the cluster's destructor logs it.
template <class Result>
class Ticket {
 public:
  /// The operation's type-erased state.
  struct Pending {
    virtual ~Pending() = default;
    virtual Result wait() = 0;
  };

  explicit Ticket(std::shared_ptr<Pending> pending) : pending_(std::move(pending)) {}

  /// Returns or throws what the blocking call would have, each time it is called.
  Result wait() { return pending_->wait(); }

 private:
  std::shared_ptr<Pending> pending_;
};

}  // namespace gradshard
