// view-chain: merges two consecutive nodes that only change a shape. Also folds an Unsqueeze into the Gather
// or reduction before it, and a Squeeze into the reduction.
#include "transforms/simplify/rules.h"

static bool is_view(Rewriter *rewriter, Node *node) {
    MATCH(node && node_get_opcode(node) != OP_Identity);
    OpContext context = op_make_context(rewriter->analysis, node);
    return op_has_trait(node, TRAIT_VIEW) || (context.code == OP_Transpose && op_get_info(node)->infer &&
                                              simplify_is_order_preserving_transpose(&context));
}

// Stores in `axes` the axes of size 1 that `longer` has beyond `shorter`, and returns their count. Returns -1
// if there are none or the shapes differ otherwise.
static int find_extra_axes(const AbstractValue *shorter, const AbstractValue *longer, int64_t *axes) {
    int count = 0, matched = 0;
    for (int i = 0; i < longer->rank; i++) {
        if (longer->dims[i] == abstract_value_get_dim(shorter, matched) && matched < shorter->rank)
            matched++;
        else if (sym_equals_constant(longer->dims[i], 1))
            axes[count++] = i;
        else
            return -1;
    }
    return matched == shorter->rank && count ? count : -1;
}

static bool replace_with_squeeze(Rewriter *rewriter, Node *node, Value *source) {
    const AbstractValue *from = abstract_value_get(source), *to = abstract_value_get_result(node);
    int64_t axes[MAX_RANK];
    bool adds = from->rank < to->rank;
    int count = adds ? find_extra_axes(from, to, axes) : find_extra_axes(to, from, axes);
    MATCH(count > 0 && rewriter_can_create_op(rewriter, adds ? OP_Unsqueeze : OP_Squeeze));
    rewriter_replace_op_in_place(rewriter, node, adds ? OP_Unsqueeze : OP_Squeeze, nullptr, &source, 1);
    rewriter_set_list_operand(rewriter, node, "axes", axes, count);
    return true;
}

// Returns whether the target of `reshape` has the same meaning for the input `other`. A 0 in the target
// copies a size of the input.
static bool can_reuse_target(Rewriter *rewriter, Node *reshape, const AbstractValue *other) {
    OpContext context = op_make_context(rewriter->analysis, reshape);
    ExprList target;
    if (attrs_get_int(context.attrs, "allowzero", 0)) return true;
    MATCH(op_read_expr_list(&context, nullptr, 1, &target) == LIST_KNOWN);
    for (int i = 0; i < target.count; i++) {
        const Expr *copied = abstract_value_get_dim(other, i);
        bool is_never_zero = sym_equals_constant(target.items[i], -1) ||
                             sym_is_at_least_constant(context.symbols, target.items[i], 1);
        bool is_own_size = copied == target.items[i] &&
                           copied == abstract_value_get_dim(abstract_value_get_result(reshape), i);
        MATCH(is_never_zero ||
              (copied && (copied == abstract_value_get_dim(op_get_input(&context, 0), i) || is_own_size)));
    }
    return true;
}

// Non-negative axes can be merged without knowing the rank.
static bool merge_unsqueezes(Rewriter *rewriter, Node *node, Node *first) {
    OpContext inner = op_make_context(rewriter->analysis, first),
              outer = op_make_context(rewriter->analysis, node);
    IntList inner_axes, outer_axes;
    bool is_inner_axis[MAX_RANK], is_outer_axis[MAX_RANK];
    MATCH(inner.code == OP_Unsqueeze && outer.code == OP_Unsqueeze &&
          op_read_int_list(&inner, "axes", 1, &inner_axes) &&
          op_read_int_list(&outer, "axes", 1, &outer_axes));
    for (int i = 0; i < inner_axes.count + outer_axes.count; i++)
        MATCH((i < inner_axes.count ? inner_axes.items[i] : outer_axes.items[i - inner_axes.count]) >= 0);
    MATCH(op_make_axis_mask(&inner_axes, MAX_RANK, is_inner_axis) &&
          op_make_axis_mask(&outer_axes, MAX_RANK, is_outer_axis));
    int64_t axes[MAX_RANK];
    int count = 0;
    for (int axis = 0, inner_axis = 0; axis < MAX_RANK; axis++)
        if (is_outer_axis[axis] || is_inner_axis[inner_axis++]) axes[count++] = axis;
    MATCH(count == inner_axes.count + outer_axes.count);
    rewriter_replace_op_in_place(rewriter, node, OP_Unsqueeze, nullptr, VALUES(node_get_operand(first, 0)));
    rewriter_set_list_operand(rewriter, node, "axes", axes, count);
    return true;
}

