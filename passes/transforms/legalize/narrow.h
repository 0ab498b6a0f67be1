// Narrows int64 computations to int32, for legalize.
#pragma once

#include "rewrite/rewriter.h"
#include "transforms/partition/support.h"

// Converts each node that `support` rejects only for its int64 tensors, if that provably preserves its
// results. The graph's inputs and outputs keep their dtypes, through Casts. `input_ranges` maps the names of
// inputs to [low, high], and may be nullptr. Needs a current analysis. Returns the number of narrowed nodes.
int64_t narrow_integers(Rewriter *rewriter, const Support *support, const json_t *input_ranges);
