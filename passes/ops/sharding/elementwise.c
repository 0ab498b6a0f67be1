// Sharding rules of elementwise operators, and of operators that work along axes that must not be sharded.
#include "ir/schema/schema.h"
#include "ops/sharding/rules.h"

bool sharding_propagate_elementwise(ShardingQuery *query) {
    int rank = sharding_get_first_result(query)->rank,
        axis = query->spec.axis + rank - sharding_get_source_rank(query);
    for (uint32_t i = 0; i < query->context->node->operand_count; i++)
        MATCH(sharding_set_broadcast_operand(query, i, rank, axis));
    return sharding_set_output_axis(query, axis);
}

bool sharding_propagate_cast_like(ShardingQuery *query) {
    return query->source_operand == 0 && sharding_keep_axis(query);
}

// With a seed, every device would generate the same mask.
bool sharding_propagate_dropout(ShardingQuery *query) {
    const OpContext *context = query->context;
    return !(op_can_use_training_mode(context->node) && attrs_find(context->attrs, "seed")) &&
           sharding_propagate_elementwise(query);
}

// Returns whether the sharded axis differs from the node's "axis".
static bool is_sharded_on_other_axis(const ShardingQuery *query) {
    int axis;
    return op_read_axis(query->context, sharding_get_source_rank(query), &axis) && axis != query->spec.axis;
}

bool sharding_propagate_quantize(ShardingQuery *query) {
    const OpContext *context = query->context;
    MATCH(query->source_operand == 0 && !attrs_get_int(context->attrs, "block_size", 0));
    if (abstract_value_count_elements(op_get_input(context, 1)) == 1) return sharding_keep_axis(query);
    // The contrib operators declare no default for "axis", and use that of the ONNX operator.
    int64_t scale_axis = schema_get_int(OP_QuantizeLinear, NEWEST_KNOWN_OPSET, context->attrs, "axis");
    int axis;
    return op_get_input(context, 1)->rank == 1 &&
           op_normalize_axis(scale_axis, sharding_get_source_rank(query), &axis) &&
           axis != query->spec.axis && sharding_keep_axis(query);
}

// Returns whether the sharded axis precedes the node's "axis", for an operator that works on all axes from
// "axis" on.
static bool is_sharded_before_axis(const ShardingQuery *query) {
    int axis;
    return op_read_axis(query->context, sharding_get_source_rank(query), &axis) && query->spec.axis < axis;
}

bool sharding_propagate_softmax(ShardingQuery *query) {
    return (query->context->opset >= 13 ? is_sharded_on_other_axis(query) : is_sharded_before_axis(query)) &&
           sharding_keep_axis(query);
}

bool sharding_propagate_other_axes(ShardingQuery *query) {
    return query->source_operand == 0 && is_sharded_on_other_axis(query) && sharding_keep_axis(query);
}

bool sharding_propagate_cumulative(ShardingQuery *query) {
    const Expr *requested_axis = op_get_scalar_input(query->context, 1);
    int axis;
    return query->source_operand == 0 && sym_is_constant(requested_axis) &&
           op_normalize_axis(requested_axis->constant, sharding_get_source_rank(query), &axis) &&
           axis != query->spec.axis && sharding_keep_axis(query);
}

bool sharding_propagate_matrix_batch(ShardingQuery *query) {
    return query->source_operand == 0 && query->spec.axis < sharding_get_source_rank(query) - 2 &&
           sharding_keep_axis(query);
}

bool sharding_propagate_layer_norm(ShardingQuery *query) {
    return query->source_operand == 0 && is_sharded_before_axis(query) &&
           sharding_propagate_elementwise(query);
}

// In training, the statistics are those of the whole batch.
bool sharding_propagate_channel_norm(ShardingQuery *query) {
    const OpContext *context = query->context;
    return query->source_operand == 0 && query->spec.axis != 1 && context->node->output_count == 1 &&
           !attrs_get_int(context->attrs, "training_mode", 0) &&
           (query->spec.axis == 0 || context->code == OP_LRN || op_get_int_attr(context, "spatial")) &&
           sharding_keep_axis(query);
}
