#include "server/sessions/rank_session_server.h"

#include <algorithm>
#include <deque>

#include "server/sessions/dispatcher.h"

namespace gradshard::detail {
namespace {

class RankByteStream final : public ByteStream {
 public:
  RankByteStream(Messenger& messenger, int rank) : messenger_(messenger), rank_(rank) {}

  void send(const Tensor& data) override { messenger_.send(rank_, Channel::reply, data); }
  void receive(const Tensor& buffer) override {
    messenger_.receive(rank_, Channel::request, buffer);
  }
  bool is_sending() const override { return messenger_.is_sending(rank_, Channel::reply); }
  bool is_receiving() const override { return messenger_.is_receiving(rank_, Channel::request); }

 private:
  Messenger& messenger_;
  int rank_;
};

}  // namespace

void serve_rank_sessions(Context& context, Messenger& messenger, const ClusterTopology& topology,
                         const JobOptions& job) {
  DurableShard shard(
      context, {.engine = {topology.get_shard_index(messenger.get_rank()), topology.shard_count}});
  shard.execute_request(-1, {{Operation::open_job}, serialize_json(JobConfig{1, job})}).value();
  Dispatcher dispatcher(shard, {});
  std::deque<RankByteStream> streams;
  std::deque<Session> sessions;
  for (int rank = 0; rank < topology.worker_count; ++rank) {
    Session& session =
        sessions.emplace_back(shard, streams.emplace_back(messenger, rank), Access::write,
                              fmt::format("rank {}", rank), messenger.get_chunk_bytes());
    session.set_worker_index(rank);
    dispatcher.add_session(session);
  }

  const auto has_ended = [&](const Session& session) {
    return session.is_terminated() ||
           shard.get_scheduler().get_worker(session.get_worker_index()).has_left;
  };
  try {
    while (!std::ranges::all_of(sessions, has_ended))
      messenger.wait_until([&] { return dispatcher.process_requests(); }, kNoTimeout);
  } catch (const std::exception& error) {
    messenger.abort_transfers();
    for (Session& session : sessions) {
      session.terminate_session(error.what());
      session.write_replies();
    }
    messenger.wait_for_sends(kErrorFlushTimeout);
    throw;
  }
}

}  // namespace gradshard::detail
