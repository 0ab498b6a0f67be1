// Sharding rules of operators that rearrange or select elements.
#include "ops/sharding/rules.h"

// Returns a / b, or nullptr unless the division is exact.
static const Expr *compute_exact_quotient(Symbols *symbols, const Expr *a, const Expr *b) {
    const Expr *quotient = a && a == b ? sym_make_constant(symbols, 1) : sym_divide(symbols, a, b);
    return quotient && sym_multiply(symbols, quotient, b) == a ? quotient : nullptr;
}

// Coarsens the units of the query's spec so that their number also divides `size`, for an axis that is split
// into several, such as 32 rows into 8 windows of 4.
static bool coarsen_units(ShardingQuery *query, const Expr *size) {
    Symbols *symbols = query->context->symbols;
    ShardingSpec *spec = &query->spec;
    const Expr *row_count = sym_multiply(symbols, spec->units, spec->block), *units = size;
    if (sym_is_constant(row_count) && sym_is_constant(size))
        units = sym_make_constant(symbols, sym_compute_gcd(row_count->constant, size->constant));
    const Expr *block = compute_exact_quotient(symbols, row_count, units);
    MATCH(block && (!sym_is_constant(units) || units->constant >= query->device_count));
    spec->units = units;
    spec->block = block;
    return true;
}

// Finds the output axis that contains the units, from the number of elements in the preceding axes.
static bool propagate_units(ShardingQuery *query) {
    Symbols *symbols = query->context->symbols;
    const AbstractValue *x = op_get_input(query->context, 0), *output = sharding_get_first_result(query);
    int input_axis = 0, output_axis = 0, axis = query->spec.axis;
    // Skipping the common prefix of the shapes keeps the products small enough to represent.
    for (;
         input_axis < axis && output_axis < output->rank && x->dims[input_axis] == output->dims[output_axis];
         output_axis++)
        input_axis++;
    const Expr *outer = sym_multiply(
        symbols, sym_multiply_all(symbols, x->dims + input_axis, axis - input_axis), query->spec.outer);
    for (const Expr *quotient; output_axis < output->rank &&
                               (quotient = compute_exact_quotient(symbols, outer, output->dims[output_axis]));
         output_axis++)
        outer = quotient;
    const Expr *row_count = output_axis < output->rank
                                ? compute_exact_quotient(symbols, output->dims[output_axis], outer)
                                : nullptr;
    MATCH(row_count &&
          (compute_exact_quotient(symbols, row_count, query->spec.units) || coarsen_units(query, row_count)));
    const Expr *units = query->spec.units;
    query->result_spec = (ShardingSpec){.axis = output_axis,
                                        .outer = outer,
                                        .units = units,
                                        .block = compute_exact_quotient(symbols, row_count, units)};
    return sharding_set_output_axis(query, output_axis);
}

bool sharding_propagate_view(ShardingQuery *query) {
    const OpContext *context = query->context;
    // Without "axes", Squeeze would also remove the axis of a shard that has one row.
    MATCH(context->code != OP_Squeeze || op_has_input(context, 1) || attrs_find(context->attrs, "axes"));
    return query->source_operand == 0 && propagate_units(query);
}

bool sharding_propagate_reshape(ShardingQuery *query) {
    const OpContext *context = query->context;
    ExprList target;
    MATCH(sharding_propagate_view(query) && op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN);
    int input_axis = query->spec.axis, output_axis = query->result_spec.axis;
    bool copies_size = input_axis < target.count && sym_equals_constant(target.items[input_axis], 0) &&
                       !attrs_get_int(context->attrs, "allowzero", 0);
    if (!copies_size && !sym_equals_constant(target.items[output_axis], -1))
        query->patches[0] = (OperandPatch){.operand = 1, .index = output_axis, .value = LOCAL_SIZE};
    return !copies_size || input_axis == output_axis;
}

