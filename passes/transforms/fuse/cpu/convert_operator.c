// The loop-level form of each ONNX operator that candidates_is_supported() accepts. An axis of the model is
// counted from the end, since every tensor of the draft has the rank of the kernel.
#include "ir/schema/schema.h"
#include "rewrite/match.h"
#include "transforms/fuse/cpu/convert.h"

typedef struct {
    KernelConverter *converter;
    KernelDraft *draft;
    Symbols *symbols;            // of the kernel
    OpContext context;           // of the node
    const AbstractValue *result; // its first output
    DraftTensor *data;           // its first operand, unless that is a parameter
    int data_rank;               // the rank of `data` in the model
    int axis_offset;             // converts an axis of `data` in the model to an axis of the kernel
} OperatorConversion;

static DraftTensor *fail_conversion(OperatorConversion *conversion, const char *reason) {
    draft_fail(conversion->draft, reason);
    return nullptr;
}

static const Expr *derive_size(OperatorConversion *conversion, const Expr *size) {
    return converter_derive_size(conversion->converter, size);
}

static const Expr **derive_extents(OperatorConversion *conversion, const Expr *const *sizes, int count) {
    LoopSizes shape = {.rank = count};
    for (int i = 0; i < count; i++) shape.items[i] = derive_size(conversion, sizes[i]);
    return draft_pad_shape(conversion->draft, &shape);
}

static DraftTensor **list_operands(OperatorConversion *conversion) {
    const Node *node = conversion->context.node;
    DraftTensor **operands = NEW_ARRAY(conversion->draft->arena, DraftTensor *, node->operand_count);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        operands[i] = converter_get_operand(conversion->converter, node, i);
        if (op_get_input(&conversion->context, i)->rank > conversion->result->rank)
            draft_fail(conversion->draft, CONVERTER_INVALID_NODE);
    }
    return operands;
}

static DraftTensor *add_product(OperatorConversion *conversion, DraftTensor *a, DraftTensor *b) {
    DraftTensor **operands = CLONE(conversion->draft->arena, ((DraftTensor *[]){a, b}), 2);
    return draft_add_elementwise(conversion->draft, OP_Mul, nullptr, a->dtype, operands, 2);
}

static DType widen_dtype(DType dtype) {
    return dtype == DT_FLOAT16 ? DT_FLOAT32 : dtype;
}

static DraftTensor *widen_tensor(OperatorConversion *conversion, DraftTensor *tensor) {
    return tensor ? converter_cast_tensor(conversion->converter, tensor, widen_dtype(tensor->dtype))
                  : nullptr;
}

// A Cast that this pass has created only restores the dtype of the model, so it need not round.
static DraftTensor *convert_cast(OperatorConversion *conversion) {
    DType dtype = conversion->result->dtype;
    bool is_created = conversion->context.node->id >= conversion->converter->candidates->first_created_id;
    return converter_cast_tensor(conversion->converter, conversion->data,
                                 is_created ? widen_dtype(dtype) : dtype);
}

static DraftTensor *convert_elementwise(OperatorConversion *conversion) {
    const OpContext *context = &conversion->context;
    DraftTensor *x = widen_tensor(conversion, conversion->data);
    double exponent;
    if (context->node->operand_count < schema_get_widest_limits(context->code).required_inputs)
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    // ONNX Runtime multiplies for these exponents too.
    if (context->code == OP_Pow && dtype_is_float(x->dtype) &&
        abstract_value_get_scalar(context->analysis, op_get_input(context, 1), &exponent) &&
        (exponent == 2 || exponent == 3)) {
        DraftTensor *square = add_product(conversion, x, x);
        return exponent == 2 ? square : add_product(conversion, square, x);
    }
    for (uint32_t i = 1; context->code == OP_Clip && i < context->node->operand_count; i++)
        if (op_has_input(context, i) && abstract_value_count_elements(op_get_input(context, i)) != 1)
            return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    DraftTensor **operands = list_operands(conversion);
    for (uint32_t i = 0; i < context->node->operand_count; i++)
        operands[i] = widen_tensor(conversion, operands[i]);
    return draft_add_elementwise(conversion->draft, context->code, context->node->attrs,
                                 widen_dtype(conversion->result->dtype), operands,
                                 context->node->operand_count);
}

