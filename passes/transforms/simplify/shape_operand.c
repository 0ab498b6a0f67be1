// shape-operand: replaces a shape operand that is computed at run time by a constant, where the operator has
// an equivalent special value: 0 and -1 for Reshape, 1 for Expand, INT64_MAX for the end of a Slice.
#include "transforms/simplify/rules.h"

int simplify_find_inferred_axis(Rewriter *rewriter, Node *reshape) {
    OpContext context = op_make_context(rewriter->analysis, reshape);
    ExprList target;
    if (context.code != OP_Reshape || op_read_expr_list(&context, nullptr, 1, &target) != LIST_KNOWN)
        return -1;
    for (int i = 0; i < target.count; i++)
        if (sym_equals_constant(target.items[i], -1)) return i;
    return -1;
}

bool simplify_compute_reshape_target(Rewriter *rewriter, const AbstractValue *from, const AbstractValue *to,
                                     int free_axis, int64_t *target) {
    int inferred = -1;
    bool others_positive = true;
    for (int i = 0; i < to->rank; i++) {
        const Expr *size = to->dims[i];
        if (sym_is_constant(size) && size->constant > 0) {
            target[i] = size->constant;
        } else if (size == abstract_value_get_dim(from, i)) {
            target[i] = 0;
            others_positive &= sym_is_at_least_constant(rewriter->analysis->symbols, size, 1);
        } else {
            MATCH(inferred < 0);
            target[inferred = i] = -1;
        }
    }
    // A -1 fails if another size is 0, as with an empty batch. That is acceptable if the old target had -1 on
    // the same axis.
    return to->rank >= 0 && (inferred < 0 || others_positive || inferred == free_axis);
}

static bool fold_reshape_target(Rewriter *rewriter, Node *node, const OpContext *context) {
    int64_t target[MAX_RANK];
    MATCH(simplify_compute_reshape_target(rewriter, op_get_input(context, 0), abstract_value_get_result(node),
                                          simplify_find_inferred_axis(rewriter, node), target));
    node_set_attrs(node, attrs_remove(rewriter->graph->arena, node->attrs, "allowzero"));
    return rewriter_replace_operand(
        rewriter, node, 1, rewriter_emit_ints(rewriter, node, target, abstract_value_get_result(node)->rank));
}

static bool fold_expand_target(Rewriter *rewriter, Node *node, const OpContext *context) {
    ExprList target;
    int64_t sizes[COUNT_OF(target.items)];
    MATCH(op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN);
    for (int i = 0; i < target.count; i++) {
        MATCH(target.items[i] &&
              (sym_is_constant(target.items[i]) ||
               target.items[i] == abstract_value_get_dim(op_get_input(context, 0), i - target.count)));
        sizes[i] = sym_is_constant(target.items[i]) ? target.items[i]->constant : 1;
    }
    return rewriter_replace_operand(rewriter, node, 1,
                                    rewriter_emit_ints(rewriter, node, sizes, target.count));
}

static bool fold_slice_ends(Rewriter *rewriter, Node *node, const OpContext *context) {
    ExprList ends;
    IntList axes, steps;
    int64_t constant_ends[COUNT_OF(ends.items)];
    ListState has_axes = op_read_int_list(context, nullptr, 3, &axes);
    MATCH(op_get_input(context, 2)->dtype == DT_INT64 && has_axes &&
          op_read_int_list(context, nullptr, 4, &steps) &&
          op_read_expr_list(context, nullptr, 2, &ends) == LIST_KNOWN);
    MATCH((has_axes == LIST_ABSENT || axes.count == ends.count) &&
          (!steps.count || steps.count == ends.count));
    for (int i = 0; i < ends.count; i++) {
        const Expr *size =
            abstract_value_get_dim(op_get_input(context, 0), has_axes == LIST_KNOWN ? axes.items[i] : i);
        MATCH(sym_is_constant(ends.items[i]) || ((!steps.count || steps.items[i] > 0) &&
                                                 sym_is_at_least(context->symbols, ends.items[i], size)));
        constant_ends[i] = sym_is_constant(ends.items[i]) ? ends.items[i]->constant : INT64_MAX;
    }
    return rewriter_replace_operand(rewriter, node, 2,
                                    rewriter_emit_ints(rewriter, node, constant_ends, ends.count));
}

static bool fold_shape_operand(Rewriter *rewriter, Node *node) {
    OpContext context = op_make_context(rewriter->analysis, node);
    const Value *operand = node_get_operand(node, context.code == OP_Slice ? 2 : 1);
    MATCH(operand && !abstract_value_get(operand)->literal && !rewriter_is_opaque(rewriter, operand->node));
    if (context.code == OP_Reshape) return fold_reshape_target(rewriter, node, &context);
    return context.code == OP_Expand ? fold_expand_target(rewriter, node, &context)
                                     : fold_slice_ends(rewriter, node, &context);
}

const Rule shape_operand_rule = {
    .name = "shape-operand", .ops = OPS(OP_Reshape, OP_Expand, OP_Slice), .apply = fold_shape_operand};
