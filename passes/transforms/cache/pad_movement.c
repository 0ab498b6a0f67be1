// The padding rules of operators that move or generate elements.
#include "transforms/cache/padder.h"

// Returns the only axis of `tensor` whose size depends on the position, or -1.
static int find_single_dynamic_axis(const AbstractValue *tensor) {
    int found = -1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (sym_is_constant(tensor->dims[axis])) continue;
        if (found >= 0) return -1;
        found = axis;
    }
    return found;
}

// Returns the product of the sizes from `axis` on.
static const Expr *multiply_trailing_sizes(const OpContext *context, const AbstractValue *tensor, int axis) {
    return sym_multiply_all(context->symbols, tensor->dims + axis, tensor->rank - axis);
}

// Seen as a matrix, each side of a reshape has rows that end in padding. If the rows differ, each element of
// the result is gathered from its index in the padded input.
static Value *emit_compaction(Padder *padder, Value *input, const Expr *input_row, const Expr *result_row,
                              int64_t result_count) {
    Value *index = padder_emit_iota(padder, result_count, 0);
    Value *padded_result_row =
        padder_emit_scalar(padder, DT_INT64, (double)padder_get_padded_size(padder, result_row));
    Value *row = PADDER_EMIT(padder, OP_Div, index, padded_result_row);
    Value *result_padding =
        PADDER_EMIT(padder, OP_Sub, padded_result_row, padder_emit_size(padder, result_row));
    Value *unpadded_index =
        PADDER_EMIT(padder, OP_Sub, index, PADDER_EMIT(padder, OP_Mul, row, result_padding));

    Value *row_size = padder_emit_size(padder, input_row);
    row = PADDER_EMIT(padder, OP_Div, unpadded_index,
                      PADDER_EMIT(padder, OP_Max, row_size, padder_emit_scalar(padder, DT_INT64, 1)));
    Value *padded_row_size =
        padder_emit_scalar(padder, DT_INT64, (double)padder_get_padded_size(padder, input_row));
    Value *skipped = PADDER_EMIT(padder, OP_Mul, row, PADDER_EMIT(padder, OP_Sub, padded_row_size, row_size));
    index = PADDER_EMIT(padder, OP_Add, unpadded_index, skipped);
    index =
        PADDER_EMIT(padder, OP_Min, index, padder_emit_scalar(padder, DT_INT64, (double)(result_count - 1)));
    Value *elements = PADDER_EMIT(padder, OP_Reshape, input, padder_emit_ints(padder, (int64_t[]){-1}, 1));
    return PADDER_EMIT(padder, OP_Gather, elements, index);
}

bool padder_pad_view(Padder *padder, const OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0),
                        *result = abstract_value_get(padder->node->outputs);
    int64_t shape[MAX_RANK];
    padder_get_padded_shape(padder, result, shape);
    int64_t count = literal_count_elements(result->rank, shape);
    MATCH(count > 0);
    Value *operand = node_get_operand(padder->node, 0);
    if (abstract_value_count_elements(input) < 0 || abstract_value_count_elements(result) < 0) {
        int input_axis = find_single_dynamic_axis(input), result_axis = find_single_dynamic_axis(result);
        MATCH(input_axis >= 0 && result_axis >= 0 &&
              multiply_trailing_sizes(context, input, 0) == multiply_trailing_sizes(context, result, 0));
        const Expr *input_row = multiply_trailing_sizes(context, input, input_axis),
                   *result_row = multiply_trailing_sizes(context, result, result_axis);
        MATCH(padder_is_linear(padder, input_row) && padder_is_linear(padder, result_row));
        if (input_row != result_row) operand = emit_compaction(padder, operand, input_row, result_row, count);
    }
    padder_replace_node(padder, OP_Reshape, nullptr,
                        VALUE_LIST(operand, padder_emit_ints(padder, shape, result->rank)));
    return true;
}

bool padder_pad_range(Padder *padder, const OpContext *) {
    const AbstractValue *result = abstract_value_get(padder->node->outputs);
    // A float Range accumulates rounding errors, which a product would not reproduce.
    MATCH(dtype_is_integer(result->dtype) && result->rank == 1);
    Value *indices = padder_emit_iota(padder, padder_get_padded_size(padder, result->dims[0]), 0);
    if (result->dtype != DT_INT64)
        indices = padder_emit_node(padder, OP_Cast, padder_make_int_attrs(padder, "to", result->dtype),
                                   VALUE_LIST(indices));
    Value *offsets = PADDER_EMIT(padder, OP_Mul, indices, node_get_operand(padder->node, 2));
    padder_replace_node(padder, OP_Add, nullptr, VALUE_LIST(offsets, node_get_operand(padder->node, 0)));
    return true;
}

