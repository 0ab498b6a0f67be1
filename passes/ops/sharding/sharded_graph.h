// The annotations and attributes of a sharded graph, which the pass `shard` writes and later passes read.
// docs/shard.md describes them for users.
#pragma once

#include "ir/graph.h"

// On the input that receives the device id: the number of devices.
constexpr char ANNOTATION_DEVICES[] = "devices";
// On an AllGather whose shards may overlap: the number of rows of its operand on every device.
constexpr char ANNOTATION_STORED_ROWS[] = "stored_rows";
// On the root scope: a JSON record for each device.
constexpr char ATTR_DEPLOYMENT[] = "deployment";
// On a sharded tensor: the sharded axis.
constexpr char ATTR_SPLIT_AXIS[] = "split_axis";
// On an unreduced tensor: the reduction that combines it across devices.
constexpr char ATTR_PARTIAL[] = "partial";
// On an AllReduce that was reused: the number of devices per former member of its group.
constexpr char ATTR_GROUP_FACTOR[] = "group_factor";
// The group of the collectives that `shard` adds.
constexpr char SHARD_GROUP[] = "shard";

// Returns whether `node` is a collective over the devices of a sharded graph.
bool sharding_is_group_collective(const Node *node);
// Returns the input that receives the device id, or nullptr if `graph` is not sharded.
Node *sharding_find_device_id_input(Graph *graph);
