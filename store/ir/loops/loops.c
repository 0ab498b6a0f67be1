#include "ir/loops/loops.h"

#include "ir/edit.h"

bool loops_supports_operator(OpCode opcode) {
    // clang-format off
    static const bool is_listed[OP_COUNT] = {
        [OP_Abs] = 1, [OP_Acos] = 1, [OP_Acosh] = 1, [OP_Add] = 1, [OP_And] = 1, [OP_Asin] = 1, [OP_Asinh] = 1,
        [OP_Atan] = 1, [OP_Atanh] = 1, [OP_BitShift] = 1, [OP_BitwiseAnd] = 1, [OP_BitwiseNot] = 1,
        [OP_BitwiseOr] = 1, [OP_BitwiseXor] = 1, [OP_Cast] = 1, [OP_Ceil] = 1, [OP_Celu] = 1, [OP_Clip] = 1,
        [OP_Concat] = 1, [OP_Cos] = 1, [OP_Cosh] = 1, [OP_Div] = 1, [OP_Elu] = 1, [OP_Equal] = 1, [OP_Erf] = 1,
        [OP_Exp] = 1, [OP_Floor] = 1, [OP_Gelu] = 1, [OP_Greater] = 1, [OP_GreaterOrEqual] = 1,
        [OP_HardSigmoid] = 1, [OP_HardSwish] = 1, [OP_Identity] = 1, [OP_IsInf] = 1, [OP_IsNaN] = 1,
        [OP_LeakyRelu] = 1, [OP_Less] = 1, [OP_LessOrEqual] = 1, [OP_Log] = 1, [OP_Max] = 1, [OP_Mean] = 1,
        [OP_Min] = 1, [OP_Mish] = 1, [OP_Mod] = 1, [OP_Mul] = 1, [OP_Neg] = 1, [OP_Not] = 1, [OP_Or] = 1,
        [OP_Pow] = 1, [OP_PRelu] = 1, [OP_Reciprocal] = 1, [OP_Relu] = 1, [OP_Round] = 1, [OP_Selu] = 1,
        [OP_Shrink] = 1, [OP_Sigmoid] = 1, [OP_Sign] = 1, [OP_Sin] = 1, [OP_Sinh] = 1, [OP_Softplus] = 1,
        [OP_Softsign] = 1, [OP_Sqrt] = 1, [OP_Sub] = 1, [OP_Sum] = 1, [OP_Swish] = 1, [OP_Tan] = 1, [OP_Tanh] = 1,
        [OP_ThresholdedRelu] = 1, [OP_Where] = 1, [OP_Xor] = 1, [MS_Gelu] = 1, [MS_QuickGelu] = 1,
        [PB_Broadcast] = 1};
    // clang-format on
    return is_listed[opcode];
}

const struct LoopReductionInfo loops_reductions[LOOP_REDUCTION_COUNT] = {
    [LOOP_REDUCTION_SUM] = {"sum", OP_ReduceSum},    [LOOP_REDUCTION_MEAN] = {"mean", OP_ReduceMean},
    [LOOP_REDUCTION_MAX] = {"max", OP_ReduceMax},    [LOOP_REDUCTION_MIN] = {"min", OP_ReduceMin},
    [LOOP_REDUCTION_PROD] = {"prod", OP_ReduceProd},
};

static LoopReductionKind find_reduction_kind(const Node *reduce) {
    const char *name = attrs_get_string(reduce->attrs, "reduction", "");
    LoopReductionKind kind = 0;
    while (kind < LOOP_REDUCTION_COUNT && !string_equal(name, loops_reductions[kind].name)) kind++;
    return kind;
}

OpCode loops_get_equivalent_opcode(const Node *node) {
    switch (node_get_opcode(node)) {
    case PB_Broadcast: return OP_Expand;
    case PB_Iota: return OP_Range;
    case PB_IndexedLoad: return OP_Gather;
    case PB_Reduce:
        return find_reduction_kind(node) < LOOP_REDUCTION_COUNT
                   ? loops_reductions[find_reduction_kind(node)].opcode
                   : PB_Reduce;
    default: return node_get_opcode(node);
    }
}

bool loops_read_axis_names(const Attrs *attrs, const Attr **names, Error *error) {
    const Attr *attr = *names = attrs_find(attrs, "axes");
    if (!attr || !attr->is_list || (attr->count && attr->kind != ATTR_STRING) || attr->count > MAX_RANK)
        return fail(error, ERROR_INVALID, "\"axes\" must be a list of at most %d names", MAX_RANK);
    for (size_t i = 0; i < attr->count; i++)
        for (size_t j = 0; j < i; j++)
            if (bytes_equal(attr->strings[i], attr->strings[j]))
                return fail(error, ERROR_INVALID, "the axis \"%.60s\" is listed twice",
                            attr->strings[i].data);
    return true;
}

