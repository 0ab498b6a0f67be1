// Shards a Reshape whose input and result probably have the same batch size, although the graph does not
// prove it. For example, its target may take the batch size from another input.
//
// Shards of axis 0 are contiguous ranges of elements, so a HaloExchange of the flattened tensor gives each
// device its shard of the result for any sizes. It transfers nothing at run time if the sizes are equal.
#include "transforms/shard/sharder.h"

static constexpr int64_t ALLOWZERO_OPSET = 14;

// Returns the number of elements for each index of axis 0, or nullptr if that is not computable.
static SizeExpr *count_row_elements(SizeBuilder *sizes, const AbstractValue *abstract_value) {
    SizeExpr *count = size_make_constant(sizes, 1);
    for (int axis = 1; axis < abstract_value->rank; axis++)
        count = size_apply_operator(sizes, OP_Mul, count, size_from_expr(sizes, abstract_value->dims[axis]));
    return count;
}

// The flattened input has no sizes to copy, so each entry of the target must be -1 or the result's size.
static bool has_explicit_target(const OpContext *context, const AbstractValue *result) {
    ExprList target;
    MATCH(op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN && target.count == result->rank);
    for (int axis = 1; axis < target.count; axis++)
        MATCH(sym_equals_constant(target.items[axis], -1) || target.items[axis] == result->dims[axis]);
    return true;
}

static bool can_exchange_elements(Sharder *sharder, const OpContext *context,
                                  const TensorSharding *sharding) {
    const AbstractValue *result = abstract_value_get(context->node->outputs);
    ShardingSpec spec = sharding->spec;
    MATCH(sharding->kind == SHARDING_TILED && spec.axis == 0 && sym_equals_constant(spec.outer, 1) &&
          sym_equals_constant(spec.block, 1));
    MATCH(op_get_input(context, 0)->rank > 0 && result->rank > 0 && has_explicit_target(context, result));
    return !sym_is_constant(result->dims[0]) && sym_estimate(result->dims[0]) == sym_estimate(spec.units) &&
           size_from_expr(sharder->sizes, result->dims[0]) &&
           count_row_elements(sharder->sizes, op_get_input(context, 0));
}

static Value *exchange_elements(Sharder *sharder, const OpContext *context, const TensorSharding *sharding,
                                const ShardRanges *result_ranges) {
    NodeBuilder *builder = sharder->builder;
    SizeBuilder *sizes = sharder->sizes;
    const ShardRanges *ranges = size_get_shard_ranges(sizes, sharding->spec);
    SizeExpr *row_length = count_row_elements(sizes, op_get_input(context, 0));
    SizeExpr *result_row_length =
        size_apply_operator(sizes, OP_Div, size_apply_operator(sizes, OP_Mul, ranges->total, row_length),
                            size_apply_constant(sizes, OP_Max, result_ranges->total, 1));
    Value *operands[4] = {
        BUILD(builder, OP_Reshape, nullptr, sharding->value, builder_emit_int(builder, -1))};
    operands[1] = size_emit_table(sizes, size_apply_operator(sizes, OP_Mul, ranges->bounds, row_length));
    operands[2] =
        size_emit_table(sizes, size_apply_operator(sizes, OP_Mul, result_ranges->starts, result_row_length));
    operands[3] =
        size_emit_table(sizes, size_apply_operator(sizes, OP_Mul, result_ranges->stops, result_row_length));
    return sharder_emit_collective(sharder, PB_HaloExchange,
                                   builder_add_int_attr(builder, nullptr, "axis", 0),
                                   (Values){operands, COUNT_OF(operands)}, 0);
}

bool sharder_reshape_by_exchange(Sharder *sharder, const OpContext *context) {
    Node *node = context->node;
    MATCH(context->code == OP_Reshape && context->opset >= ALLOWZERO_OPSET && op_has_input(context, 0));
    const TensorSharding *sharding = sharder_get_sharding(sharder, node_get_operand(node, 0));
    MATCH(can_exchange_elements(sharder, context, sharding));
    const AbstractValue *result = abstract_value_get(node->outputs);
    ShardingSpec spec = sharding_make_spec(context->symbols, 0, result->dims[0]);
    const ShardRanges *ranges = size_get_shard_ranges(sharder->sizes, spec);
    Value *elements = exchange_elements(sharder, context, sharding, ranges);
    Value *target = sharder_get_replicated(sharder, node_get_operand(node, 1));
    target = sharder_replace_list_element(sharder, target, result->rank, 0,
                                          size_emit_local(sharder->sizes, ranges->stored_rows));
    builder_set_input(sharder->builder, &node->inputs[0], elements);
    input_set_info(&node->inputs[0], nullptr);
    builder_set_input(sharder->builder, &node->inputs[1], target);
    node_set_attrs(node, builder_add_int_attr(sharder->builder, node->attrs, "allowzero", 1));
    sharder_mark_tiled(sharder, node->outputs, spec, node->outputs);
    sharder->sharded_node_count++;
    return true;
}
