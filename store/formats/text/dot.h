// Writes graphs and diffs in Graphviz's DOT language.
#pragma once

#include "codec/rope.h"
#include "ir/delta.h"

// Appends `graph` to `out`, with a cluster for each body and function.
void dot_write_graph(Graph *graph, Rope *out);
// Appends the changed nodes of `delta`, coloured by the kind of change, and their producers.
void dot_write_diff(Buffer *out, const Delta *delta, Arena *scratch);
