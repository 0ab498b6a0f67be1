// Rejects a change that makes a graph provably invalid: see ir/schema/check.h and analysis_check_sizes(). The
// runner calls validation_check_changes() after each pass. A violation that the graph had before the change
// is accepted, also where the change moved or copied it.
#pragma once

#include "ir/delta.h"
#include "ir/schema/check.h"

// Fails, naming the node, if `delta`, the latest change of the verified `graph`, adds a violation. The whole
// graph is analysed only if validation_screen_changes() returns false. Both are cancellation points.
[[nodiscard]] bool validation_check_changes(Graph *graph, const Delta *delta, Arena *scratch, Error *error);

// Applies schema_check_types() to `node`, with the types that the current analysis has inferred.
void validation_check_inferred_types(const Node *node, Violations *violations);

// Returns true if a check of the changed nodes alone shows that `delta` adds no violation: they satisfy the
// schema, and no input type, dtype or opset changed. A pass that takes sizes from a user checks those itself.
bool validation_screen_changes(const Graph *graph, const Delta *delta, Arena *scratch);
