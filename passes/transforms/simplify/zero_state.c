// zero-state: a recurrent layer omits an initial state of zeros, which is its default. Exporters compute that
// state from the batch size with several nodes.
#include "transforms/simplify/rules.h"

static constexpr size_t INITIAL_H_INDEX = 5;
static constexpr size_t INITIAL_C_INDEX = 6;
static constexpr int MAX_SEARCH_DEPTH = 8;

static bool has_zero_fill(Rewriter *rewriter, const Node *constant_of_shape) {
    const Literal *value = attrs_get_tensor(constant_of_shape->attrs, "value");
    if (!value) return true;
    MATCH(value->count == 1 && dtype_is_float(value->dtype));
    return element_get_double(value->dtype,
                              blob_load(&rewriter->graph->weights, value->blob, rewriter->scratch), 0) == 0;
}

// Looks through the operators that only select or repeat the elements of their first operand.
static bool is_all_zeros(Rewriter *rewriter, const Value *value) {
    for (int depth = 0; value && depth < MAX_SEARCH_DEPTH; depth++) {
        if (abstract_value_get(value)->literal) return rewriter_is_splat_constant(rewriter, value, 0);
        const Node *producer = value->node;
        MATCH(!rewriter_is_opaque(rewriter, producer));
        switch (node_get_opcode(producer)) {
        case OP_ConstantOfShape: return has_zero_fill(rewriter, producer);
        case OP_Expand:
        case OP_Gather:
        case OP_Slice:
        case OP_Split:
        case OP_Tile: break;
        default: MATCH(op_has_trait(producer, TRAIT_VIEW));
        }
        value = node_get_operand(producer, 0);
    }
    return false;
}

static bool omit_zero_state(Rewriter *rewriter, Node *node) {
    for (size_t index = INITIAL_H_INDEX; index <= INITIAL_C_INDEX; index++)
        if (is_all_zeros(rewriter, node_get_operand(node, index))) {
            Node *producer = node_get_operand(node, index)->node;
            node_set_operand(node, index, nullptr);
            rewriter_erase_replaced_if_dead(rewriter, producer, node);
            return true;
        }
    return false;
}

const Rule zero_state_rule = {
    .name = "zero-state", .ops = OPS(OP_LSTM, OP_GRU, OP_RNN), .apply = omit_zero_state};
