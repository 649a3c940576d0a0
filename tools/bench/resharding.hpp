#pragma once

namespace convene::bench {

/// With five ranks: GPT-2's weights from three row shards to two column shards, against plain
/// sends of as many bytes. Returns the exit status.
int measure_resharding(bool json, bool quick);

}  // namespace convene::bench
