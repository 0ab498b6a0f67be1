// Rewrites the operators that need the shape or the value range of an unsharded tensor, but not its elements.
#include "transforms/shard/sharder.h"

static void replace_with_identity(Sharder *sharder, Node *node, Value *value) {
    node_set_op(node, graph_get_known_op(sharder->graph, OP_Identity));
    node_set_attrs(node, nullptr);
    builder_set_input(sharder->builder, node->inputs, value);
}

static bool rewrite_shape_query(Sharder *sharder, const OpContext *context, const TensorSharding *sharding) {
    NodeBuilder *builder = sharder->builder;
    Node *node = context->node;
    int rank = op_get_input(context, 0)->rank, start = 0, end = rank, axis = sharding->spec.axis;
    MATCH(rank >= 0);
    if (context->code == OP_Shape) op_read_shape_range(context, rank, &start, &end);
    sharder_mark_replicated(sharder, node->outputs, true);
    if (sharding->kind == SHARDING_PARTIAL || axis < start || axis >= end) {
        builder_set_input(builder, node->inputs, sharding->value);
        return true;
    }
    Value *size = size_emit_local(
        sharder->sizes,
        size_from_expr(sharder->sizes, sharding_get_axis_size(context->symbols, sharding->spec)));
    if (end - start > 1) {
        const Attrs *range =
            end - start == rank
                ? nullptr
                : builder_add_int_attr(builder, builder_add_int_attr(builder, nullptr, "start", start), "end",
                                       end);
        size = sharder_replace_list_element(sharder, BUILD(builder, OP_Shape, range, sharding->value),
                                            end - start, axis - start, size);
    }
    if (context->code == OP_Size)
        size = BUILD(builder, OP_ReduceProd, builder_add_int_attr(builder, nullptr, "keepdims", 0), size);
    replace_with_identity(sharder, node, size);
    return true;
}

static Value *emit_global_extremum(Sharder *sharder, Value *shard, OpCode opcode) {
    NodeBuilder *builder = sharder->builder;
    // The range always includes 0, which also replaces the infinity that an empty shard reduces to.
    Value *local = BUILD(builder, opcode == OP_ReduceMax ? OP_Max : OP_Min, nullptr,
                         BUILD(builder, opcode, nullptr, shard), builder_emit_scalar(builder, DT_FLOAT32, 0));
    Value *global = sharder_emit_all_reduce(
        sharder, local, opcode == OP_ReduceMax ? REDUCTION_MAX : REDUCTION_MIN, sizeof(float));
    return BUILD(builder, OP_Reshape, nullptr, global, builder_emit_int(builder, 1));
}

// The scale and the zero point depend only on the global minimum and maximum, which become the node's input.
static bool quantize_with_global_range(Sharder *sharder, const OpContext *context,
                                       const TensorSharding *sharding) {
    NodeBuilder *builder = sharder->builder;
    Node *node = context->node;
    MATCH(sharding->kind == SHARDING_TILED && node->output_count == 3);
    for (uint32_t i = 0; i < node->output_count; i++) MATCH(node->outputs[i].name->size);
    sharder_count_flops(sharder, context, 1 / (double)sharder->device_count);
    Value *minimum = emit_global_extremum(sharder, sharding->value, OP_ReduceMin);
    Value *maximum = emit_global_extremum(sharder, sharding->value, OP_ReduceMax);
    builder_set_input(
        builder, node->inputs,
        BUILD(builder, OP_Concat, builder_add_int_attr(builder, nullptr, "axis", 0), minimum, maximum));
    sharder_mark_tiled(
        sharder, node->outputs, sharding->spec,
        BUILD(builder, OP_QuantizeLinear, nullptr, sharding->value, &node->outputs[1], &node->outputs[2]));
    value_set_info(node->outputs, (ValueInfo){});
    sharder_mark_replicated(sharder, &node->outputs[1], false);
    sharder_mark_replicated(sharder, &node->outputs[2], false);
    return true;
}

bool sharder_handle_global_query(Sharder *sharder, const OpContext *context) {
    bool is_shape_query = context->code == OP_Shape || context->code == OP_Size;
    MATCH((is_shape_query || context->code == OP_DynamicQuantizeLinear) && op_get_info(context->node)->infer);
    const TensorSharding *sharding = sharder_get_sharding(sharder, node_get_operand(context->node, 0));
    return sharding->kind != SHARDING_REPLICATED &&
           (is_shape_query ? rewrite_shape_query : quantize_with_global_range)(sharder, context, sharding);
}