// Returns the extent of a Concat on `axis` of the model. Runtimes ignore the other sizes of an empty operand,
// such as a cache at the first step, so the extent is selected at run time unless the analysis has proved it.
static const Expr *choose_concat_extent(OperatorConversion *conversion, DraftTensor **operands, int axis,
                                        int concat_axis) {
    uint32_t count = conversion->context.node->operand_count;
    int offset = conversion->axis_offset;
    for (uint32_t i = count; i--;)
        if (op_get_input(&conversion->context, i)->dims[axis] == conversion->result->dims[axis])
            return operands[i]->extents[offset + axis];
    const Expr *extent = operands[0]->extents[offset + axis];
    for (uint32_t i = 1; i < count; i++)
        extent =
            loops_select_concat_extent(conversion->draft->loops, extent, operands[i]->extents[offset + axis],
                                       operands[i]->extents[offset + concat_axis]);
    return extent;
}

static DraftTensor *convert_concat(OperatorConversion *conversion) {
    const OpContext *context = &conversion->context;
    uint32_t count = context->node->operand_count;
    DraftTensor **operands = list_operands(conversion);
    int concat_axis;
    if (!op_read_axis_or_default(context, INT64_MAX, conversion->data_rank, &concat_axis))
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    const Expr **extents =
        CLONE(conversion->draft->arena, operands[count - 1]->extents, conversion->draft->rank);
    for (int axis = 0; axis < conversion->data_rank; axis++)
        if (axis != concat_axis)
            extents[conversion->axis_offset + axis] =
                choose_concat_extent(conversion, operands, axis, concat_axis);
    bool has_model_dtype = false;
    for (uint32_t i = 0; i < count; i++) has_model_dtype |= operands[i]->dtype == conversion->result->dtype;
    for (uint32_t i = 0; has_model_dtype && i < count; i++)
        operands[i] = converter_cast_tensor(conversion->converter, operands[i], conversion->result->dtype);
    return draft_add_concat(conversion->draft, operands, count, conversion->axis_offset + concat_axis,
                            extents);
}

static DraftTensor *convert_transpose(OperatorConversion *conversion) {
    int perm[MAX_RANK], offset = conversion->axis_offset;
    if (!op_read_transpose_perm(&conversion->context, conversion->data_rank, perm + offset))
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    for (int i = 0; i < conversion->draft->rank; i++) perm[i] = i < offset ? i : perm[i] + offset;
    return draft_transpose_tensor(conversion->draft, conversion->data, perm);
}

// Returns the size that makes the element counts equal. `shape` has 1 in its place.
static const Expr *solve_remaining_size(OperatorConversion *conversion, const LoopSizes *shape) {
    KernelDraft *draft = conversion->draft;
    LoopSizes dividends = draft_get_shape(draft, conversion->data, draft->rank), divisors = {};
    for (int i = 0; i < shape->rank; i++) {
        int match_index = 0;
        while (match_index < dividends.rank && dividends.items[match_index] != shape->items[i]) match_index++;
        if (match_index < dividends.rank)
            dividends.items[match_index] = dividends.items[--dividends.rank];
        else
            divisors.items[divisors.rank++] = shape->items[i];
    }
    const Expr *divisor = draft_multiply_sizes(draft, divisors.items, divisors.rank);
    const Expr *positive =
        draft_check_size(draft, sym_make_max(conversion->symbols, divisor, draft->loops->one));
    draft_require_equal(draft, divisor, positive);
    return sym_divide(conversion->symbols, draft_multiply_sizes(draft, dividends.items, dividends.rank),
                      positive);
}

// Returns the size that `entry` of the target gives to `axis`. Without "allowzero", 0 copies the operand's
// size.
static const Expr *derive_target_size(OperatorConversion *conversion, const Expr *entry, int axis) {
    Symbols *symbols = conversion->symbols;
    const Expr *inferred = conversion->result->dims[axis], *one = conversion->draft->loops->one;
    if (converter_can_derive_size(conversion->converter, inferred) || axis >= conversion->data_rank ||
        !sym_is_at_least_constant(conversion->context.symbols, entry, 0))
        return derive_size(conversion, inferred);
    const Expr *size = derive_size(conversion, entry);
    if (attrs_get_int(conversion->context.attrs, "allowzero", 0)) return size;
    const Expr *is_zero = sym_subtract(symbols, one, sym_make_min(symbols, size, one));
    return sym_make_max(
        symbols, size,
        sym_multiply(symbols, is_zero, conversion->data->extents[conversion->axis_offset + axis]));
}