bool sharding_propagate_transpose(ShardingQuery *query) {
    int perm[MAX_RANK], axis = 0;
    MATCH(op_read_transpose_perm(query->context, sharding_get_source_rank(query), perm));
    while (perm[axis] != query->spec.axis) axis++;
    return sharding_set_output_axis(query, axis);
}

bool sharding_propagate_concat(ShardingQuery *query) {
    int axis;
    return op_read_axis_or_default(query->context, INT64_MAX, sharding_get_source_rank(query), &axis) &&
           axis != query->spec.axis && sharding_propagate_elementwise(query);
}

bool sharding_propagate_expand(ShardingQuery *query) {
    const AbstractValue *x = op_get_input(query->context, 0), *output = sharding_get_first_result(query);
    MATCH(query->source_operand == 0 && output->rank >= x->rank);
    int axis = query->spec.axis + output->rank - x->rank;
    int index = axis - (output->rank - (int)abstract_value_count_elements(op_get_input(query->context, 1)));
    const Expr *size = x->dims[query->spec.axis];
    if (index >= 0) query->patches[0] = (OperandPatch){.operand = 1, .index = index, .value = 1};
    if (output->dims[axis] == size) return sharding_set_output_axis(query, axis);
    // At run time `size` is the result's, or it is 1 and every device holds that row.
    MATCH(index >= 0 && abstract_value_count_elements(op_get_input(query->context, 1)) > index);
    query->patches[0].value = LOCAL_SIZE;
    query->spec = sharding_make_spec(query->context->symbols, query->spec.axis, size);
    query->result_spec = sharding_make_spec(query->context->symbols, axis, output->dims[axis]);
    return sharding_set_output_axis(query, axis);
}

bool sharding_propagate_tile(ShardingQuery *query) {
    int axis = query->spec.axis;
    return query->source_operand == 0 &&
           abstract_value_get_dim(sharding_get_first_result(query), axis) ==
               op_get_input(query->context, 0)->dims[axis] &&
           sharding_keep_axis(query);
}

bool sharding_propagate_gather(ShardingQuery *query) {
    const OpContext *context = query->context;
    int axis, sharded_axis = query->spec.axis;
    MATCH(op_read_axis(context, op_get_input(context, 0)->rank, &axis) &&
          op_get_input(context, 1)->rank >= 0);
    if (query->source_operand == 1) return sharding_set_output_axis(query, axis + sharded_axis);
    return sharded_axis != axis &&
           sharding_set_output_axis(
               query, sharded_axis < axis ? sharded_axis : sharded_axis + op_get_input(context, 1)->rank - 1);
}

// Shards the first `count` operands. Their sizes on the axis must be equal, since indices that are shorter
// than the data cover only its start.
static bool propagate_to_first_operands(ShardingQuery *query, size_t count) {
    int axis = query->spec.axis;
    for (size_t i = 0; i < count; i++) {
        MATCH(abstract_value_get_dim(op_get_input(query->context, i), axis) ==
              abstract_value_get_dim(op_get_input(query->context, query->source_operand), axis));
        query->input_axes[i] = axis;
    }
    return sharding_keep_axis(query);
}

bool sharding_propagate_indexed_elements(ShardingQuery *query) {
    int axis;
    return op_read_axis(query->context, sharding_get_source_rank(query), &axis) && axis != query->spec.axis &&
           propagate_to_first_operands(query, query->context->node->operand_count);
}

bool sharding_propagate_gather_nd(ShardingQuery *query) {
    if (query->spec.axis < attrs_get_int(query->context->attrs, "batch_dims", 0))
        return propagate_to_first_operands(query, 2);
    return query->source_operand == 1 && query->spec.axis < sharding_get_source_rank(query) - 1 &&
           sharding_keep_axis(query);
}

bool sharding_propagate_one_hot(ShardingQuery *query) {
    int axis, sharded_axis = query->spec.axis;
    return query->source_operand == 0 &&
           op_read_axis(query->context, sharding_get_source_rank(query) + 1, &axis) &&
           sharding_set_output_axis(query, sharded_axis + (sharded_axis >= axis));
}
