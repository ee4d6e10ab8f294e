// How a service shares its request memory between clients.

#include <numeric>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using detail::Access;
using detail::Operation;

using ServiceAdmission = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceAdmission, kCpuOnly);

constexpr std::int64_t kIdsPerMiB = (1 << 20) / 8;

Ids make_id_sequence(std::int64_t id_count) {
  Ids ids(id_count);
  std::ranges::iota(ids, 0);
  return ids;
}

/// Sends a pull's headers, which reserve its memory, and returns the parts that remain to be sent.
std::vector<Tensor> start_pull(RawClient& client, std::int64_t id_count) {
  const auto parts = encode_request(client.get_context(),
                                    make_row_request(Operation::pull, make_id_sequence(id_count)));
  const auto ids = std::ranges::max_element(parts, {}, &Tensor::bytes);
  for (const Tensor& part : std::ranges::subrange(parts.begin(), ids)) client.send_bytes(part);
  return {ids, parts.end()};
}

TEST_P(ServiceAdmission, SmallerRequestDoesNotOvertakeOneThatWaitsForMemory) {
  start_shards(1, "--in-memory --request-memory 32MiB");  // Read-only clients have 8 MiB.
  connect_to_service().table(make_sgd_table_options(8 * kIdsPerMiB));
  const auto look_up = [&](std::int64_t id_count) {
    const Cluster reader = connect_to_service({.read_only = true, .timeout = 1s});
    read_rows(reader.find_table("items"), make_id_sequence(id_count));
  };
  std::optional<RawClient> holder(std::in_place, shards[0].get_address(), Access::read);
  start_pull(*holder, 2 * kIdsPerMiB);
  RawClient large(shards[0].get_address(), Access::read);
  const std::vector<Tensor> remaining_parts = start_pull(large, 7 * kIdsPerMiB);

  EXPECT_THAT(get_error_message<PeerError>([&] { look_up(2 * kIdsPerMiB); }),
              HasSubstr("--request-memory"));
  EXPECT_NO_THROW(look_up(100));
  holder.reset();
  for (const Tensor& part : remaining_parts) large.send_bytes(part);
  EXPECT_TRUE(large.receive_reply().is_ok());
}

TEST_P(ServiceAdmission, SyncStepOverRequestMemoryIsRejectedOnAllWorkers) {
  start_shards(2, "--in-memory --request-memory 4MiB");
  run_workers({.workers = 3}, [](Cluster& cluster) {
    constexpr std::int64_t kRowCount = 300'000;  // 1.7 MiB for each shard.
    const Table table = cluster.table(make_sgd_table_options(kRowCount));
    table.push(make_selected_rows(make_id_sequence(kRowCount), Floats(kRowCount, -1), kRowCount));
    EXPECT_THAT(get_error_message<OutOfMemory>([&] { cluster.step(); }),
                HasSubstr("--request-memory is 4194304"));
    if (cluster.rank() == 0) cluster.discard_pushes();
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_THAT(read_all_rows(table), testing::Each(2));
  });
}

TEST_P(ServiceAdmission, WaitingStepsDoNotBlockTheWorkerThatTheyWaitFor) {
  constexpr std::int64_t kRowCount = 300'000;  // 3.4 MiB with gradients, and 2.3 MiB without.
  const auto start_step = [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(kRowCount))
        .push(make_selected_rows(make_id_sequence(kRowCount), Floats(kRowCount, -1), kRowCount));
    return cluster.step_async();
  };
  start_shards(1, "--in-memory --request-memory 4MiB");
  ConnectOptions job{.workers = 2, .consistency = Consistency::bounded, .staleness = 1};
  Cluster fast = connect_to_service(job);
  job.worker = 1;
  Cluster slow = connect_to_service(job);
  start_step(fast).wait();
  Ticket<StepReport> delayed_step = start_step(fast);
  wait_until(
      [&] { return !RawClient(shards[0].get_address()).request_status().awaited_workers.empty(); });

  EXPECT_THAT(read_all_rows(slow.find_table("items")), testing::Each(1));
  start_step(slow).wait();
  delayed_step.wait();
  EXPECT_THAT(read_all_rows(slow.find_table("items")), testing::Each(3));
}

TEST_P(ServiceAdmission, LookupWhoseReplyALoadInterruptsHasOnlyLoadedRows) {
  constexpr std::int64_t kRowCount = 8'000;
  constexpr std::int64_t kDim = 1024;  // The reply is larger than the sockets' buffers.
  start_shards(1, "--in-memory");
  Cluster writer = connect_to_service();
  const Table table = writer.table(make_sgd_table_options(kRowCount, kDim));
  writer.save("zeros");
  table.assign_all(Tensor(Floats(kRowCount * kDim, 1), {kRowCount, kDim}));
  const Cluster reader = connect_to_service({.read_only = true});
  Ticket<Found> lookup = reader.find_table("items").lookup_async(make_id_sequence(kRowCount));
  writer.load("zeros");
  EXPECT_EQ(std::ranges::count(to_floats(lookup.wait().values()), 0), kRowCount * kDim);
}

TEST_P(ServiceAdmission, StatusListsOnlyTheRequestedTables) {
  start_shards(1, "--in-memory");
  Cluster cluster = connect_to_service();
  for (const char* name : {"a", "b", "c"}) cluster.table(make_sgd_table_options(1, 1, name));
  const detail::Reply reply =
      RawClient(shards[0].get_address())
          .send_request({{Operation::get_status}, serialize_json(detail::StatusRequest{2, false})});
  const auto status = detail::parse_json<detail::ShardStatus>(reply.payload);
  EXPECT_EQ(status.table_count, 3);
  ASSERT_EQ(status.state.tables.size(), 1);
  EXPECT_THAT(status.state.tables[0].spec, HasSubstr("\"c\""));
  EXPECT_TRUE(status.state.workers.empty());
}

}  // namespace
}  // namespace gradshard
