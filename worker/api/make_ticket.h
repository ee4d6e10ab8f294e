#pragma once

#include <gradshard/ticket.h>

#include <exception>
#include <memory>
#include <optional>

#include "worker/api/worker.h"

namespace gradshard::detail {

/// A ticket whose result `finish(worker)` returns when it is first waited for.
template <class Finish>
auto make_ticket(const std::shared_ptr<Worker>& worker, Finish finish) {
  using Result = decltype(finish(*worker));
  struct Pending final : Ticket<Result>::Pending {
    Pending(std::shared_ptr<Worker> worker, Finish finish)
        : worker(std::move(worker)),
          stream(this->worker->training.context.get_stream()),
          finish(std::move(finish)) {}

    Result wait() override {
      check_owner_process(worker->owner_process_id);
      if (error) std::rethrow_exception(error);
      if (result) return *result;
      try {
        const StreamScope scope(worker->node->get_context(), stream);
        return result.emplace(finish(*worker));
      } catch (...) {
        error = std::current_exception();
        throw;
      }
    }

    std::shared_ptr<Worker> worker;
    Stream stream;
    Finish finish;
    std::optional<Result> result;
    std::exception_ptr error;
  };
  return Ticket<Result>(
      worker->training.context.template make_shared<Pending>(worker, std::move(finish)));
}

inline Ticket<StepReport> make_ticket_for(const std::shared_ptr<Worker>& worker, StartedStep step) {
  return make_ticket(worker, [step = std::move(step)](Worker& owner) mutable {
    return owner.steps.finish_step(std::move(step));
  });
}

/// Runs `start_step(worker)` as a call on `stream`, and lets the step overlap what follows the
/// call.
Ticket<StepReport> start_async_step(const std::shared_ptr<Worker>& worker, Stream stream,
                                    const auto& start_step) {
  Ticket<StepReport> ticket = [&] {
    const StreamScope scope = worker->begin_call(stream);
    return make_ticket_for(worker, start_step(*worker));
  }();
  worker->queue.overlap_last_step();
  return ticket;
}

inline Ticket<Found> make_ticket_for(const std::shared_ptr<Worker>& worker,
                                     std::shared_ptr<LookupState> lookup) {
  return make_ticket(worker, [lookup = std::move(lookup)](Worker& owner) {
    return owner.lookups.finish_lookup(lookup);
  });
}

}  // namespace gradshard::detail
