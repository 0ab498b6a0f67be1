// Adds and removes the device id input and the deployment records, which identify a graph as sharded. The
// pass shard adds them, and merge-ranks removes them. See docs/shard.md.
#pragma once

#include "ir/graph.h"
#include "ops/sharding/sharded_graph.h"

constexpr int MAX_DEVICES = 4096;

// Returns whether the bodies of `node` can be sharded, and so may contain collectives.
bool shard_supports_bodies(const Node *node);
// Adds the deployment records, and the device id as the last input. Returns the device id.
Value *shard_add_deployment(Graph *graph, int64_t device_count, const char *device_type, Arena *scratch);
// Removes the deployment records and the device id input, which must have no uses.
void shard_remove_deployment(Graph *graph);
