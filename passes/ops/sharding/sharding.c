#include "ops/sharding/sharding.h"

ShardingSpec sharding_make_spec(Symbols *symbols, int axis, const Expr *size) {
    return (ShardingSpec){.axis = axis,
                          .outer = sym_make_constant(symbols, 1),
                          .units = size,
                          .block = sym_make_constant(symbols, 1)};
}

const Expr *sharding_get_axis_size(Symbols *symbols, ShardingSpec spec) {
    return sym_multiply_all(symbols, (const Expr *[]){spec.outer, spec.units, spec.block}, 3);
}

ShardingQuery sharding_make_query(const OpContext *context, int64_t device_count, size_t source_operand,
                                  ShardingSpec spec, Arena *arena) {
    size_t input_count = context->node->operand_count, port_count = input_count + context->node->output_count;
    int *axes = NEW_ARRAY(arena, int, port_count);
    for (size_t i = 0; i < port_count; i++) axes[i] = i == source_operand ? spec.axis : AXIS_REPLICATED;
    return (ShardingQuery){.context = context,
                           .device_count = device_count,
                           .source_operand = source_operand,
                           .spec = spec,
                           .input_axes = axes,
                           .output_axes = axes + input_count};
}

bool sharding_set_output_axis(ShardingQuery *query, int axis) {
    for (uint32_t i = 0; i < query->context->node->output_count; i++) query->output_axes[i] = axis;
    return true;
}

bool sharding_keep_axis(ShardingQuery *query) {
    return sharding_set_output_axis(query, query->spec.axis);
}

bool sharding_set_broadcast_operand(ShardingQuery *query, size_t operand, int rank, int axis) {
    if (!op_has_input(query->context, operand)) return true;
    int operand_rank = op_get_input(query->context, operand)->rank;
    MATCH(operand_rank >= 0 && operand_rank <= rank);
    query->input_axes[operand] = MAX(axis - (rank - operand_rank), AXIS_REPLICATED);
    return true;
}

int sharding_find_axis_list_index(const OpContext *context, size_t axes_operand, int axis) {
    IntList axes;
    if (op_read_int_list(context, "axes", axes_operand, &axes) != LIST_KNOWN) return axis;
    for (int i = 0, listed_axis; i < axes.count; i++)
        if (op_normalize_axis(axes.items[i], op_get_input(context, 0)->rank, &listed_axis) &&
            listed_axis == axis)
            return i;
    return -1;
}
