// Decompositions of the operators that move, select or generate elements.
#include "transforms/decompose/emitter.h"

#include <math.h>

// A Tile with more repetitions would become too long a Concat.
static constexpr int64_t MAX_CONCAT_OPERANDS = 256;

static Value *emit_split(Emitter *emitter) {
    int axis;
    REQUIRE(emitter, emitter->rank >= 0 && op_read_axis(&emitter->context, emitter->rank, &axis),
            "the rank of its operand is unknown");
    uint32_t count = emitter->node->output_count;
    const Attr *listed = attrs_find_list(emitter->node->attrs, "split", ATTR_INT);
    Value *sizes =
        listed ? emitter_add_ints(emitter, listed->ints, listed->count) : emitter_get_operand(emitter, 1);
    Value *equal_size = nullptr, *start = emitter_add_ints(emitter, INTS(0));
    if (!sizes) {
        // The size is rounded up, and Slice clamps the last part.
        equal_size =
            emitter_apply_scalar(emitter, OP_Add, emitter_add_size(emitter, emitter->input, axis), count - 1);
        equal_size = emitter_apply_scalar(emitter, OP_Div, equal_size, count);
    }
    for (uint32_t i = 0; i < count; i++) {
        cancellation_check();
        int64_t static_size = emitter_get_static_size(&emitter->node->outputs[i], axis);
        Value *size = static_size >= 0 ? emitter_add_ints(emitter, &static_size, 1)
                      : sizes          ? emitter_slice(emitter, sizes, 0, i, i + 1)
                                       : equal_size;
        Value *end = i ? EMIT(emitter, Add, start, size) : size;
        if (emitter_is_output_used(emitter, i))
            emitter->results[i] = emitter_slice_dynamic(emitter, emitter->input, axis, start, end);
        start = end;
    }
    return emitter->results[0];
}

// Flatten, Squeeze and Unsqueeze. A Reshape copies a size of 0 from its operand, and infers one of -1.
static Value *emit_view_by_reshape(Emitter *emitter) {
    const AbstractValue *input = abstract_value_get(emitter->input),
                        *result = abstract_value_get_result(emitter->node);
    REQUIRE(emitter, input->rank >= 0 && result->rank >= 0, "the rank of its operand or result is unknown");
    int64_t sizes[MAX_RANK];
    int inferred_count = 0, copied_count = 0;
    for (int axis = 0; axis < result->rank; axis++) {
        sizes[axis] = emitter_get_static_size(emitter->node->outputs, axis);
        if (sizes[axis] > 0) continue;
        sizes[axis] = axis < input->rank && input->dims[axis] == result->dims[axis] ? 0 : -1;
        *(sizes[axis] ? &inferred_count : &copied_count) += 1;
    }
    // -1 cannot be inferred beside a size that may be 0.
    REQUIRE(emitter, !inferred_count || (inferred_count == 1 && !copied_count),
            "its result has several dynamic sizes that move");
    return emitter_reshape(emitter, emitter->input, sizes, (size_t)result->rank);
}

static Value *emit_trilu(Emitter *emitter) {
    Value *x = emitter->input, *diagonal = emitter_get_operand(emitter, 1);
    Value *rows = emitter_unsqueeze(emitter, emitter_add_indices(emitter, x, -2), INTS(1));
    rows = emitter_apply_optional(emitter, OP_Add, rows, diagonal);
    OpCode comparison = op_get_int_attr(&emitter->context, "upper") ? OP_Less : OP_Greater;
    Value *is_zeroed =
        emitter_add_node(emitter, comparison, nullptr, VALUES(emitter_add_indices(emitter, x, -1), rows));
    if (emitter->dtype == DT_BOOL) return EMIT(emitter, And, EMIT(emitter, Not, is_zeroed), x);
    return EMIT(emitter, Where, is_zeroed, emitter_add_scalar(emitter, x, 0), x);
}

