#include "server/service/service.h"

#include <algorithm>

namespace gradshard::detail {
namespace {

SessionLimits get_session_limits(const ServiceOptions& options) {
  SessionLimits limits = options.limits;
  limits.request_memory = options.get_request_memory();
  limits.is_read_only = options.checkpoint.has_value();
  return limits;
}

DurableShard open_shard(Context& context, const ServiceOptions& options) {
  DurableShardOptions shard = options.shard;
  shard.engine.budget =
      std::make_shared<MemoryBudget>(options.get_table_memory(), "--table-memory");
  shard.engine.charges_untouched_rows = true;
  // A default must not make stored tables unreadable.
  shard.limits_recovery = options.table_memory.has_value();
  const StreamScope scope(context, nullptr);
  return {context, std::move(shard)};
}

}  // namespace

std::int64_t ServiceOptions::get_table_memory() const {
  // Applying requests takes about as much memory again as they do.
  const std::int64_t budget = get_default_budget_bytes();
  return table_memory.value_or(budget - 2 * std::min(get_request_memory(), budget / 4));
}

std::int64_t ServiceOptions::get_request_memory() const {
  return request_memory.value_or(get_default_budget_bytes() / 8);
}

Service::Service(const ServiceOptions& options)
    : listener_(std::in_place, loop_, options.listen_address, options.tls,
                [this](std::unique_ptr<Socket> socket) { accept_connection(std::move(socket)); }),
      address_(listener_->get_address()),
      workspace_(options.thread_count),
      shard_(open_shard(workspace_.context(), options)),
      dispatcher_(shard_, get_session_limits(options)),
      service_context_{shard_, dispatcher_, tokens_, options.connections,
                       !options.tls.certificate.empty()} {
  const StreamScope scope(workspace_.context(), nullptr);
  if (options.checkpoint) shard_.initialize_from_checkpoint(Manifest::read(*options.checkpoint));
}

void Service::stop_on_termination_signal() {
  loop_.set_termination_handler([this] { is_stopping_ = true; });
}

void Service::request_stop() {
  is_stopping_ = true;
  loop_.wake();
}

void Service::serve_until_stopped() {
  constexpr Timeout kNoticePollTimeout{50};
  constexpr Timeout kIdlePollTimeout{500};
  const StreamScope scope(workspace_.context(), nullptr);
  for (Timeout timeout{0}; !is_stopping_;) {
    if (process_events(timeout)) {
      timeout = Timeout::zero();
    } else {
      timeout = dispatcher_.has_waiting_request() ? kNoticePollTimeout : kIdlePollTimeout;
    }
  }
  drain_connections();
  shard_.sync_log(true);
  connections_.clear();
}

// Silent unauthenticated peers must not lock out those with a token.
void Service::accept_connection(std::unique_ptr<Socket> socket) {
  const int max_count = service_context_.limits.max_count;
  if (std::ranges::count_if(service_context_.active_connections, &Connection::is_unauthenticated) >=
      max_count)
    connections_.erase(std::ranges::find_if(connections_, &Connection::is_unauthenticated));
  connections_.emplace_back(service_context_, std::move(socket));
}

bool Service::process_events(Timeout timeout) {
  loop_.process_events(timeout);
  const Clock::time_point now = Clock::now();
  bool has_progressed = false;
  std::vector<Connection*>& active = service_context_.active_connections;
  for (Connection* connection : active) has_progressed |= connection->process_handshake();
  if (std::ranges::any_of(active,
                          [&](const Connection* each) { return each->should_close(now); })) {
    connections_.remove_if([&](const Connection& each) { return each.should_close(now); });
    has_progressed = true;
  }
  has_progressed |= dispatcher_.process_requests();
  for (Connection* connection : active) connection->flush_output();
  std::erase_if(active, std::mem_fn(&Connection::suspend_if_idle));
  return has_progressed;
}

// A transaction that waits for other workers is in the log, and its client will repeat the request.
void Service::drain_connections() {
  constexpr std::chrono::seconds kDrainTimeout{10};
  listener_.reset();
  dispatcher_.stop_accepting_requests();
  const Clock::time_point deadline = Clock::now() + kDrainTimeout;
  while (Clock::now() < deadline) {
    if (!process_events(Timeout(1)) &&
        std::ranges::none_of(connections_, &Connection::is_transferring))
      return;
  }
}

}  // namespace gradshard::detail
