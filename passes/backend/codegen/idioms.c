#include "backend/codegen/idioms.h"

#include <math.h>

// Returns the producer of operand `index` of `node` if it has `opcode`, else nullptr.
static const Node *match_producer(const Node *node, size_t index, OpCode opcode) {
    const Value *operand = node_get_operand(node, index);
    return operand && node_get_opcode(operand->node) == opcode ? operand->node : nullptr;
}

double idiom_get_constant_operand(Arena *arena, const Node *node, size_t index) {
    const Node *constant = match_producer(node, index, OP_Const);
    if (!constant) return NAN;
    const Literal *literal = attrs_get_tensor(constant->attrs, "value");
    return element_get_double(literal->dtype, blob_load(&node->scope->graph->weights, literal->blob, arena),
                              0);
}

const Value *idiom_match_shifted_tanh(Arena *arena, const Node *node) {
    for (size_t i = 0; i < 2 && node_get_opcode(node) == OP_Add; i++) {
        const Node *tanh_node = match_producer(node, i, OP_Tanh);
        if (tanh_node && tanh_node->outputs->use_count == 1 &&
            idiom_get_constant_operand(arena, node, 1 - i) == 1)
            return node_get_operand(tanh_node, 0);
    }
    return nullptr;
}

// Returns the producer of operand 1 of `node` if it is a Reduce of `kind`, else nullptr.
static const Node *match_reduction(const Node *node, int rank, LoopReductionKind kind) {
    const Node *reduce = match_producer(node, 1, PB_Reduce);
    LoopReduction reduction;
    return reduce && loops_read_reduction(reduce, rank, &reduction, &(Error){}) && reduction.kind == kind
               ? reduce
               : nullptr;
}

bool idiom_is_softmax_exponential(const Node *node, int rank) {
    const Node *difference = node_get_opcode(node) == OP_Exp ? match_producer(node, 0, OP_Sub) : nullptr;
    const Node *maximum = difference ? match_reduction(difference, rank, LOOP_REDUCTION_MAX) : nullptr;
    return maximum && node_get_operand(maximum, 0) == node_get_operand(difference, 0);
}

bool idiom_is_normalizing_division(const Node *node, int rank) {
    MATCH(node_get_opcode(node) == OP_Div);
    const Node *sum = match_reduction(node, rank, LOOP_REDUCTION_SUM);
    return sum ? idiom_is_softmax_exponential(node_get_operand(sum, 0)->node, rank)
               : match_producer(node, 1, OP_Sqrt) != nullptr;
}

const Value *idiom_match_square(const Value *value) {
    const Node *node = value->node;
    bool is_square =
        node_get_opcode(node) == OP_Mul && node_get_operand(node, 0) == node_get_operand(node, 1);
    return is_square ? node_get_operand(node, 0) : nullptr;
}