// Each position along the axis selects its entry of the update, or keeps that of the cache.
static Value *emit_tensor_scatter(Emitter *emitter) {
    int axis, rank = emitter->rank;
    REQUIRE(emitter, rank >= 2 && op_read_axis(&emitter->context, rank, &axis) && axis > 0,
            "the rank of its cache is unknown");
    Value *cache = emitter->input, *update = emitter_get_operand(emitter, 1),
          *starts = emitter_get_operand(emitter, 2);
    int64_t other_axes[MAX_RANK];
    for (int i = 0; i < rank - 1; i++) other_axes[i] = i + (i >= axis);
    Value *offsets =
        emitter_unsqueeze(emitter, emitter_add_indices(emitter, cache, axis), other_axes, (size_t)rank - 1);
    for (int i = 0; i < rank - 1; i++) other_axes[i] = i + 1;
    if (starts)
        offsets =
            EMIT(emitter, Sub, offsets, emitter_unsqueeze(emitter, starts, other_axes, (size_t)rank - 1));
    if (string_equal(op_get_string_attr(&emitter->context, "mode"), "circular"))
        offsets = EMIT(emitter, Mod, offsets, emitter_add_size(emitter, cache, axis));
    if (emitter_get_static_size(update, axis) == 1)
        return EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Equal, offsets, 0), update, cache);
    Value *is_updated = EMIT(emitter, And, emitter_apply_scalar(emitter, OP_Greater, offsets, -1),
                             EMIT(emitter, Less, offsets, emitter_add_size(emitter, update, axis)));
    Value *indices = EMIT(emitter, Where, is_updated, offsets, emitter_add_scalar(emitter, offsets, 0));
    indices = EMIT(emitter, Expand, indices, EMIT(emitter, Shape, cache));
    Value *selected = emitter_add_node(
        emitter, OP_GatherElements, emitter_set_int(emitter, nullptr, "axis", axis), VALUES(update, indices));
    return EMIT(emitter, Where, is_updated, selected, cache);
}

// DepthToSpace and SpaceToDepth.
static Value *emit_block_rearrangement(Emitter *emitter) {
    int64_t block = op_get_int_attr(&emitter->context, "blocksize");
    bool is_to_space = emitter->context.code == OP_DepthToSpace;
    const Value *deep = is_to_space ? emitter->input : emitter->node->outputs;
    int64_t depth = emitter_get_static_size(deep, 1), height = emitter_get_static_size(deep, 2),
            width = emitter_get_static_size(deep, 3);
    REQUIRE(emitter,
            emitter->rank == 4 && depth > 0 && height > 0 && width > 0 && block > 0 &&
                block <= depth / block && MAX(height, width) <= INT32_MAX,
            "its channels, height or width are not static");
    int64_t channels = depth / block / block;
    Value *x = emitter->input;
    if (!is_to_space) {
        x = emitter_reshape(emitter, x, INTS(0, channels, height, block, width, block));
        return emitter_reshape(emitter, emitter_transpose(emitter, x, INTS(0, 3, 5, 1, 2, 4)),
                               INTS(0, depth, height, width));
    }
    if (string_equal(op_get_string_attr(&emitter->context, "mode"), "CRD"))
        x = emitter_transpose(emitter,
                              emitter_reshape(emitter, x, INTS(0, channels, block, block, height, width)),
                              INTS(0, 1, 4, 2, 5, 3));
    else
        x = emitter_transpose(emitter,
                              emitter_reshape(emitter, x, INTS(0, block, block, channels, height, width)),
                              INTS(0, 3, 4, 1, 5, 2));
    return emitter_reshape(emitter, x, INTS(0, channels, height * block, width * block));
}

static Value *emit_repetitions(Emitter *emitter, Value *value, int axis, int64_t count) {
    REQUIRE(emitter, count > 0 && count <= MAX_CONCAT_OPERANDS,
            "a number of repetitions is unknown, 0 or too large");
    Value *operands[MAX_CONCAT_OPERANDS];
    for (int64_t i = 0; i < count; i++) operands[i] = value;
    return emitter_concat(emitter, axis, operands, (size_t)count);
}

static Value *emit_tile(Emitter *emitter) {
    IntList repeats;
    REQUIRE(emitter, op_read_int_list(&emitter->context, nullptr, 1, &repeats) == LIST_KNOWN,
            "its repeats are not constant");
    Value *result = emitter->input;
    for (int axis = 0; axis < repeats.count; axis++)
        result = emit_repetitions(emitter, result, axis, repeats.items[axis]);
    return result;
}

