#include "worker/checkpoint/collective.h"

#include <algorithm>
#include <system_error>

namespace gradshard::detail {
namespace {

Reply capture_outcome(FunctionRef<std::string()> body) {
  return capture_reply([&] {
    try {
      return Reply{.payload = body()};
    } catch (const std::system_error& error) {
      throw FileError(error.what());
    }
  });
}

}  // namespace

std::vector<std::string> Collective::all_gather_payloads(const std::string& call_name,
                                                         const std::string& payload,
                                                         bool skips_result) {
  const auto call = queue_.create_call(Operation::all_gather);
  call->header.flags.skips_result = skips_result;
  call->description = call_name;
  call->payload = encode_string_list({call_name, payload});
  queue_.start_call(call);
  queue_.finish_call(*call);
  if (skips_result) return {};
  return decode_string_list(call->reply_payloads.front());
}

void Collective::wait_at_barrier() {
  queue_.get_client().check_can_write("wait at a barrier");
  if (!queue_.get_client().skip_repeated_barrier()) all_gather_payloads(kBarrierName, {});
}

void Collective::begin_operation() {
  queue_.get_client().check_can_write("save or load");
  queue_.complete_all_calls();
}

// Each worker's payload is a status byte, followed by any error message.
void Collective::run_collectively(const std::string& call_name, FunctionRef<void()> body) {
  begin_operation();
  const Reply outcome = capture_outcome([&] {
    body();
    return std::string();
  });
  std::vector<std::string> outcomes{static_cast<char>(outcome.header.status) + outcome.payload};
  if (is_collective()) outcomes = all_gather_payloads(call_name, outcomes.front());
  for (const std::string& encoded : outcomes) {
    const auto status = static_cast<Status>(encoded.at(0));
    if (status != Status::ok) throw_status_error({status, encoded.substr(1)});
  }
}

// Each chunk follows a status byte, which is `waiting` for all but the last.
std::string Collective::broadcast_result(const std::string& call_name,
                                         FunctionRef<std::string()> body) {
  constexpr std::size_t kMaxRepeatedNameBytes = 200;
  begin_operation();
  const bool is_first = get_rank_in_call() == 0;
  Reply outcome = is_first ? capture_outcome(body) : Reply{};
  std::string_view unsent = is_first ? std::string_view(outcome.payload) : "";
  for (int chunk_index = 0; is_collective(); ++chunk_index) {
    const std::string chunk(unsent.substr(0, get_chunk_bytes()));
    unsent.remove_prefix(chunk.size());
    const std::string chunk_name =
        chunk_index == 0
            ? call_name
            : fmt::format("{} (chunk {})", call_name.substr(0, kMaxRepeatedNameBytes), chunk_index);
    const Status sent_status = unsent.empty() ? outcome.header.status : Status::waiting;
    const std::string received =
        all_gather_payloads(chunk_name, static_cast<char>(sent_status) + chunk).at(0);
    const auto status = static_cast<Status>(received.at(0));
    if (!is_first) outcome.payload.append(received, 1);
    if (status == Status::waiting) continue;
    outcome.header.status = status;
    break;
  }
  if (!outcome.is_ok()) throw_status_error({outcome.header.status, outcome.payload});
  return std::move(outcome.payload);
}

std::vector<std::string> Collective::gather_payloads(const std::string& call_name,
                                                     const std::string& payload) {
  if (!is_collective()) return {payload};
  return all_gather_payloads(call_name, payload, get_rank_in_call() > 0);
}

std::size_t Collective::get_chunk_bytes() const {
  return std::min<std::int64_t>(256 << 10, queue_.get_client().get_max_request_bytes() / 2);
}

}  // namespace gradshard::detail
