// The verifier's rules for kernels and fused graphs. graph_verify and graph_verify_changes apply them last.
#pragma once

#include "ir/delta.h"

// Checks the kernels and fused graphs that `delta` changes, or all if it is nullptr. The graph must be valid
// otherwise.
[[nodiscard]] bool loops_verify(Graph *graph, const Delta *delta, Arena *scratch, Error *error);