// Fills `repeats` with the factor by which an Expand grows each axis, and returns the operand at the result's
// rank.
static Value *read_expansion(Emitter *emitter, int64_t *repeats) {
    const AbstractValue *input = abstract_value_get(emitter->input),
                        *result = abstract_value_get_result(emitter->node);
    REQUIRE(emitter, input->rank >= 0 && result->rank >= input->rank,
            "the rank of its operand or result is unknown");
    int added_rank = result->rank - input->rank;
    int64_t added_axes[MAX_RANK];
    for (int axis = 0; axis < result->rank; axis++) {
        const Expr *size =
            axis < added_rank ? op_make_constant_dim(&emitter->context, 1) : input->dims[axis - added_rank];
        added_axes[axis] = axis;
        repeats[axis] =
            size == result->dims[axis] ? 1 : emitter_get_static_size(emitter->node->outputs, axis);
        REQUIRE(emitter, size == result->dims[axis] || (repeats[axis] > 0 && sym_equals_constant(size, 1)),
                "it expands to a dynamic size");
    }
    return emitter_unsqueeze(emitter, emitter->input, added_axes, (size_t)added_rank);
}

static Value *emit_expand_by_tile(Emitter *emitter) {
    int64_t repeats[MAX_RANK];
    Value *x = read_expansion(emitter, repeats);
    if (!x || abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get_result(emitter->node)))
        return x;
    return EMIT(emitter, Tile, x,
                emitter_add_ints(emitter, repeats, (size_t)abstract_value_get_result(emitter->node)->rank));
}

static Value *emit_expand_by_broadcast(Emitter *emitter) {
    int64_t repeats[MAX_RANK];
    Value *x = read_expansion(emitter, repeats);
    if (!x) return nullptr;
    Value *ones = emitter_add_splat(emitter, emitter->dtype, abstract_value_get_result(emitter->node)->rank,
                                    repeats, 1);
    return emitter_add_node(emitter, emitter->dtype == DT_BOOL ? OP_And : OP_Mul, nullptr, VALUES(x, ones));
}

static Value *emit_constant_of_shape(Emitter *emitter) {
    const Literal *fill = attrs_get_tensor(emitter->node->attrs, "value");
    REQUIRE(emitter, !fill || fill->count == 1, "its value has several elements");
    Value *scalar = fill ? emitter_add_literal(emitter, literal_reshape(emitter->arena, fill, 0, fill->dims))
                         : emitter_add_splat(emitter, DT_FLOAT32, 0, &(int64_t){}, 0);
    return EMIT(emitter, Expand, scalar, emitter->input);
}

static Value *emit_gather_by_slice(Emitter *emitter) {
    const AbstractValue *indices = op_get_input(&emitter->context, 1);
    const Literal *literal = indices->literal;
    REQUIRE(emitter,
            literal && dtype_is_integer(literal->dtype) && literal->rank <= 1 && literal->count > 0 &&
                literal->count <= MAX_CONCAT_OPERANDS,
            "its indices are not a short constant");
    int axis;
    REQUIRE(emitter, emitter->rank >= 0 && op_read_axis(&emitter->context, emitter->rank, &axis),
            "the rank of its operand is unknown");
    const void *data = abstract_value_load_data(emitter->context.analysis, indices, emitter->arena);
    Value *slices[MAX_CONCAT_OPERANDS];
    for (int64_t i = 0; i < literal->count; i++) {
        int64_t index = element_get_integer(literal->dtype, data, i);
        REQUIRE(emitter, index <= INT32_MAX, "an index is out of range");
        bool is_repeated = i && index == element_get_integer(literal->dtype, data, i - 1);
        slices[i] = is_repeated ? slices[i - 1]
                                : emitter_slice(emitter, emitter->input, axis, index,
                                                index == -1 ? INT64_MAX : index + 1);
    }
    Value *result = emitter_concat(emitter, axis, slices, (size_t)literal->count);
    return literal->rank ? result : emitter_squeeze(emitter, result, INTS(axis));
}

// Merges the indexed axes into one, and each tuple of indices into an index of that axis.
static Value *emit_gather_nd(Emitter *emitter) {
    Value *tuples = emitter_get_operand(emitter, 1), *flat_indices = nullptr;
    int64_t length = emitter_get_static_size(tuples, -1), sizes[MAX_RANK];
    REQUIRE(emitter,
            !op_get_int_attr(&emitter->context, "batch_dims") && length > 0 && length <= emitter->rank &&
                abstract_value_get_static_sizes(abstract_value_get(emitter->input), sizes) &&
                abstract_value_count_elements(abstract_value_get(emitter->input)) > 0,
            "it has batch axes, or the shape of its data is not static");
    for (int axis = 0; axis < length; axis++) {
        Value *index = emitter_slice(emitter, tuples, -1, axis, axis + 1);
        double size = (double)sizes[axis];
        // A negative index on the first axis gives a negative flat index, which Gather wraps correctly.
        if (axis)
            index = EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Less, index, 0),
                         emitter_apply_scalar(emitter, OP_Add, index, size), index);
        flat_indices =
            axis ? EMIT(emitter, Add, emitter_apply_scalar(emitter, OP_Mul, flat_indices, size), index)
                 : index;
    }
    sizes[length - 1] = -1;
    Value *rows =
        emitter_reshape(emitter, emitter->input, sizes + length - 1, (size_t)(emitter->rank - length + 1));
    return emitter_gather(emitter, rows, 0, emitter_squeeze(emitter, flat_indices, INTS(-1)));
}

