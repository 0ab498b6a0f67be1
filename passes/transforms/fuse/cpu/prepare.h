// The rewrites that precede the grouping for the target "cpu". They turn work that kernels can take into the
// operators that kernels contain.
#pragma once

#include "transforms/fuse/cpu/candidates.h"

// Rewrites `scope`, but not its bodies. The analysis of `rewriter` must be current, and is stale afterwards.
void prepare_rewrite_scope(Rewriter *rewriter, Scope *scope);
