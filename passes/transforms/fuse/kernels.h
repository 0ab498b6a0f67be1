// Converts a group of ordinary operators to a fused graph of kernels. Create one Fuser per run, filter the
// nodes with fuser_check_node(), and call fuser_fuse_group() for each group.
#pragma once

#include "analysis/analysis.h"
#include "ir/loops/loops.h"

typedef struct {
    Analysis *analysis;      // of the graph; must be current
    LoopContext *loops;      // owns the loop-level size expressions
    Arena *scratch;          // cleared after each group
    const Bytes *axis_names; // z0, z1 and so on
} Fuser;

// Returns a Fuser for the graph of `analysis`, with its working memory in `arena`.
Fuser fuser_new(Analysis *analysis, Arena *arena);
// Fails with the reason unless the types and sizes of `node` can be expressed at loop level.
[[nodiscard]] bool fuser_check_node(Fuser *fuser, Node *node, Error *error);
// Replaces `nodes` by a fused graph. They must be in topological order, and no path may leave the group and
// re-enter it. Changes nothing on failure.
[[nodiscard]] bool fuser_fuse_group(Fuser *fuser, Nodes nodes, Error *error);