static Value *emit_slice_by_gather(Emitter *emitter) {
    constexpr int64_t MAX_INDICES = 1 << 16;
    SliceAxis slices[MAX_RANK];
    REQUIRE(emitter, emitter->rank >= 0 && op_read_slice_axes(&emitter->context, slices),
            "its bounds are unknown");
    Value *result = emitter->input;
    for (int axis = 0; axis < emitter->rank; axis++) {
        const SliceAxis *slice = &slices[axis];
        if (!slice->is_sliced) continue;
        REQUIRE(emitter,
                sym_is_constant(slice->start) && sym_is_constant(slice->size) && slice->size->constant >= 0 &&
                    slice->size->constant <= MAX_INDICES,
                "its bounds are not static");
        int64_t *indices = NEW_ARRAY(emitter->arena, int64_t, slice->size->constant + 1);
        for (int64_t i = 0; i < slice->size->constant; i++)
            indices[i] = slice->start->constant + i * slice->step;
        result = emitter_gather(emitter, result, axis,
                                emitter_add_ints(emitter, indices, (size_t)slice->size->constant));
    }
    return result;
}

// Returns `fill` in the shape of `like`, but with `size` elements along `axis`.
static Value *emit_padding(Emitter *emitter, Value *like, Value *fill, int axis, int64_t size) {
    Value *sizes[MAX_RANK];
    for (int i = 0; i < emitter->rank; i++)
        sizes[i] = i == axis ? emitter_add_ints(emitter, &size, 1) : emitter_add_size(emitter, like, i);
    return EMIT(emitter, Expand, fill, emitter_concat(emitter, 0, sizes, (size_t)emitter->rank));
}

static Value *emit_pad(Emitter *emitter) {
    ExprList pads;
    REQUIRE(emitter, string_equal(op_get_string_attr(&emitter->context, "mode"), "constant"),
            "its mode is not \"constant\"");
    REQUIRE(emitter, emitter->rank > 0 && op_read_pads(&emitter->context, emitter->rank, &pads),
            "its pads are unknown");
    Value *result = emitter->input, *fill = emitter_get_operand(emitter, 2);
    if (!fill) fill = emitter_add_scalar(emitter, result, attrs_get_float(emitter->node->attrs, "value", 0));
    for (int i = 0; i < 2 * emitter->rank; i++) {
        REQUIRE(emitter, sym_is_constant(pads.items[i]) && pads.items[i]->constant >= 0,
                "its pads are negative or not constant");
        if (!pads.items[i]->constant) continue;
        int axis = i % emitter->rank;
        Value *padding = emit_padding(emitter, result, fill, axis, pads.items[i]->constant);
        result = i < emitter->rank ? emitter_concat(emitter, axis, VALUES(padding, result))
                                   : emitter_concat(emitter, axis, VALUES(result, padding));
    }
    return result;
}

const Decomposition decompose_movement[] = {
    {OP_Split, emit_split},
    {OP_Flatten, emit_view_by_reshape},
    {OP_Squeeze, emit_view_by_reshape},
    {OP_Unsqueeze, emit_view_by_reshape},
    {OP_Trilu, emit_trilu},
    {OP_TensorScatter, emit_tensor_scatter},
    {OP_DepthToSpace, emit_block_rearrangement},
    {OP_SpaceToDepth, emit_block_rearrangement},
    {OP_Tile, emit_tile},
    {OP_Expand, emit_expand_by_tile},
    {OP_Expand, emit_expand_by_broadcast},
    {OP_ConstantOfShape, emit_constant_of_shape},
    {OP_Gather, emit_gather_by_slice},
    {OP_GatherND, emit_gather_nd},
    {OP_Slice, emit_slice_by_gather},
    {OP_Pad, emit_pad},
    {},
};
