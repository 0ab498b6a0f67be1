// Computes the correspondence between the nodes of two graphs, for matching_assign_ids.
#pragma once

#include "ir/graph.h"

// Sets the `pass_data` of each node and scope of `graph` to its match in `base`, or to nullptr. A node that
// reuses one of `former_ids` (see FreeIds) gets a placeholder that has only an id.
void matching_match_nodes(Graph *graph, Graph *base, const HashMap *former_ids, Arena *arena);
// Sets the `pass_data` of all nodes and scopes to nullptr.
void matching_clear_matches(Graph *graph);
