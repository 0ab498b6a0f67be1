// The kernel forms of GraphEngine's operators. A kernel holds ONNX operators, so fuse converts them first.
#pragma once

#include "rewrite/rewriter.h"

// Replaces each GraphEngine node by its exact ONNX equivalent if a kernel may hold that, and if the same is
// true of a neighbour on its stream. Emits a remark for each node that buffer fusion made.
[[nodiscard]] bool fuse_convert_graphengine_nodes(Rewriter *rewriter);
