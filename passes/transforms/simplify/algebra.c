// Algebraic identities that hold for every value, NaN included.
#include "rewrite/pattern.h"
#include "transforms/simplify/rules.h"
#include "transforms/simplify/runtime_patterns.h"

#include <math.h>

static bool swap_branches(Rewriter *rewriter, Node *node, Value *condition) {
    Scope *bodies[] = {node_find_body(node, "then_branch"), node_find_body(node, "else_branch")};
    MATCH(bodies[0] && bodies[1] && !node->attrs);
    for (int i = 0; i < 2; i++) {
        ScopeInfo *info = CLONE(rewriter->graph->arena, bodies[i]->info, 1);
        info->attribute_name = i ? "then_branch" : "else_branch";
        scope_set_info(bodies[i], info);
        scope_set_owner(bodies[i], node);
    }
    return rewriter_replace_operand(rewriter, node, 0, condition);
}

// clang-format off
static const char negations[] = RULES([
    {"match": [{"name": "n", "op": "Neg", "inputs": ["x"]}, {"name": "y", "op": "Neg", "inputs": ["n"]}],
     "where": {"n": {"shared": true}},
     "replace": {"name": "y", "op": "Identity", "inputs": ["x"]}},
    {"match": [{"name": "n", "op": "Not", "inputs": ["x"]}, {"name": "y", "op": "Not", "inputs": ["n"]}],
     "where": {"n": {"shared": true}},
     "replace": {"name": "y", "op": "Identity", "inputs": ["x"]}},
    {"match": [{"name": "n", "op": "Not", "inputs": ["c"]}, {"name": "y", "op": "Where", "inputs": ["n", "a", "b"]}],
     "where": {"n": {"shared": true}},
     "replace": {"name": "y", "op": "Where", "inputs": ["c", "b", "a"]}}]);
// clang-format on

// negation: two consecutive negations cancel, and a Where or If on a negated condition swaps its
// alternatives.
static bool drop_negation(Rewriter *rewriter, Node *node) {
    const Node *negation = rewriter_match_producer(rewriter, node_get_operand(node, 0),
                                                   node_get_opcode(node) == OP_Neg ? OP_Neg : OP_Not);
    MATCH(negation);
    return node_get_opcode(node) == OP_If ? swap_branches(rewriter, node, node_get_operand(negation, 0))
                                          : pattern_apply_json_rules(rewriter, node, negations);
}

const Rule negation_rule = {
    .name = "negation", .ops = OPS(OP_Neg, OP_Not, OP_Where, OP_If), .apply = drop_negation};

static bool is_shape_preserved_with(Rewriter *rewriter, Node *node, uint32_t index,
                                    const AbstractValue *unexpanded) {
    OpContext context = op_make_context(rewriter->analysis, node);
    const AbstractValue *result = abstract_value_get_result(node);
    const Expr *dims[MAX_RANK];
    int rank = 0;
    for (int i = 0; i < result->rank; i++) dims[i] = op_make_constant_dim(&context, 1);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const AbstractValue *operand = i == index ? unexpanded : op_get_input(&context, i);
        MATCH(operand->rank >= 0);
        rank = MAX(rank, operand->rank);
        op_broadcast_dims(&context, dims, result->rank, operand->dims, operand->rank);
    }
    return abstract_value_has_same_shape(&(AbstractValue){.rank = rank, .dims = dims}, result);
}

// implicit-broadcast: an Expand is dropped before an operator that would broadcast to the same shape anyway.
static bool drop_expand(Rewriter *rewriter, Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Node *expand = rewriter_match_producer(rewriter, node_get_operand(node, i), OP_Expand);
        if (expand &&
            is_shape_preserved_with(rewriter, node, i, abstract_value_get(node_get_operand(expand, 0))))
            return rewriter_replace_operand(rewriter, node, i, node_get_operand(expand, 0));
    }
    return false;
}

const Rule implicit_broadcast_rule = {.name = "implicit-broadcast",
                                      .ops = OPS(OP_Add, OP_Sub, OP_Mul, OP_Div, OP_And, OP_Or, OP_Equal,
                                                 OP_Less, OP_Greater, OP_LessOrEqual, OP_GreaterOrEqual,
                                                 OP_Where),
                                      .apply = drop_expand};

// Matches x*c, c*x or x/c, for a float32 scalar c of moderate magnitude.
static bool match_scaling(Rewriter *rewriter, const Node *node, Value **x, double *factor) {
    MATCH(node && (node_get_opcode(node) == OP_Mul || node_get_opcode(node) == OP_Div) &&
          abstract_value_get_result(node)->dtype == DT_FLOAT32);
    int constant_index = rewrite_find_constant_operand(node);
    MATCH(constant_index >= (node_get_opcode(node) == OP_Div) &&
          abstract_value_get_scalar(rewriter->analysis,
                                    abstract_value_get(node_get_operand(node, (size_t)constant_index)),
                                    factor));
    *x = node_get_operand(node, !constant_index);
    if (node_get_opcode(node) == OP_Div) *factor = 1 / *factor;
    // The limits keep the product of two factors a normal float32.
    return abstract_value_get(node_get_operand(node, (size_t)constant_index))->rank <=
               MAX(abstract_value_get(*x)->rank, 0) &&
           fabs(*factor) < 1e6 && fabs(*factor) > 1e-6;
}

static bool is_power_of_two(double factor) {
    return fabs(frexp(factor, &(int){})) == 0.5;
}

// Returns whether x*inner overflows or underflows only where x*inner*outer does. A subnormal x*inner is
// rounded coarsely, so `outer` may magnify it only if it is exact.
static bool is_range_preserved(double inner, double outer) {
    if (fabs(inner) == 1 || fabs(outer) == 1) return true;
    return fabs(inner) < 1 ? fabs(outer) < 1 : fabs(outer) > 1 && is_power_of_two(inner);
}

// scale-chain: merges two scalings where the rounding is unchanged: one is by a power of two, and the other
// is a multiplication or also by a power of two.
static bool merge_scales(Rewriter *rewriter, Node *node) {
    Value *scaled, *x;
    double outer, inner;
    MATCH(match_scaling(rewriter, node, &scaled, &outer) && rewrite_has_single_use(scaled) &&
          match_scaling(rewriter, rewriter_get_producer(rewriter, scaled), &x, &inner));
    MATCH((is_power_of_two(inner) || is_power_of_two(outer)) && is_range_preserved(inner, outer) &&
          !runtime_patterns_contains_node(rewriter, scaled->node));
    MATCH((is_power_of_two(inner) || node_get_opcode(scaled->node) == OP_Mul) &&
          (is_power_of_two(outer) || node_get_opcode(node) == OP_Mul));
    return rewriter_replace_op_in_place(
        rewriter, node, OP_Mul, nullptr,
        VALUES(x, rewriter_emit_constant(rewriter, node, DT_FLOAT32, 0, nullptr,
                                         &(float){(float)(inner * outer)})));
}

const Rule scale_chain_rule = {
    .name = "scale-chain", .created_ops = OPS(OP_Mul), .ops = OPS(OP_Mul, OP_Div), .apply = merge_scales};
