// The loop-level form of Gather and GatherND. Both replace some axes of the data by the axes of the indexes.
#include "transforms/fuse/cpu/convert.h"

typedef struct {
    KernelConverter *converter;
    KernelDraft *draft;
    DraftTensor *data, *indexes;
    int first_data_axis; // the first axis of the kernel that the data has in the model
    int axis, end_axis;  // the range of the kernel's axes that are indexed
    int index_rank;      // the number of axes that replace them
} Gathering;

static bool read_operands(KernelConverter *converter, const OpContext *context, Gathering *gathering) {
    MATCH(op_has_input(context, 1));
    *gathering = (Gathering){.converter = converter,
                             .draft = &converter->draft,
                             .data = converter_get_operand(converter, context->node, 0),
                             .indexes = converter_get_operand(converter, context->node, 1),
                             .first_data_axis = converter->draft.rank - op_get_input(context, 0)->rank,
                             .index_rank = op_get_input(context, 1)->rank};
    return gathering->indexes->dtype == DT_INT32 || gathering->indexes->dtype == DT_INT64;
}

// Returns `sizes`, which has an item for each axis of the data, with `middle` instead of the indexed axes.
static const Expr **replace_axes(const Gathering *gathering, const Expr **sizes, const LoopSizes *middle) {
    LoopSizes result = {};
    for (int i = gathering->first_data_axis; i < gathering->draft->rank; i++) {
        if (i < gathering->axis || i >= gathering->end_axis) result.items[result.rank++] = sizes[i];
        for (int j = 0; i == gathering->axis && j < middle->rank; j++)
            result.items[result.rank++] = middle->items[j];
    }
    return draft_pad_shape(gathering->draft, &result);
}

// `data` must be a Load, on which one stride addresses all indexed axes. `shape` is that of the indexes.
static DraftTensor *add_indexed_load(const Gathering *gathering, const LoopSizes *shape, const Expr *stride) {
    KernelDraft *draft = gathering->draft;
    const DraftTensor *data = gathering->data;
    const Expr **ones = draft_pad_shape(draft, &(LoopSizes){});
    LoopSizes zeros = loops_make_invariant_tensor(draft->loops, shape->rank).strides;
    DraftTensor *indexes =
        draft_reshape_tensor(draft, gathering->indexes, replace_axes(gathering, ones, shape));
    const Expr *size =
        draft_multiply_sizes(draft, data->extents + gathering->axis, gathering->end_axis - gathering->axis);
    return draft_add_tensor(draft, (DraftTensor){.opcode = PB_IndexedLoad,
                                                 .dtype = data->dtype,
                                                 .extents = replace_axes(gathering, data->extents, shape),
                                                 .strides = replace_axes(gathering, data->strides, &zeros),
                                                 .operands = CLONE(draft->arena, &indexes, 1),
                                                 .operand_count = 1,
                                                 .buffer = data->buffer,
                                                 .offset = data->offset,
                                                 .index_stride = stride,
                                                 .index_size = size});
}

// One constant index that is provably in range is a slice.
DraftTensor *converter_convert_gather(KernelConverter *converter, const OpContext *context) {
    KernelDraft *draft = &converter->draft;
    Gathering gathering;
    int axis;
    if (!read_operands(converter, context, &gathering) ||
        !op_read_axis(context, op_get_input(context, 0)->rank, &axis)) {
        draft_fail(draft, CONVERTER_INVALID_NODE);
        return nullptr;
    }
    gathering.axis = axis += gathering.first_data_axis;
    gathering.end_axis = axis + 1;
    LoopSizes shape = draft_get_shape(draft, gathering.indexes, gathering.index_rank);
    const Expr *index = op_get_scalar_input(context, 1), *size = gathering.data->extents[axis];
    if (!sym_is_constant(index) || !sym_is_constant(size) || index->constant < -size->constant ||
        index->constant >= size->constant) {
        gathering.data = draft_materialize_tensor(draft, gathering.data);
        return add_indexed_load(&gathering, &shape, gathering.data->strides[axis]);
    }
    const Expr *start = sym_make_constant(draft->loops->symbols,
                                          index->constant + (index->constant < 0 ? size->constant : 0));
    DraftTensor *slice = draft_slice_tensor(draft, gathering.data, axis, start, draft->loops->one, 1);
    return draft_reshape_tensor(draft, slice, replace_axes(&gathering, slice->extents, &shape));
}

