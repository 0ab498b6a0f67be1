// Decomposes the loop nest of a kernel into ONNX operators, for exports and for inlining.
#pragma once

#include "ir/loops/loops.h"

// Rewrites `body`, the body of `kernel` or a copy of it, to equivalent ONNX operators. Fails, naming the
// node, if that needs an operator that the opset lacks or a size that no input determines.
[[nodiscard]] bool loops_decompose_kernel(LoopContext *loops, const Node *kernel, Scope *body, Arena *scratch,
                                          Error *error);