static DraftTensor *convert_reshape(OperatorConversion *conversion) {
    KernelDraft *draft = conversion->draft;
    LoopSizes shape = {.rank = conversion->result->rank};
    ExprList target;
    int solved_axis = -1;
    if (op_read_expr_list(&conversion->context, nullptr, 1, &target) != LIST_KNOWN ||
        target.count != shape.rank)
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    for (int i = 0; i < shape.rank; i++) {
        const Expr *inferred = conversion->result->dims[i];
        bool is_solved =
            solved_axis < 0 && sym_equals_constant(target.items[i], -1) && !sym_is_constant(inferred);
        if (is_solved) solved_axis = i;
        shape.items[i] = is_solved
                             ? draft->loops->one
                             : draft_check_size(draft, derive_target_size(conversion, target.items[i], i));
    }
    if (solved_axis >= 0)
        shape.items[solved_axis] = draft_check_size(draft, solve_remaining_size(conversion, &shape));
    return draft_reshape_tensor(draft, conversion->data, draft_pad_shape(draft, &shape));
}

static DraftTensor *reshape_to_result(OperatorConversion *conversion, DraftTensor *tensor) {
    const AbstractValue *result = conversion->result;
    return draft_reshape_tensor(conversion->draft, tensor,
                                derive_extents(conversion, result->dims, result->rank));
}

static DraftTensor *convert_flatten(OperatorConversion *conversion) {
    KernelDraft *draft = conversion->draft;
    int64_t axis = op_get_int_attr(&conversion->context, "axis"), rank = conversion->data_rank;
    if (axis < -rank || axis > rank) return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    int split = conversion->axis_offset + (int)(axis < 0 ? axis + rank : axis);
    const Expr **extents = conversion->data->extents;
    LoopSizes shape = {.rank = 2,
                       .items = {draft_multiply_sizes(draft, extents, split),
                                 draft_multiply_sizes(draft, extents + split, draft->rank - split)}};
    return draft_reshape_tensor(draft, conversion->data, draft_pad_shape(draft, &shape));
}

static DraftTensor *convert_slice(OperatorConversion *conversion) {
    SliceAxis slices[MAX_RANK];
    DraftTensor *tensor = conversion->data;
    if (!op_read_slice_axes(&conversion->context, slices))
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    for (int axis = 0; axis < conversion->data_rank; axis++) {
        if (!slices[axis].is_sliced) continue;
        const Expr *start = derive_size(conversion, slices[axis].start);
        tensor = draft_slice_tensor(conversion->draft, tensor, conversion->axis_offset + axis, start,
                                    derive_size(conversion, slices[axis].size), slices[axis].step);
    }
    return tensor;
}

static void convert_split(OperatorConversion *conversion, DraftTensor **results) {
    KernelDraft *draft = conversion->draft;
    const Node *node = conversion->context.node;
    const Expr *start = draft->loops->zero;
    int axis;
    if (!op_read_axis(&conversion->context, conversion->data_rank, &axis)) {
        draft_fail(draft, CONVERTER_INVALID_NODE);
        return;
    }
    int kernel_axis = conversion->axis_offset + axis;
    for (uint32_t i = 0; i < node->output_count; i++) {
        const Expr *count = derive_size(conversion, abstract_value_get(&node->outputs[i])->dims[axis]);
        results[i] = draft_slice_tensor(draft, conversion->data, kernel_axis, start, count, 1);
        start = draft_check_size(draft, sym_add(conversion->symbols, start, count));
    }
    draft_require_equal(draft, start, conversion->data->extents[kernel_axis]);
}

