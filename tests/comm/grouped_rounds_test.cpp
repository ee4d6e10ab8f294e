// Rounds over a host-memory transport with NCCL's group semantics. A transfer in the wrong group
// deadlocks here as it would on GPUs, and so times out.

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "comm/in_process_transport.h"
#include "tests/support/device_fixture.h"
#include "worker/api/worker.h"
#include "worker/training/assign.h"

namespace gradshard::detail {
namespace {

struct FakeNetwork {
  struct PendingTransfer {
    Transfer transfer;
    bool is_matched = false;
  };
  using Group = std::vector<PendingTransfer>;

  std::mutex mutex;
  std::vector<std::deque<Group>> groups;  ///< By rank; only the first group runs.
  std::atomic<int> delivery_count = 0;
};

class FakeGroupedTransport final : public GroupedTransport {
 public:
  FakeGroupedTransport(FakeNetwork& network, int rank) : network_(network), rank_(rank) {}

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return static_cast<int>(network_.groups.size()); }
  Device get_device() const override { return Device::cpu(); }
  void start_transfer(Transfer transfer) override {
    unflushed_group_.push_back({std::move(transfer)});
  }

  void flush(Stream /*stream*/) override {
    const std::scoped_lock lock(network_.mutex);
    if (!unflushed_group_.empty())
      network_.groups[rank_].push_back(std::exchange(unflushed_group_, {}));
  }

  void poll(FunctionRef<void(const Transfer&)> on_done) override {
    const std::scoped_lock lock(network_.mutex);
    auto& local_groups = network_.groups[rank_];
    if (local_groups.empty()) return;
    for (FakeNetwork::PendingTransfer& pending : local_groups.front()) {
      if (pending.transfer.direction == Direction::receive && !pending.is_matched)
        try_complete_receive(pending);
    }
    if (!std::ranges::all_of(local_groups.front(), &FakeNetwork::PendingTransfer::is_matched))
      return;
    for (const FakeNetwork::PendingTransfer& done : local_groups.front()) on_done(done.transfer);
    local_groups.pop_front();
  }

  bool poll_completion() override {
    const std::scoped_lock lock(network_.mutex);
    return unflushed_group_.empty() && network_.groups[rank_].empty();
  }

 private:
  void try_complete_receive(FakeNetwork::PendingTransfer& receive) {
    auto& peer_groups = network_.groups[receive.transfer.peer];
    if (peer_groups.empty()) return;
    for (auto& [send, is_matched] : peer_groups.front()) {
      if (is_matched || send.direction != Direction::send || send.peer != rank_) continue;
      receive.transfer.data.copy_from(send.data);
      is_matched = receive.is_matched = true;
      ++network_.delivery_count;
      return;
    }
  }

  FakeNetwork& network_;
  int rank_;
  FakeNetwork::Group unflushed_group_;
};

class TransportWithFakeGroups final : public Transport {
 public:
  TransportWithFakeGroups(std::unique_ptr<Transport> base, FakeNetwork& network)
      : base_(std::move(base)), network_(network) {}

  int get_rank() const override { return base_->get_rank(); }
  int get_rank_count() const override { return base_->get_rank_count(); }
  void start_transfer(Transfer transfer) override { base_->start_transfer(std::move(transfer)); }
  void poll(FunctionRef<void(const Transfer&)> on_done) override { base_->poll(on_done); }
  GpuRoute connect_gpus(std::optional<Device> /*gpu*/) override {
    return {GpuTransport::nccl, std::make_unique<FakeGroupedTransport>(network_, get_rank())};
  }

 private:
  std::unique_ptr<Transport> base_;
  FakeNetwork& network_;
};

void run_worker(Worker& worker, int rank, int worker_count) {
  const StreamScope scope = worker.begin_call(nullptr);
  const int table = worker.queue.get_idle_client().create_table(
      {.name = "t", .rows = 6, .dim = 1, .optimizer = Sgd{1}});
  const Ids all_ids{0, 1, 2, 3, 4, 5};
  assign_rows(worker.training, {Operation::assign}, rank, table, std::nullopt,
              Floats(rank == 0 ? 6 : 0, 0));

  // All are started before any is waited for, and each rank has one step with no rows.
  std::vector<std::shared_ptr<LookupState>> lookups;
  for (int step = 0; step < worker_count; ++step) {
    const std::size_t count = step == rank ? 0 : all_ids.size();
    worker.steps.push_rows(table, Ids(all_ids.begin(), all_ids.begin() + count), Floats(count, 1));
    worker.steps.start_step({});
    const LookupPart part{table, Ids(all_ids.begin(), all_ids.begin() + count)};
    lookups.push_back(worker.lookups.start_lookup({&part, 1}));
  }
  for (int step = 0; step < worker_count; ++step) {
    EXPECT_EQ(to_floats(worker.lookups.finish_lookup(lookups[step]).values()),
              Floats(step == rank ? 0 : all_ids.size(), -(step + 1) * (worker_count - 1)));
  }

  worker.steps.push_rows(table, all_ids, Floats(6, 1));
  const LookupPart part{table, all_ids};
  const auto run_mismatched_calls = [&] {
    if (rank == 0) worker.steps.finish_step(worker.steps.start_step({}));
    worker.lookups.finish_lookup(worker.lookups.start_lookup({&part, 1}));
  };
  EXPECT_THROW(run_mismatched_calls(), MismatchError);
  worker.steps.finish_step(worker.steps.start_step({}));
  EXPECT_EQ(
      to_floats(worker.lookups.finish_lookup(worker.lookups.start_lookup({&part, 1})).values()),
      Floats(6, -worker_count * worker_count));
  worker.close(false);
}

TEST(GroupedRounds, CompleteWithoutDeadlockForEachTopology) {
  for (const auto& [worker_count, server_count] : {std::pair{2, 0}, {4, 0}, {2, 1}, {3, 2}}) {
    FakeNetwork network;
    network.groups.resize(worker_count + server_count);
    std::vector<std::shared_ptr<Node>> nodes;
    for (auto& base : make_in_process_transports(worker_count + server_count)) {
      nodes.push_back(std::make_shared<Node>(
          std::make_unique<TransportWithFakeGroups>(std::move(base), network),
          ClusterOptions{.servers = server_count, .timeout = std::chrono::seconds(30)}));
    }
    const auto run_rank = [&, count = worker_count](const std::shared_ptr<Node>& node) {
      node->get_messenger().connect_gpus(Device::cuda());
      if (node->get_rank() >= count) return node->serve_shard(kNoTimeout);
      run_worker(*std::make_shared<Worker>(node), node->get_rank(), count);
    };
    std::vector<std::jthread> threads;
    threads.reserve(nodes.size());
    for (const auto& node : nodes) threads.emplace_back(run_rank, node);
    threads.clear();
    EXPECT_GT(network.delivery_count, 0);
  }
}

}  // namespace
}  // namespace gradshard::detail