bool loops_find_axis(const Bytes *names, int count, Bytes name, int *axis, Error *error) {
    for (*axis = 0; *axis < count; ++*axis)
        if (bytes_equal(names[*axis], name)) return true;
    return fail(error, ERROR_INVALID, "the axis \"%.60s\" is unknown", name.data);
}

static bool read_size_list(LoopContext *loops, const Attrs *attrs, const char *name, LoopSizes *sizes,
                           Error *error) {
    const Attr *attr = attrs_find(attrs, name);
    if (!attr || !attr->is_list)
        return fail(error, ERROR_INVALID, "the attribute \"%s\" is missing or is not a list", name);
    return loop_sizes_read_attr(loops, attr, sizes, error);
}

bool loops_read_axes(LoopContext *loops, const Scope *kernel_body, LoopAxes *axes, Error *error) {
    const Attr *names;
    TRY(loops_read_axis_names(kernel_body->info->attrs, &names, error));
    TRY(read_size_list(loops, kernel_body->info->attrs, "sizes", &axes->sizes, error));
    axes->names = names->strings;
    return (int)names->count == axes->sizes.rank ||
           fail(error, ERROR_INVALID, "the kernel has %zu axes but %d sizes", names->count, axes->sizes.rank);
}

bool loops_read_tensor(LoopContext *loops, const LoopAxes *axes, const Value *value, LoopTensor *tensor,
                       Error *error) {
    *tensor = loops_make_invariant_tensor(loops, axes->sizes.rank);
    if (node_get_opcode(value->node) == OP_Const) return true;
    const Attr *names;
    LoopSizes extents, strides;
    TRY(read_size_list(loops, value->info.attrs, "extents", &extents, error));
    TRY(read_size_list(loops, value->info.attrs, "strides", &strides, error));
    if (extents.rank != strides.rank)
        return fail(error, ERROR_INVALID, "the tensor has %d extents but %d strides", extents.rank,
                    strides.rank);
    TRY(loops_read_axis_names(value->info.attrs, &names, error));
    if ((int)names->count != extents.rank)
        return fail(error, ERROR_INVALID, "the tensor has %zu axes but %d extents", names->count,
                    extents.rank);
    for (int i = 0, axis; i < extents.rank; i++) {
        TRY(loops_find_axis(axes->names, axes->sizes.rank, names->strings[i], &axis, error));
        tensor->extents.items[axis] = extents.items[i];
        if (extents.items[i] != loops->one) tensor->strides.items[axis] = strides.items[i];
    }
    return true;
}

bool loops_read_offset(LoopContext *loops, const Node *load, const Expr **offset, Error *error) {
    *offset = loops->zero;
    return !attrs_find(load->attrs, "offset") || loops_read_size_attr(loops, load, "offset", offset, error);
}

bool loops_read_size_attr(LoopContext *loops, const Node *node, const char *name, const Expr **size,
                          Error *error) {
    const Attr *attr = attrs_find(node->attrs, name);
    LoopSizes sizes;
    if (!attr || attr->is_list || attr->count != 1)
        return fail(error, ERROR_INVALID, "\"%s\" must be one size", name);
    TRY(loop_sizes_read_attr(loops, attr, &sizes, error));
    *size = sizes.items[0];
    return true;
}

bool loops_read_reduction(const Node *reduce, int rank, LoopReduction *reduction, Error *error) {
    const Attr *axes = attrs_find_list(reduce->attrs, "axes", ATTR_INT);
    *reduction = (LoopReduction){.kind = find_reduction_kind(reduce)};
    if (reduction->kind == LOOP_REDUCTION_COUNT)
        return fail(error, ERROR_INVALID, "the attribute \"reduction\" must be sum, mean, max, min or prod");
    bool is_valid = axes && axes->count;
    for (size_t i = 0; is_valid && i < axes->count; i++) {
        int64_t axis = axes->ints[i];
        is_valid = axis >= 0 && axis < rank && !(reduction->axis_mask >> axis & 1);
        if (is_valid) reduction->axis_mask |= UINT64_C(1) << axis;
    }
    return is_valid ||
           fail(error, ERROR_INVALID,
                "the attribute \"axes\" must list distinct indexes of the kernel's %d axes", rank);
}

bool loops_read_equal_sizes(LoopContext *loops, const Scope *kernel_body, Arena *arena, SizePairs *pairs,
                            Error *error) {
    const Attr *attr = attrs_find(kernel_body->info->attrs, "equal_sizes");
    *pairs = (SizePairs){};
    if (!attr) return true;
    if (!attr->is_list || attr->kind != ATTR_STRING || attr->count % 2)
        return fail(error, ERROR_INVALID, "\"equal_sizes\" must list an even number of strings");
    for (size_t i = 0; i < attr->count; i += 2) {
        SizePair pair;
        TRY((loop_size_parse(loops, attr->strings[i].data, &pair.declared, error) &&
             loop_size_parse(loops, attr->strings[i + 1].data, &pair.actual, error)) ||
            fail_with_context(error, "\"equal_sizes\""));
        PUSH(arena, *pairs, pair);
    }
    return true;
}