// Expand and ConstantOfShape.
static DraftTensor *broadcast_to_operand(OperatorConversion *conversion, DraftTensor *tensor, size_t index) {
    ExprList target;
    if (op_read_expr_list(&conversion->context, nullptr, index, &target) != LIST_KNOWN ||
        target.count > conversion->result->rank)
        return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    for (int i = 0; i < target.count; i++)
        if (!sym_is_at_least_constant(conversion->context.symbols, target.items[i], 0))
            return fail_conversion(conversion, "a size of its target shape may be negative");
    return draft_add_broadcast(conversion->draft, tensor,
                               derive_extents(conversion, target.items, target.count));
}

static DraftTensor *convert_constant_of_shape(OperatorConversion *conversion) {
    const Literal *value = attrs_get_tensor(conversion->context.attrs, "value");
    if (!value)
        value =
            literal_new(&conversion->context.analysis->graph->weights, DT_FLOAT32, 0, nullptr, &(float){});
    if (value->count != 1) return fail_conversion(conversion, CONVERTER_INVALID_NODE);
    return broadcast_to_operand(conversion, converter_add_constant(conversion->converter, value), 0);
}

static DraftTensor *convert_range(OperatorConversion *conversion) {
    const OpContext *context = &conversion->context;
    const Expr *start = derive_size(conversion, op_get_scalar_input(context, 0));
    const Expr *step = derive_size(conversion, op_get_scalar_input(context, 2));
    const Expr **strides = draft_pad_shape(conversion->draft, &(LoopSizes){.rank = 1, .items = {step}});
    return draft_add_tensor(conversion->draft,
                            (DraftTensor){.opcode = PB_Iota,
                                          .dtype = DT_INT64,
                                          .extents = derive_extents(conversion, conversion->result->dims, 1),
                                          .strides = strides,
                                          .offset = start});
}

static DraftTensor *convert_reduction(OperatorConversion *conversion, LoopReductionKind kind) {
    KernelDraft *draft = conversion->draft;
    int axis_count = candidates_count_reduced_axes(conversion->context.analysis, conversion->context.node);
    DraftTensor *reduced =
        draft_add_reduce(draft, widen_tensor(conversion, conversion->data), kind, axis_count);
    LoopSizes shape = draft_get_shape(draft, reduced, conversion->data_rank);
    shape.rank = conversion->result->rank;
    return draft_reshape_tensor(draft, reduced, draft_pad_shape(draft, &shape));
}

static DraftTensor *convert_single_output(OperatorConversion *conversion) {
    switch (conversion->context.code) {
    case OP_Identity: return conversion->data;
    case OP_Cast: return convert_cast(conversion);
    case OP_Concat: return convert_concat(conversion);
    case OP_Transpose: return convert_transpose(conversion);
    case OP_Reshape: return convert_reshape(conversion);
    case OP_Flatten: return convert_flatten(conversion);
    case OP_Squeeze:
    case OP_Unsqueeze: return reshape_to_result(conversion, conversion->data);
    case OP_Slice: return convert_slice(conversion);
    case OP_Expand: return broadcast_to_operand(conversion, conversion->data, 1);
    case OP_Gather: return converter_convert_gather(conversion->converter, &conversion->context);
    case OP_GatherND: return converter_convert_gather_nd(conversion->converter, &conversion->context);
    default: break;
    }
    LoopReductionKind kind = candidates_find_reduction(conversion->context.code);
    return kind < LOOP_REDUCTION_COUNT ? convert_reduction(conversion, kind)
                                       : convert_elementwise(conversion);
}

void converter_convert_operator(KernelConverter *converter, Node *node, DraftTensor **results) {
    OperatorConversion conversion = {.converter = converter,
                                     .draft = &converter->draft,
                                     .symbols = converter->draft.loops->symbols,
                                     .context = op_make_context(converter->analysis, node),
                                     .result = abstract_value_get_result(node),
                                     .data_rank = abstract_value_get(node_get_operand(node, 0))->rank};
    conversion.axis_offset = converter->draft.rank - conversion.data_rank;
    if (candidates_is_parameter(node, 0)) {
        results[0] =
            (node_get_opcode(node) == OP_Range ? convert_range : convert_constant_of_shape)(&conversion);
        return;
    }
    conversion.data = converter_get_operand(converter, node, 0);
    if (node_get_opcode(node) == OP_Split)
        convert_split(&conversion, results);
    else
        results[0] = convert_single_output(&conversion);
}
