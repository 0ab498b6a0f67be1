// Inlining: replaces a call, a fused node or a branch by the nodes that it executes, and preserves control
// edges and scope outputs. splice.h moves the nodes. Check a call with inline_check_expansion() and
// inline_is_legal() first.
#pragma once

#include "rewrite/rewriter.h"
#include "rewrite/splice.h"

// Redirects the outputs of `node` to the results of `splice`, removes `node`, and returns the spliced nodes.
Nodes inline_replace_node(Rewriter *rewriter, Node *node, Splice splice);
// Replaces the owner of `body` by the nodes of `body`, and returns them.
Nodes inline_body(Rewriter *rewriter, Scope *body);
// As inline_body(), for a Kernel or FusedGraph. The results inherit the declared types of the outputs of
// `node`.
Nodes inline_fused_body(Rewriter *rewriter, Node *node);
// As inline_body(), for a PartitionedCall or a function call for which splice_get_failure_reason() is
// nullptr.
Nodes inline_call(Rewriter *rewriter, Node *call);

// Returns whether to inline `call`.
typedef bool CallFilter(const Node *call, void *context);
// Inlines the function calls in the root and its bodies, transitively, and sets `inlined_count`. A `filter`
// of nullptr selects all calls.
[[nodiscard]] bool inline_functions(Rewriter *rewriter, CallFilter *filter, void *context,
                                    int64_t *inlined_count);

// Returns whether `call` can be inlined. If not, emits a remark with the reason.
bool inline_is_legal(Rewriter *rewriter, const Node *call);
// Replaces a Kernel or FusedGraph by ordinary operators. Fails if loops_decompose_kernel() does.
[[nodiscard]] bool inline_decomposed_kernel(Rewriter *rewriter, struct LoopContext *loops, Node *node);
// Removes `node`, which has one output, and redirects its uses to `replacement`. Its users and control
// successors inherit its control predecessors. `replacement` may be nullptr if the output is unused.
void inline_remove_node_preserving_dependencies(Node *node, Value *replacement, Arena *scratch);

// Returns whether `node` is a function call or a PartitionedCall.
static inline bool inline_is_call(const Node *node) {
    return node_get_opcode(node) == OP_Call || node_get_opcode(node) == OP_PartitionedCall;
}

// Fails, naming `call`, if its function is recursive or would expand to more than MAX_NODES nodes. `memo` is
// as for splice_count_inlined_nodes().
[[nodiscard]] bool inline_check_expansion(const Node *call, HashMap *memo, Error *error);
