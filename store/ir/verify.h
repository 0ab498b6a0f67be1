// The verifier. It runs on every submitted graph (graph_verify) and after every pass (graph_verify_changes),
// so that no invalid graph is stored.
#pragma once

#include "ir/delta.h"

// Fails if `depth` exceeds MAX_SCOPE_NESTING.
[[nodiscard]] bool scope_check_nesting(int depth, Error *error);
// Checks the invariants that involve only `node`, its inputs and the outputs of its bodies.
[[nodiscard]] bool node_verify(const Node *node, Error *error);
// Checks all nodes, scopes, names and kernels, and that there is no cycle.
[[nodiscard]] bool graph_verify(Graph *graph, Arena *scratch, Error *error);
// As graph_verify, but only for the nodes in `delta`, their neighbours and their scopes.
[[nodiscard]] bool graph_verify_changes(Graph *graph, const Delta *delta, Arena *scratch, Error *error);
// Prefixes the error with the name and operator of `node`. Evaluates to false.
#define fail_at_node(node, error) \
    fail_with_context(error, "node \"%.200s\" (%.60s)", node_get_label(node), (node)->op->name)
