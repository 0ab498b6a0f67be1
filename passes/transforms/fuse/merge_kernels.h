// Merges the kernels of a fused graph into one kernel. Create one KernelMerger per run, and call
// kernel_merger_merge_nest() for each nest from common_axes_choose_nests().
#pragma once

#include "rewrite/rewriter.h"
#include "transforms/fuse/common_axes.h"

typedef struct {
    Rewriter rewriter;           // inlines the kernels' bodies
    LoopContext *loops;          // owns the size expressions
    int64_t merged_load_count;   // Loads replaced by an equal Load
    int64_t bypassed_load_count; // Loads replaced by the stored value
} KernelMerger;

// Converts the fused graph `fused`, whose kernels are those of `nest`, to one kernel.
void kernel_merger_merge_nest(KernelMerger *merger, Node *fused, const CommonAxes *common,
                              const LoopNest *nest);
// Merges equal Loads, forwards stored values to matching Loads, and removes the nodes that become unused.
void kernel_merger_remove_accesses(KernelMerger *merger, Scope *kernel_body, const LoopAxes *axes);
