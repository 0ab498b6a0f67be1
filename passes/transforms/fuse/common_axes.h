// Partitions the kernels of a fused graph into loop nests, and maps their axes to common axes. Call
// common_axes_choose_nests(), then pass each nest to kernel_merger_merge_nest().
#pragma once

#include "ir/loops/loops.h"

// Kernels that can be merged into one.
typedef struct {
    Nodes members;             // kernels and NoOps, in topological order
    size_t kernel_count;       // the number of kernels in `members`
    uint64_t concat_axis_mask; // a bit for each common axis that is the axis of a Concat
    const Expr **sizes;        // for each common axis; nullptr where none of the kernels has it
} LoopNest;

typedef struct {
    const Bytes *names;       // of the common axes
    int rank;                 // the number of common axes
    VEC(LoopNest) nests;      // their dependencies are acyclic
    const char *split_reason; // why there are several nests, if there are
} CommonAxes;

// Fills `common` for `fused_body`, allocating in `arena`. Fails if the axes of a kernel cannot be mapped.
[[nodiscard]] bool common_axes_choose_nests(LoopContext *loops, Scope *fused_body, Arena *arena,
                                            CommonAxes *common, Error *error);
// Returns the common axis for each axis of `kernel`. common_axes_choose_nests() stores it in the node's
// `pass_data`.
const uint8_t *common_axes_get_mapping(const Node *kernel);
