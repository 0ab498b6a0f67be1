// The steps of shard that concern only GraphEngine's operators, whose rules are in ops/graphengine.
#pragma once

#include "transforms/shard/sharder.h"

// Makes the inputs, outputs, events and reshapes of a dump explicit. Call it before the analysis.
[[nodiscard]] bool shard_prepare_graphengine(PassRun *run);
// After a gather, tiles the data operand of a convolution or matrix product again, on the axis that its
// layout gives. Returns whether it rewrote the node.
[[nodiscard]] bool sharder_retile_by_descriptor(Sharder *sharder, const OpContext *context);
// Makes the descriptors of the nodes that run on shards, and the attributes that repeat their sizes, describe
// one device's shard. Call it after all nodes are sharded.
void shard_update_descriptors(Graph *graph);