bool loops_read_shape(LoopContext *loops, const Value *buffer, LoopSizes *shape, Error *error) {
    const Type *type = buffer->info.type;
    if (!type || type->kind != TYPE_TENSOR || !dtype_get_bit_width(type->dtype) || type->rank < 0)
        return fail(error, ERROR_INVALID, "a buffer needs a shape, and a dtype other than string");
    shape->rank = type->rank;
    for (int i = 0; i < type->rank; i++) {
        const Dim *dim = &type->dims[i];
        if (dim->has_size ? dim->size < 0 : !dim->symbol)
            return fail(error, ERROR_INVALID, "dimension %d of the buffer's shape is negative or unknown", i);
        if (dim->has_size)
            shape->items[i] = sym_make_constant(loops->symbols, dim->size);
        else
            TRY(loop_size_parse(loops, dim->symbol, &shape->items[i], error));
    }
    return true;
}

bool loops_read_concat_axis(const Node *concat, int rank, int *axis, Error *error) {
    int64_t declared_axis = attrs_get_int(concat->attrs, "axis", MAX_RANK);
    if (declared_axis < -rank || declared_axis >= rank)
        return fail(error, ERROR_INVALID,
                    "the attribute \"axis\" must be the index of one of the kernel's %d axes", rank);
    *axis = (int)(declared_axis < 0 ? declared_axis + rank : declared_axis);
    return true;
}

DType loops_get_load_dtype(const Node *load) {
    const Type *type = load->outputs->info.type;
    return type && type->dtype ? type->dtype : node_get_operand(load, 0)->info.type->dtype;
}

Attr loops_make_axes_attr(const Bytes *names, int count) {
    return (Attr){
        .name = "axes", .kind = ATTR_STRING, .is_list = true, .count = (size_t)count, .strings = names};
}

void loops_write_axes(LoopContext *loops, Scope *kernel_body, const LoopAxes *axes) {
    Arena *arena = kernel_body->graph->arena;
    ScopeInfo *info = CLONE(arena, kernel_body->info, 1);
    info->attrs =
        attrs_set(arena, attrs_set(arena, info->attrs, loops_make_axes_attr(axes->names, axes->sizes.rank)),
                  loop_sizes_make_attr(loops, arena, "sizes", &axes->sizes));
    scope_set_info(kernel_body, info);
}

// Most tensors of a model have one of a few access patterns, so their attributes are cached and shared.
void loops_write_tensor(LoopContext *loops, const LoopAxes *axes, Value *value, const LoopTensor *tensor) {
    Arena *arena = value->node->scope->graph->arena;
    int rank = axes->sizes.rank;
    Buffer *key = loops->scratch_buffer;
    key->size = 0;
    buffer_append(key, &axes->names, sizeof axes->names);
    buffer_append(key, tensor->extents.items, (size_t)rank * sizeof(Expr *));
    buffer_append(key, tensor->strides.items, (size_t)rank * sizeof(Expr *));
    HashMapEntry *entry = hash_map_get_or_add(&loops->written, buffer_get_bytes(key));
    if (!entry->value) {
        const Attrs *attrs = attrs_set(arena, nullptr, loops_make_axes_attr(axes->names, rank));
        attrs = attrs_set(arena, attrs, loop_sizes_make_attr(loops, arena, "extents", &tensor->extents));
        entry->value =
            (void *)attrs_set(arena, attrs, loop_sizes_make_attr(loops, arena, "strides", &tensor->strides));
    }
    ValueInfo info = value->info;
    info.attrs = attrs_merge(arena, info.attrs, entry->value);
    value_set_info(value, info);
}

const Type *loops_make_buffer_type(LoopContext *loops, Graph *graph, DType dtype, const LoopSizes *shape) {
    Dim *dims = NEW_ARRAY(graph->arena, Dim, shape->rank);
    for (int i = 0; i < shape->rank; i++)
        dims[i] = sym_is_constant(shape->items[i])
                      ? (Dim){.has_size = true, .size = shape->items[i]->constant}
                      : (Dim){.symbol = graph_intern_string(
                                  graph, bytes_from_string(loop_size_format(loops, shape->items[i])))};
    Type type = {.kind = TYPE_TENSOR, .dtype = dtype, .rank = shape->rank, .dims = dims};
    return CLONE(graph->arena, &type, 1);
}

