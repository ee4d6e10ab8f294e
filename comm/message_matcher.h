#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "comm/transport.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {

/// Copies the messages of one sender in this process into its receiver's buffers, in order within
/// each channel.
class MessageMatcher {
 public:
  /// It holds `data` until that has been received.
  void add_message(Channel channel, Tensor data) {
    queues_[std::to_underlying(channel)].messages.push_back(std::move(data));
  }
  void add_receive(Transfer receive) {
    Queue& queue = queues_[std::to_underlying(receive.channel)];
    queue.receives.push_back(std::move(receive));
  }

  /// Completes each receive whose message has been added.
  void complete_receives(FunctionRef<void(const Transfer&)> on_done) {
    for (auto& [messages, receives] : queues_) {
      const std::ptrdiff_t count = std::min(std::ssize(messages), std::ssize(receives));
      for (std::ptrdiff_t i = 0; i < count; ++i) {
        const Tensor& buffer = receives[i].data;
        if (messages[i].bytes() != buffer.bytes()) {
          throw_error<PeerError>("message size mismatch: rank {} sent {} bytes, expected {}",
                                 receives[i].peer, messages[i].bytes(), buffer.bytes());
        }
        std::memcpy(buffer.mutable_raw(), messages[i].raw(), buffer.bytes());
        on_done(receives[i]);
      }
      messages.erase(messages.begin(), messages.begin() + count);
      receives.erase(receives.begin(), receives.begin() + count);
    }
  }

 private:
  struct Queue {
    std::vector<Tensor> messages;
    std::vector<Transfer> receives;
  };

  std::array<Queue, kChannelCount> queues_;
};

}  // namespace gradshard::detail
