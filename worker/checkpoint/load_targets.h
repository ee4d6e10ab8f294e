#pragma once

#include <gradshard/checkpoint.h>

#include "server/checkpoint/checkpoint_request.h"
#include "worker/client/catalog.h"

namespace gradshard::detail {

/// Matches the saved tables with the cluster's. Throws InvalidArgument if one that `options`
/// selects is incompatible or, if it is `strict`, missing. Fills in the table lists of `loaded`.
CheckpointRequest make_load_request(Manifest manifest, const LoadOptions& options,
                                    const Catalog& catalog, Loaded& loaded);

/// Lists the settings that affect training and differ, such as "clip_norm is 1.0 (saved: 2.0)".
/// Both tables have the same kind, dtype and optimizer.
std::vector<std::string> list_different_settings(const TableOptions& saved,
                                                 const TableOptions& target);

}  // namespace gradshard::detail