static Value *emit_axis_slice(Padder *padder, Value *input, int axis, int64_t input_size,
                              const SliceAxis *slice) {
    int64_t size = padder_get_padded_size(padder, slice->size), start = slice->start->constant;
    if (sym_is_constant(slice->start) && slice->step == 1 && start + size <= input_size) {
        if (size == input_size) return input;
        Value *starts = padder_emit_ints(padder, &start, 1),
              *ends = padder_emit_ints(padder, (int64_t[]){start + size}, 1);
        return PADDER_EMIT(padder, OP_Slice, input, starts, ends,
                           padder_emit_ints(padder, (int64_t[]){axis}, 1));
    }
    Value *indices = padder_emit_iota(padder, size, 0);
    indices = PADDER_EMIT(padder, OP_Mul, indices, padder_emit_scalar(padder, DT_INT64, (double)slice->step));
    indices = PADDER_EMIT(padder, OP_Add, indices, padder_emit_size(padder, slice->start));
    indices =
        PADDER_EMIT(padder, OP_Min, indices, padder_emit_scalar(padder, DT_INT64, (double)(input_size - 1)));
    return padder_emit_node(padder, OP_Gather, padder_make_int_attrs(padder, "axis", axis),
                            VALUE_LIST(input, indices));
}

bool padder_pad_slice(Padder *padder, const OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0);
    SliceAxis slices[MAX_RANK];
    MATCH(op_read_slice_axes(context, slices));
    Value *value = node_get_operand(padder->node, 0);
    for (int axis = 0; axis < input->rank; axis++) {
        const SliceAxis *slice = &slices[axis];
        if (!slice->is_sliced) continue;
        MATCH(padder_is_linear(padder, slice->start) && padder_is_linear(padder, slice->size) &&
              slice->step > 0 && slice->step <= INT32_MAX);
        value =
            emit_axis_slice(padder, value, axis, padder_get_padded_size(padder, input->dims[axis]), slice);
    }
    padder_replace_node(padder, OP_Identity, nullptr, VALUE_LIST(value));
    return true;
}

// Writes the second operand behind the original elements of the first.
static void replace_by_scatter(Padder *padder, const OpContext *context, int axis) {
    Value *first = node_get_operand(padder->node, 0), *second = node_get_operand(padder->node, 1);
    const AbstractValue *update = op_get_input(context, 1);
    const Attrs *attrs = padder_make_int_attrs(padder, "axis", axis);
    int64_t shape[MAX_RANK];
    padder_get_padded_shape(padder, update, shape);
    Value *cache = hash_map_get(&padder->full_caches, HASH_KEY(first));
    bool fills_cache = cache && cache->info.type->dims[axis].size == padder->max_position + shape[axis];
    Value *target =
        fills_cache ? cache : padder_emit_node(padder, OP_Concat, attrs, VALUE_LIST(first, second));
    Value *indices = padder_emit_iota(padder, shape[axis], update->rank - axis - 1);
    indices =
        PADDER_EMIT(padder, OP_Add, indices, padder_emit_size(padder, op_get_input(context, 0)->dims[axis]));
    indices = PADDER_EMIT(padder, OP_Expand, indices, padder_emit_ints(padder, shape, update->rank));
    padder_replace_node(padder, OP_ScatterElements, attrs, VALUE_LIST(target, indices, second));
}

bool padder_pad_concat(Padder *padder, const OpContext *context) {
    const AbstractValue *result = abstract_value_get(padder->node->outputs);
    uint32_t count = padder->node->operand_count;
    int axis;
    MATCH(op_read_axis(context, result->rank, &axis));
    bool has_inner_padding = false;
    for (uint32_t i = 0; i < count; i++) {
        const AbstractValue *operand = op_get_input(context, i);
        MATCH(operand->rank == result->rank);
        for (int other = 0; other < result->rank; other++)
            MATCH(other == axis || operand->dims[other] == result->dims[other]);
        has_inner_padding |= i + 1 < count && !sym_is_constant(operand->dims[axis]);
    }
    if (!has_inner_padding) return true;
    MATCH(count == 2 && sym_is_constant(op_get_input(context, 1)->dims[axis]));
    replace_by_scatter(padder, context, axis);
    return true;
}

// A negative index counts from the original size, and an index in the padding could be out of range.
bool padder_pad_gather(Padder *padder, const OpContext *context) {
    const AbstractValue *data = op_get_input(context, 0), *indices = op_get_input(context, 1);
    bool is_nd = context->code == OP_GatherND;
    int64_t indexed_count = 1;
    int first_axis = 0;
    if (is_nd) {
        const Expr *last_size = abstract_value_get_dim(indices, -1);
        MATCH(sym_is_constant(last_size) && last_size->constant <= data->rank &&
              !op_get_int_attr(context, "batch_dims"));
        indexed_count = last_size->constant;
    } else {
        MATCH(op_read_axis(context, data->rank, &first_axis));
    }
    Value *value = node_get_operand(padder->node, 1);
    for (int axis = 0; axis < indices->rank; axis++)
        value = padder_emit_fill(padder, value, indices, axis, 0);
    if (!sym_is_constant(sym_multiply_all(context->symbols, data->dims + first_axis, (int)indexed_count))) {
        if (indices->dtype != DT_INT64)
            value = padder_emit_node(padder, OP_Cast, padder_make_int_attrs(padder, "to", DT_INT64),
                                     VALUE_LIST(value));
        Value *is_negative = PADDER_EMIT(padder, OP_Less, value, padder_emit_scalar(padder, DT_INT64, 0));
        Value *wrapped = PADDER_EMIT(
            padder, OP_Add, value, padder_emit_sizes(padder, data->dims + first_axis, is_nd, &indexed_count));
        value = PADDER_EMIT(padder, OP_Where, is_negative, wrapped, value);
    }
    node_set_operand(padder->node, 1, value);
    return true;
}
