// Grouped-query attention repeats each key and value head for a group of query heads. For the target "cpu",
// the heads of a group become the rows of one product instead, so that the cache is not copied for each of
// them.
#pragma once

#include "transforms/fuse/cpu/candidates.h"

// Rewrites `node` if it is a MatMul whose second operand has repeated heads. Its producers must be
// classified.
void grouped_heads_rewrite_product(Rewriter *rewriter, Node *node);
