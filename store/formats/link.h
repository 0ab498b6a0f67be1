// Linking, the last step of the ONNX and JSON importers.
#pragma once

#include "ir/unresolved_inputs.h"

// Resolves the operand names of `graph`, verifies it and assigns its ids.
[[nodiscard]] bool graph_link(Graph *graph, Arena *scratch, Error *error);
