#include "comm/in_process_transport.h"

#include <algorithm>
#include <mutex>

#include "comm/message_matcher.h"

namespace gradshard::detail {
namespace {

/// The messages sent to one rank, oldest first. `peer` is the sender.
struct Mailbox {
  std::mutex mutex;
  std::vector<Transfer> messages;
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(std::shared_ptr<std::vector<Mailbox>> mailboxes, int rank)
      : mailboxes_(std::move(mailboxes)), rank_(rank), matchers_(mailboxes_->size()) {}

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return static_cast<int>(mailboxes_->size()); }

  void start_transfer(Transfer transfer) override {
    const int peer = transfer.peer;
    if (transfer.direction == Direction::receive)
      return matchers_[peer].add_receive(std::move(transfer));
    Mailbox& mailbox = (*mailboxes_)[peer];
    const std::scoped_lock lock(mailbox.mutex);
    mailbox.messages.push_back({Direction::send, transfer.channel, rank_, transfer.data});
    unreported_sends_.push_back(std::move(transfer));
  }

  void poll(FunctionRef<void(const Transfer&)> on_done) override {
    Mailbox& mailbox = (*mailboxes_)[rank_];
    {
      const std::scoped_lock lock(mailbox.mutex);
      for (Transfer& message : mailbox.messages)
        matchers_[message.peer].add_message(message.channel, std::move(message.data));
      mailbox.messages.clear();
    }
    std::ranges::for_each(unreported_sends_, on_done);
    unreported_sends_.clear();
    for (MessageMatcher& matcher : matchers_) matcher.complete_receives(on_done);
  }

 private:
  std::shared_ptr<std::vector<Mailbox>> mailboxes_;
  int rank_;
  std::vector<MessageMatcher> matchers_;  // By sender.
  std::vector<Transfer> unreported_sends_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> make_in_process_transports(int rank_count) {
  const auto mailboxes = std::make_shared<std::vector<Mailbox>>(rank_count);
  std::vector<std::unique_ptr<Transport>> transports(rank_count);
  for (int rank = 0; rank < rank_count; ++rank) {
    transports[rank] = std::make_unique<InProcessTransport>(mailboxes, rank);
  }
  return transports;
}

}  // namespace gradshard::detail