#define ADD_OPERATOR(draft, opcode, dtype, ...)                                                  \
    draft_add_elementwise(draft, opcode, nullptr, dtype,                                         \
                          CLONE((draft)->arena, ((DraftTensor *[]){__VA_ARGS__}),                \
                                sizeof((DraftTensor *[]){__VA_ARGS__}) / sizeof(DraftTensor *)), \
                          sizeof((DraftTensor *[]){__VA_ARGS__}) / sizeof(DraftTensor *))

// Combines each tuple of indexes to one row-major index, which is out of range if any of the tuple is.
static DraftTensor *flatten_index_tuples(const Gathering *gathering) {
    KernelDraft *draft = gathering->draft;
    const Expr **sizes = gathering->data->extents + gathering->axis;
    int length = gathering->end_axis - gathering->axis;
    DraftTensor *zero = converter_add_size_value(gathering->converter, draft->loops->zero);
    DraftTensor *invalid =
        converter_add_size_value(gathering->converter, draft_multiply_sizes(draft, sizes, length));
    DraftTensor *flat = zero, *is_valid = nullptr;
    for (int i = 0; i < length; i++) {
        DraftTensor *size = converter_add_size_value(gathering->converter, sizes[i]);
        DraftTensor *index =
            draft_slice_tensor(draft, gathering->indexes, draft->rank - 1,
                               sym_make_constant(draft->loops->symbols, i), draft->loops->one, 1);
        DraftTensor *is_negative = ADD_OPERATOR(draft, OP_Less, DT_BOOL, index, zero);
        DraftTensor *shift = ADD_OPERATOR(draft, OP_Where, DT_INT64, is_negative, size, zero);
        index = ADD_OPERATOR(draft, OP_Add, DT_INT64, index, shift);
        DraftTensor *is_below = ADD_OPERATOR(draft, OP_Less, DT_BOOL, index, size);
        is_negative = ADD_OPERATOR(draft, OP_Less, DT_BOOL, index, zero);
        DraftTensor *is_in_range = ADD_OPERATOR(draft, OP_Xor, DT_BOOL, is_below, is_negative);
        is_valid = is_valid ? ADD_OPERATOR(draft, OP_And, DT_BOOL, is_valid, is_in_range) : is_in_range;
        DraftTensor *scaled = ADD_OPERATOR(draft, OP_Mul, DT_INT64, flat, size);
        flat = ADD_OPERATOR(draft, OP_Add, DT_INT64, scaled, index);
    }
    return ADD_OPERATOR(draft, OP_Where, DT_INT64, is_valid, flat, invalid);
}

DraftTensor *converter_convert_gather_nd(KernelConverter *converter, const OpContext *context) {
    KernelDraft *draft = &converter->draft;
    Gathering gathering;
    const Expr *length = abstract_value_get_dim(op_get_input(context, 1), -1);
    if (!read_operands(converter, context, &gathering) || gathering.indexes->dtype != DT_INT64 ||
        !sym_is_constant(length) || length->constant < 1 ||
        length->constant > op_get_input(context, 0)->rank) {
        draft_fail(draft, CONVERTER_INVALID_NODE);
        return nullptr;
    }
    gathering.axis = gathering.first_data_axis;
    gathering.end_axis = gathering.axis + (int)length->constant;
    gathering.data = draft_materialize_tensor(draft, gathering.data);
    if (!gathering.data->is_whole_buffer) gathering.data = draft_store_tensor(draft, gathering.data);
    LoopSizes shape = draft_get_shape(draft, gathering.indexes, gathering.index_rank);
    shape.rank--;
    gathering.indexes = flatten_index_tuples(&gathering);
    const Expr *stride = draft_multiply_sizes(draft, gathering.data->extents + gathering.end_axis,
                                              draft->rank - gathering.end_axis);
    return add_indexed_load(&gathering, &shape, stride);
}
