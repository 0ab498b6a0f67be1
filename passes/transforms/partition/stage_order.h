// The linear order of the root's nodes that pipeline stages divide into ranges. It follows the longest path,
// and keeps each side computation next to the nodes that it serves, whatever the order in the file.
#pragma once

#include "ir/graph.h"

typedef struct {
    Nodes sorted;            // the root's nodes, in topological order
    const bool *is_constant; // by node id; see stages_find_constant_nodes()
    // By node id. Nodes with one position share a stage. An input or a constant has that of its first
    // consumer. Only a shape query may have a higher position than one of its consumers.
    uint32_t *positions;
    uint32_t position_count; // every position is below it, unless it is 0
} StageOrder;

// Orders the root of `graph`. The result lives in `arena`.
StageOrder stage_order_compute(Graph *graph, Arena *arena);
