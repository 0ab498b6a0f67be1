// Rewrites of matrix products for the target "cpu", which move work from ONNX Runtime into adjacent kernels.
// Operators on constants are left in the graph, since the runtime folds them when it loads the model.
#pragma once

#include "transforms/fuse/cpu/candidates.h"

// Replaces the MatMuls of `value` by constant matrices with one MatMul and a Split, where kernels will read
// the results. The users of `value` and of those results must be classified. Removes the MatMuls.
void products_merge_siblings(Rewriter *rewriter, Value *value);
// If `node` is a float16 MatMul or Gemm, computes it in float32 between Casts. ONNX Runtime would otherwise
// insert those Casts itself, where no kernel can take them.
void products_widen_float16(Rewriter *rewriter, Node *node);
// If `node` is a MatMul whose inner size is 1, replaces it by a Mul.
void products_convert_outer_product(Rewriter *rewriter, Node *node);
