#include "worker/client/node.h"

#include <algorithm>

#include "comm/tcp/tcp_transport.h"
#include "server/sessions/rank_session_server.h"

namespace gradshard::detail {

void validate_cluster_options(const ClusterOptions& options, int rank_count) {
  constexpr std::int64_t kMaxChunkBytes = 1 << 30;
  constexpr std::chrono::hours kMaxTimeout{24 * 365};
  if (rank_count < 1 || rank_count > Placement::kMaxShardCount)
    throw_error("a cluster must have 1 to {} ranks, got {}", Placement::kMaxShardCount, rank_count);
  if (options.servers < 0) throw_error("servers must be at least 0, got {}", options.servers);
  if (options.servers >= rank_count)
    throw_error("{} dedicated servers and a worker require {} ranks, but there are {}",
                options.servers, std::int64_t{options.servers} + 1, rank_count);
  JobOptions{{}, 1, options.consistency, options.staleness}.validate();
  if (options.consistency != Consistency::sync && options.servers == 0 && rank_count > 1)
    throw_error("{} consistency requires dedicated servers", to_string(options.consistency));
  if (options.timeout <= Timeout::zero() || options.timeout > kMaxTimeout)
    throw_error("timeout must be from 1 ms to a year, got {} ms", options.timeout.count());
  if (options.piece_bytes < 1 || options.piece_bytes > kMaxChunkBytes)
    throw_error("piece_bytes must be from 1 to {}, got {}", kMaxChunkBytes, options.piece_bytes);
}

ClusterTopology get_topology(const ClusterOptions& options, int rank_count) {
  validate_cluster_options(options, rank_count);
  if (options.servers == 0) return {rank_count, rank_count, false};
  return {rank_count - options.servers, options.servers, true};
}

Node::Node(std::unique_ptr<Transport> transport, const ClusterOptions& options,
           std::optional<ServiceAccess> service, std::string job_name)
    : workspace_(options.threads),
      topology_(detail::get_topology(options, transport->get_rank_count())),
      rank_(transport->get_rank()),
      timeout_(options.timeout),
      job_{std::move(job_name), topology_.worker_count, options.consistency, options.staleness},
      service_(std::move(service)) {
  std::function<bool()> is_interrupted = options.is_interrupted;
  if (options.overlap_steps && get_mode() == ClusterMode::lockstep &&
      rank_ < topology_.worker_count) {
    progress_thread_ = std::make_unique<ProgressThread>(options.is_interrupted);
    is_interrupted = [thread = progress_thread_.get()] { return thread->is_interrupted(); };
  }
  messenger_.emplace(get_context(), std::move(transport), options.piece_bytes,
                     std::move(is_interrupted));
  if (get_mode() == ClusterMode::lockstep && topology_.get_shard_index(rank_) >= 0)
    server_.emplace(get_context(), *messenger_, topology_, timeout_);
}

std::shared_ptr<Node> Node::create_service_client(const std::vector<std::string>& addresses,
                                                  const ConnectOptions& options) {
  JobOptions{options.job, options.workers, options.consistency, options.staleness}.validate();
  if (options.worker < 0 || options.worker >= options.workers)
    throw_error("worker must be from 0 to {}, got {}", options.workers - 1, options.worker);
  if (addresses.empty()) throw_error("connect requires the address of each shard, got none");
  std::vector<Address> shards(addresses.size());
  std::ranges::transform(addresses, shards.begin(), Address::parse);

  auto transport = std::make_unique<TcpTransport>(options.worker, options.workers, shards,
                                                  find_ca_file(options.ca_file));
  ServiceAccess service{*transport, options.token,
                        options.read_only ? Access::read : Access::write};
  return std::make_shared<Node>(std::move(transport),
                                ClusterOptions{.servers = static_cast<int>(shards.size()),
                                               .threads = options.threads,
                                               .timeout = options.timeout,
                                               .consistency = options.consistency,
                                               .staleness = options.staleness,
                                               .is_interrupted = options.is_interrupted},
                                std::move(service), options.job);
}

ClusterMode Node::get_mode() const {
  if (!topology_.has_dedicated_servers)
    return topology_.worker_count == 1 ? ClusterMode::local : ClusterMode::lockstep;
  return service_ || job_.consistency != Consistency::sync ? ClusterMode::session
                                                           : ClusterMode::lockstep;
}

Messenger& Node::get_messenger() {
  if (!messenger_) throw_error("the cluster has been closed");
  if (progress_thread_) progress_thread_->wait_for_task();
  return *messenger_;
}

void Node::serve_shard(Timeout idle_timeout) {
  const StreamScope scope(get_context(), nullptr);
  if (get_mode() == ClusterMode::session)
    return serve_rank_sessions(get_context(), *messenger_, topology_, job_);
  while (server_ && server_->serve_round(idle_timeout)) server_->flush_replies();
}

void Node::close() {
  progress_thread_.reset();
  server_.reset();
  messenger_.reset();
}

}  // namespace gradshard::detail
