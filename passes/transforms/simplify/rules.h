// The rules of simplify, and the helpers that they share. To add a rule, define it in a file of this
// directory and list it as RULE(descriptor, name). The driver tries rules in this order.
#pragma once

#include "rewrite/match.h"
#include "transforms/simplify/cleanup_rules.h"

// slices-to-split precedes slice-chain, which would merge away the sibling Slices that one Split can replace.
#define SIMPLIFY_RULES(RULE)                            \
    RULE(dce_rule, "dce")                               \
    RULE(eliminate_identity_rule, "eliminate-identity") \
    RULE(inline_functions_rule, "inline-functions")     \
    RULE(constant_if_rule, "constant-if")               \
    RULE(unroll_rule, "unroll")                         \
    RULE(merge_ifs_rule, "merge-ifs")                   \
    RULE(fold_constants_rule, "fold-constants")         \
    RULE(shape_arithmetic_rule, "shape-arithmetic")     \
    RULE(cse_rule, "cse")                               \
    RULE(no_op_rule, "no-op")                           \
    RULE(view_chain_rule, "view-chain")                 \
    RULE(view_into_if_rule, "view-into-if")             \
    RULE(shape_operand_rule, "shape-operand")           \
    RULE(transpose_chain_rule, "transpose-chain")       \
    RULE(cast_chain_rule, "cast-chain")                 \
    RULE(quantise_chain_rule, "quantise-chain")         \
    RULE(quantise_constant_rule, "quantise-constant")   \
    RULE(slices_to_split_rule, "slices-to-split")       \
    RULE(slice_chain_rule, "slice-chain")               \
    RULE(concat_chain_rule, "concat-chain")             \
    RULE(sequence_rule, "sequence")                     \
    RULE(optional_rule, "optional")                     \
    RULE(zero_state_rule, "zero-state")                 \
    RULE(negation_rule, "negation")                     \
    RULE(implicit_broadcast_rule, "implicit-broadcast") \
    RULE(activation_rule, "fuse-activation")            \
    RULE(normalisation_rule, "fuse-normalisation")      \
    RULE(gemm_rule, "fuse-gemm")                        \
    RULE(affine_rule, "fuse-affine")                    \
    RULE(input_scale_rule, "fuse-input-scale")          \
    RULE(pad_rule, "fuse-pad")                          \
    RULE(scale_chain_rule, "scale-chain")               \
    RULE(share_constants_rule, "share-constants")

// The rule that runs after the others have converged: see runtime_patterns.h.
#define RESIDUAL_SUM_RULE "residual-sum"

#define DECLARE_RULE(descriptor, name) extern const Rule descriptor;
SIMPLIFY_RULES(DECLARE_RULE)

// The declaration of the parameter "freeze_defaults".
#define FREEZE_PARAM                                                                                   \
    {.name = "freeze_defaults",                                                                        \
     .kind = PARAM_BOOL,                                                                               \
     .summary =                                                                                        \
         "Turn inputs that have a default into constants, which callers can then no longer override.", \
     .default_value = "false"}
// Converts the inputs that have a default to constants if "freeze_defaults" is set, and otherwise emits a
// remark for each.
void simplify_freeze_defaults(PassRun *run);

// The declaration of the parameter "max_constant_bytes".
#define MAX_CONSTANT_BYTES_PARAM                                                           \
    {.name = "max_constant_bytes",                                                         \
     .kind = PARAM_INTEGER,                                                                \
     .summary = "The number of bytes by which folded constants may make the file larger.", \
     .default_value = "0",                                                                 \
     .max = INT32_MAX}
// As rewriter_is_within_size_budget(), but the file may grow by the parameter "max_constant_bytes".
bool simplify_is_within_folding_budget(const Rewriter *rewriter, int64_t bytes, int64_t freed_bytes);

// Adds `applied_count` to the stat of `rule`, for changes that the driver does not count. Returns whether it
// is positive.
bool simplify_count_rule(PassRun *run, const char *rule, int64_t applied_count);
// Returns whether the driver has applied the rules to `scope` when it calls Rule.apply_to_graph: the scope is
// in no function, kernel or pinned node.
bool simplify_is_rewritable_scope(const Scope *scope);
// Moves Transposes through other operators where that removes some. Returns whether it changed the graph.
bool simplify_move_transposes(Rewriter *rewriter);
// Returns whether `code` is a Reduce operator, ArgMax or ArgMin.
bool simplify_is_reduction(OpCode code);

// Computes a constant Reshape `target` that turns `from` into `to` in every execution, and returns whether
// there is one. `free_axis` is the index of -1 in the old target, or -1.
bool simplify_compute_reshape_target(Rewriter *rewriter, const AbstractValue *from, const AbstractValue *to,
                                     int free_axis, int64_t *target);
// Returns the index of -1 in the target of `reshape`, or -1 if there is none or the node is no Reshape.
int simplify_find_inferred_axis(Rewriter *rewriter, Node *reshape);
// Returns whether the Transpose of `context` preserves the element order, because it only moves axes of size
// 1.
bool simplify_is_order_preserving_transpose(const OpContext *context);
