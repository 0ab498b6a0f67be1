// Computes the size of a node's result on the tiled axis, where its operands' sizes may differ and the
// analysis gives no computable expression for it.
#include "transforms/shard/sharder.h"

// Returns 1 if the tensor has elements and 0 if not, or nullptr if that is not computable.
static SizeExpr *build_nonempty_flag(SizeBuilder *sizes, const AbstractValue *abstract_value) {
    SizeExpr *flag = size_make_constant(sizes, 1);
    for (int axis = 0; axis < abstract_value->rank; axis++)
        flag = size_apply_operator(
            sizes, OP_Mul, flag,
            size_apply_constant(sizes, OP_Min, size_from_expr(sizes, abstract_value->dims[axis]), 1));
    return flag;
}

// ONNX Runtime takes the sizes of the first operand that has elements, or else those of the first operand.
static SizeExpr *select_concat_size(SizeBuilder *sizes, const ShardingQuery *query) {
    const OpContext *context = query->context;
    uint32_t first_operand =
        context->code == MS_QLinearConcat ? 2 : 0; // after the result's scale and zero point
    SizeExpr *selected =
        size_from_expr(sizes, abstract_value_get_dim(op_get_input(context, first_operand), query->spec.axis));
    for (uint32_t i = context->node->operand_count; i--;) {
        if (query->input_axes[i] < 0) continue;
        SizeExpr *difference = size_apply_operator(
            sizes, OP_Sub,
            size_from_expr(sizes, abstract_value_get_dim(op_get_input(context, i), query->spec.axis)),
            selected);
        selected =
            size_apply_operator(sizes, OP_Add, selected,
                                size_apply_operator(sizes, OP_Mul, difference,
                                                    build_nonempty_flag(sizes, op_get_input(context, i))));
    }
    return selected;
}

static SizeExpr *broadcast_operand_sizes(SizeBuilder *sizes, const ShardingQuery *query) {
    SizeExpr *size = size_from_expr(sizes, query->spec.units);
    for (uint32_t i = 0; i < query->context->node->operand_count; i++)
        if (query->input_axes[i] >= 0 && i != query->source_operand)
            size = size_apply_operator(
                sizes, OP_Expand, size,
                size_from_expr(
                    sizes, abstract_value_get_dim(op_get_input(query->context, i), query->input_axes[i])));
    return size;
}

const Expr *shard_compute_result_size(SizeBuilder *sizes, const ShardingQuery *query) {
    // The formula's depth grows with the operand count, and it is built recursively.
    static constexpr uint32_t MAX_OPERAND_COUNT = 64;
    if (query->context->node->operand_count > MAX_OPERAND_COUNT) return nullptr;
    SizeExpr *size = shard_is_concat(query->context) ? select_concat_size(sizes, query)
                                                     : broadcast_operand_sizes(sizes, query);
    if (!size) return nullptr;
    const Expr *symbol = sym_make_symbol(sizes->symbols, nullptr, 1);
    size_bind_symbol(sizes, symbol, size);
    return symbol;
}
