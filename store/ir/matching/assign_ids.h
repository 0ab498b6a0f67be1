// Assigns ids to an imported graph. Nodes that match those of a base graph get their ids, so that a file
// submitted over a graph, or a diff between two graphs, shows only the real differences.
#pragma once

#include "ir/graph.h"

// The ids for unmatched nodes and scopes.
typedef struct {
    uint32_t next_node, next_scope; // the first unused ids
    // From the name of a removed node to its id, which a new node of that name reuses. May be nullptr.
    const HashMap *former_ids;
} FreeIds;

// Gives `graph` the ids, and where possible the order keys, of the matching nodes and scopes of `base`. Nodes
// are matched by name, then by structure.
void matching_assign_ids(Graph *graph, Graph *base, FreeIds ids, Arena *scratch);
// Numbers the nodes and scopes of a new graph from 1, in their order.
void matching_number_graph(Graph *graph, Arena *scratch);
