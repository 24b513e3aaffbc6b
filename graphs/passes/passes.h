#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {

/// Removes calls whose results nothing uses.
Program remove_dead_code(Program program);

/// Removes calls that repeat an earlier one on unchanged values.
Program merge_common_calls(Program program);

/// Turns an all-reduce into a reduce-scatter where only a sharded update, and its clipping, see the
/// result.
Program shard_reductions(Program program, const std::map<int64_t, RankInGroup>& sharded);

/// Hands the clipping factor to the update, where nothing else sees the clipped gradients.
Program fold_clipping(Program program);

/// Where a gradient larger than a bucket is ready last, as an embedding's is, computes it first and
/// keeps other weights' gradients back, so that there is work to hide its reduction behind.
Program cover_reductions(Program program, int64_t bucket_bytes);

/// Splits an all-reduce of many tensors into buckets of at most `bucket_bytes`, lays each bucket
/// out in one piece, and moves its reduction up to where its last tensor is ready.
Program form_buckets(Program program, int64_t bucket_bytes);

/// Moves the updates behind the step's last collective, under one gate, unless a collective needs
/// what they write.
Program defer_updates(Program program);

}  // namespace stepgraph
