// Splits a partitioned graph into parts, so that an export can write each as a separate model.
#pragma once

#include "ir/part.h"

// Appends to `parts`, in execution order, each partition of the root and the nodes between the partitions.
// Fails if a tensor between parts has no type. It inlines the partitions and stores types, so the caller must
// discard `graph` afterwards.
[[nodiscard]] bool partition_split_into_parts(Graph *graph, Arena *arena, Parts *parts, Error *error);
