// Reachability queries within a scope: call precedence_sort_scope(), then precedence_is_before(). In a plan
// from `lower`, the two nodes are adjacent or close in topological order, so a query visits few edges.
#pragma once

#include "ir/graph.h"

typedef struct {
    Arena *arena;               // owns the other fields
    uint32_t *positions;        // by node id: the position in its sorted scope, from 1
    HashMap edges;              // the edges into nodes that have many inputs
    Nodes pending;              // the search stack
    int64_t visited_edge_count; // over all queries
} Precedence;

// Returns a Precedence for the current nodes of `graph`, with no scope sorted.
Precedence precedence_new(const Graph *graph, Arena *arena);
// Returns the nodes of `scope` in topological order, and makes them available to queries.
Nodes precedence_sort_scope(Precedence *precedence, Scope *scope);
// Returns whether a path leads from `before` to `after`. This is a cancellation point.
bool precedence_is_before(Precedence *precedence, const Node *before, Node *after);
