#pragma once

#include "worker/client/client.h"

namespace gradshard::detail {

/// The base of the clients whose shards have a RoundExecutor, so that every call is collective.
class RoundClient : public Client {
 public:
  int create_table(const TableOptions& options) override;
  std::vector<std::string> run_checkpoint_task(Operation operation, const std::string& description,
                                               std::string payload) override;
  /// Collectively removes the tables that a rejected load has created, and ends its task.
  void remove_tables_from(int table_index);

 protected:
  using Client::Client;

  /// All ranks must call it after a `create_table` that was not a mismatch, even if that failed.
  void connect_gpus_for(const PendingCall& call);

 private:
  Device table_device_;  // Of the last `create_table`.
};

}  // namespace gradshard::detail