const Attrs *loops_remove_loop_attrs(Arena *arena, const Attrs *attrs) {
    return attrs_remove(arena, attrs_remove(arena, attrs_remove(arena, attrs, "axes"), "extents"), "strides");
}

LoopTensor loops_make_invariant_tensor(const LoopContext *loops, int rank) {
    LoopTensor tensor = {.extents = {.rank = rank}, .strides = {.rank = rank}};
    for (int i = 0; i < rank; i++) {
        tensor.extents.items[i] = loops->one;
        tensor.strides.items[i] = loops->zero;
    }
    return tensor;
}

bool loops_make_contiguous_tensor(LoopContext *loops, const LoopSizes *extents, LoopTensor *tensor) {
    const Expr *stride = loops->one;
    tensor->extents = *extents;
    tensor->strides.rank = extents->rank;
    for (int i = extents->rank; i--;) {
        tensor->strides.items[i] = extents->items[i] == loops->one ? loops->zero : stride;
        MATCH(tensor->strides.items[i]);
        stride = sym_multiply(loops->symbols, stride, extents->items[i]);
    }
    return true;
}

bool loops_tensor_covers_buffer(LoopContext *loops, const LoopTensor *tensor, const LoopSizes *shape,
                                LoopLayout *layout) {
    return loops_tensor_covers_buffer_given(loops, tensor, shape, (SizePairs){}, layout);
}

bool loops_tensor_covers_buffer_given(LoopContext *loops, const LoopTensor *tensor, const LoopSizes *shape,
                                      SizePairs equal_sizes, LoopLayout *layout) {
    const Expr *strides[MAX_RANK], *count = loops->one;
    LoopSizes extents = loop_sizes_remove_ones(&tensor->extents), buffer = loop_sizes_remove_ones(shape);
    for (int i = 0, kept_count = 0; i < tensor->extents.rank; i++)
        if (tensor->extents.items[i] != loops->one) strides[kept_count++] = tensor->strides.items[i];
    layout->sizes.rank = extents.rank;
    for (int position = extents.rank; position--;) {
        int axis = extents.rank - 1;
        while (axis >= 0 && strides[axis] != count) axis--;
        MATCH(count && axis >= 0);
        strides[axis] = nullptr;
        layout->order[position] = axis;
        layout->sizes.items[position] = extents.items[axis];
        count = sym_multiply(loops->symbols, count, extents.items[axis]);
    }
    const Expr *buffer_count = sym_multiply_all(loops->symbols, buffer.items, buffer.rank);
    EACH (pair, equal_sizes)
        if ((pair->declared == count && pair->actual == buffer_count) ||
            (pair->declared == buffer_count && pair->actual == count))
            return true;
    return loop_sizes_equal(&layout->sizes, &buffer) || (count && count == buffer_count);
}

static bool can_combine_extents(LoopContext *loops, const Node *node, const Expr *a, const Expr *b) {
    if (node_get_opcode(node) == OP_Clip) return b == loops->one;
    return node_get_opcode(node) == OP_Concat ? !loop_size_provably_differs(loops->symbols, a, b)
                                              : loop_sizes_can_broadcast(loops, a, b);
}

bool loops_combine_extents(LoopContext *loops, const Node *node, const LoopSizes *operand, LoopSizes *extents,
                           Error *error) {
    int concat_axis = -1;
    TRY(node_get_opcode(node) != OP_Concat ||
        loops_read_concat_axis(node, extents->rank, &concat_axis, error));
    for (int i = 0; i < extents->rank; i++) {
        const Expr *a = extents->items[i], *b = operand->items[i];
        if (i != concat_axis && !can_combine_extents(loops, node, a, b))
            return fail(error, ERROR_INVALID, "the extents %.100s and %.100s are incompatible on axis %d",
                        loop_size_format(loops, a), loop_size_format(loops, b), i);
        if (concat_axis < 0)
            extents->items[i] = sym_broadcast(loops->symbols, a, b);
        else
            extents->items[i] = i == concat_axis ? sym_add(loops->symbols, a, b) : sym_is_constant(b) ? b : a;
        if (!extents->items[i])
            return fail(error, ERROR_INVALID, "the result's extent on axis %d is too complex", i);
    }
    return true;
}

const Expr *loops_select_concat_extent(LoopContext *loops, const Expr *preceding, const Expr *extent,
                                       const Expr *length) {
    Symbols *symbols = loops->symbols;
    if (preceding == extent) return extent;
    const Expr *is_selected = sym_make_min(symbols, length, loops->one);
    return sym_make_max(symbols, sym_multiply(symbols, extent, is_selected),
                        sym_multiply(symbols, preceding, sym_subtract(symbols, loops->one, is_selected)));
}

Value *loops_get_buffer_source(Value *buffer) {
    while (value_get_outer(buffer)) buffer = value_get_outer(buffer);
    return buffer;
}
