// Imports GraphEngine's files: text dumps, ATC's JSON, .air and .om. Create a GeAttrConverter and call
// ge_read_graph(), or use ge_stages.h for a sequence of stages.
#pragma once

#include "formats/graphengine/ge_attrs.h"
#include "ir/delta.h"

// Returns whether a file that starts with `head` is in one of these formats. `head` must be NUL-terminated.
bool ge_detect_format(Bytes head);
// Reads `stream` into the empty `graph`, verifies it and assigns its ids. Attributes are allocated in the
// owner graph of `attrs`, whose Error receives a failure.
[[nodiscard]] bool ge_read_graph(Graph *graph, InputStream *stream, GeAttrConverter *attrs, Arena *scratch);
// Sets the origins of the fused nodes in `delta` from their lists of original operators. `before` is the base
// graph of `delta`.
void ge_add_origins(Arena *arena, Delta *delta, const Graph *before);