static bool merge_views(Rewriter *rewriter, Node *node, Node *first) {
    Value *source = node_get_operand(first, 0);
    const AbstractValue *from = abstract_value_get(source), *to = abstract_value_get_result(node);
    int64_t target[MAX_RANK];
    if (abstract_value_has_same_shape(from, to)) return rewriter_replace_node(rewriter, node, source);
    if (node_get_opcode(node) == OP_Reshape && can_reuse_target(rewriter, node, from))
        return rewriter_replace_operand(rewriter, node, 0, source);
    MATCH(rewrite_has_single_use(first->outputs));
    if (from->rank < 0 && merge_unsqueezes(rewriter, node, first)) return true;
    if (from->rank >= 0 && to->rank >= 0 && replace_with_squeeze(rewriter, node, source)) return true;
    MATCH(rewriter_can_create_op(rewriter, OP_Reshape) &&
          simplify_compute_reshape_target(rewriter, from, to, simplify_find_inferred_axis(rewriter, node),
                                          target));
    return rewriter_replace_op_in_place(rewriter, node, OP_Reshape, nullptr,
                                        VALUES(source, rewriter_emit_ints(rewriter, node, target, to->rank)));
}

static bool fold_view_into_gather(Rewriter *rewriter, Node *node, Node *gather) {
    OpContext context = op_make_context(rewriter->analysis, gather);
    const AbstractValue *index = op_get_input(&context, 1), *to = abstract_value_get_result(node);
    int axis;
    IntList added;
    OpContext unsqueeze = op_make_context(rewriter->analysis, node);
    MATCH(rewriter_can_create_op(rewriter, OP_Gather) && unsqueeze.code == OP_Unsqueeze && index->literal &&
          index->rank == 0 && op_read_axis_or_default(&context, 0, op_get_input(&context, 0)->rank, &axis));
    MATCH(op_read_int_list(&unsqueeze, "axes", 1, &added) == LIST_KNOWN && added.count == 1 &&
          (added.items[0] == axis || added.items[0] == axis - to->rank));
    Value *list = rewriter_emit_literal(
        rewriter, node, literal_reshape(rewriter->scratch, index->literal, 1, (int64_t[]){1}));
    return rewriter_replace_op_in_place(rewriter, node, OP_Gather, gather->attrs,
                                        VALUES(node_get_operand(gather, 0), list));
}

static bool fold_view_into_reduction(Rewriter *rewriter, Node *node, Node *reduction) {
    OpContext context = op_make_context(rewriter->analysis, reduction);
    const AbstractValue *x = op_get_input(&context, 0), *to = abstract_value_get_result(node);
    bool reduced[MAX_RANK], keep = !attrs_get_int(context.attrs, "keepdims", 1);
    int rank = 0;
    MATCH(rewriter_can_create_op(rewriter, context.code) && op_read_reduced_axes(&context, x->rank, reduced));
    for (int i = 0; i < x->rank; i++)
        if (keep || !reduced[i])
            MATCH(abstract_value_get_dim(to, rank++) ==
                  (reduced[i] ? op_make_constant_dim(&context, 1) : x->dims[i]));
    MATCH(rank == to->rank);
    const Attrs *attrs = attrs_set(rewriter->graph->arena, reduction->attrs,
                                   attr_from_int(rewriter->graph->arena, "keepdims", keep));
    return rewriter_replace_op_in_place(
        rewriter, node, context.code, attrs,
        (Value *[]){node_get_operand(reduction, 0), node_get_operand(reduction, 1)},
        reduction->operand_count);
}

bool simplify_is_reduction(OpCode code) {
    return (code >= OP_ReduceL1 && code <= OP_ReduceSumSquare) || code == OP_ArgMax || code == OP_ArgMin;
}

static bool simplify_view_chain(Rewriter *rewriter, Node *node) {
    Node *first = rewriter_get_producer(rewriter, node_get_operand(node, 0));
    MATCH(first && is_view(rewriter, node));
    if (is_view(rewriter, first)) return merge_views(rewriter, node, first);
    MATCH(rewrite_has_single_use(first->outputs));
    if (node_get_opcode(first) == OP_Gather) return fold_view_into_gather(rewriter, node, first);
    return simplify_is_reduction(node_get_opcode(first)) && fold_view_into_reduction(rewriter, node, first);
}

const Rule view_chain_rule = {.name = "view-chain",
                              .ops = OPS(OP_Reshape, OP_Flatten, OP_Squeeze, OP_Unsqueeze, OP_Transpose),
                              .apply = simplify_view_chain};
