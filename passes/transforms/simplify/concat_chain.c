// concat-chain: a Concat drops its empty inputs, absorbs the inputs of a Concat on the same axis, and uses
// the input of a Split directly where it joins all outputs of that Split in order.
#include "transforms/simplify/rules.h"

// Absorbing a long Concat repeatedly would take quadratic time.
static constexpr int MAX_ABSORBED_OPERANDS = 64;

static bool has_axis(Rewriter *rewriter, Node *node, int rank, int axis) {
    OpContext context = op_make_context(rewriter->analysis, node);
    int node_axis;
    return op_read_axis_or_default(&context, 0, rank, &node_axis) && node_axis == axis;
}

static bool is_rejoined_split(Rewriter *rewriter, const Node *concat, uint32_t from, int axis) {
    Node *split = rewriter_match_producer(rewriter, node_get_operand(concat, from), OP_Split);
    MATCH(split && has_axis(rewriter, split, abstract_value_get_result(concat)->rank, axis));
    for (uint32_t i = 0; i < split->output_count; i++)
        MATCH(node_get_operand(concat, from + i) == &split->outputs[i]);
    return true;
}

// If all inputs are empty, the result has the other sizes of the first, which must then stay the same.
static bool can_drop_input(const Node *concat, uint32_t index, int axis) {
    const AbstractValue *input = abstract_value_get(node_get_operand(concat, index)),
                        *result = abstract_value_get_result(concat);
    MATCH(sym_equals_constant(abstract_value_get_dim(input, axis), 0));
    const AbstractValue *next = abstract_value_get(node_get_operand(concat, index + 1));
    for (int i = 0; i < result->rank && !index; i++)
        MATCH(i == axis || abstract_value_get_dim(next, i) == result->dims[i]);
    return true;
}

static bool simplify_concat(Rewriter *rewriter, Node *node) {
    OpContext context = op_make_context(rewriter->analysis, node);
    Values operands = {};
    int rank = abstract_value_get_result(node)->rank, axis;
    bool changed = false;
    MATCH(op_read_axis_or_default(&context, INT64_MAX, rank, &axis));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        Node *inner = rewriter_match_single_use_producer(rewriter, operand, OP_Concat);
        if (can_drop_input(node, i, axis)) {
            changed = true;
        } else if (inner && inner->operand_count <= MAX_ABSORBED_OPERANDS &&
                   has_axis(rewriter, inner, rank, axis)) {
            for (uint32_t j = 0; j < inner->operand_count; j++)
                PUSH(rewriter->scratch, operands, node_get_operand(inner, j));
            changed = true;
        } else if (is_rejoined_split(rewriter, node, i, axis)) {
            PUSH(rewriter->scratch, operands, node_get_operand(operand->node, 0));
            i += operand->node->output_count - 1;
            changed = true;
        } else {
            PUSH(rewriter->scratch, operands, operand);
        }
    }
    return changed && operands.count &&
           rewriter_replace_op_in_place(rewriter, node, OP_Concat, node->attrs, operands.items,
                                        operands.count);
}

const Rule concat_chain_rule = {
    .name = "concat-chain", .created_ops = OPS(OP_Concat), .ops = OPS(OP_Concat), .apply = simplify_concat};
