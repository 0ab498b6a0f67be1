// Builds a Graph from a parsed ModelDef.
#pragma once

#include "formats/graphengine/ge_attrs.h"

// Fills the empty `graph` from `file`, verifies it and assigns its ids. Attributes are allocated in the owner
// graph of `attrs`, whose Error receives a failure.
[[nodiscard]] bool ge_build_graph(Graph *graph, const GeFile *file, GeAttrConverter *attrs, Arena *scratch);
