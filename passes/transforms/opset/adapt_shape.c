// Adapters of the operators that query shapes or move data.
#include "transforms/opset/conversion.h"

// Negative axes need opset 11.
static bool normalize_axes(Conversion *conversion) {
    OpCode code = node_get_opcode(conversion->node);
    const Attr *attr = attrs_find(conversion->node->attrs, "axes");
    if (!attr) attr = attrs_find(conversion->node->attrs, "axis");
    bool has_negative_axis = false;
    for (size_t i = 0; attr && attr->kind == ATTR_INT && i < attr->count; i++)
        has_negative_axis |= attr->ints[i] < 0;
    if (!has_negative_axis) return true;
    int rank;
    TRY(opset_require_rank(conversion, 0, &rank));
    int64_t *axes = CLONE(conversion->arena, attr->ints, attr->count);
    for (size_t i = 0; i < attr->count; i++)
        if (axes[i] < 0) axes[i] += rank + (code == OP_Unsqueeze ? (int64_t)attr->count : 0);
    Attr normalized = *attr;
    normalized.ints = axes;
    node_set_attr(conversion->node, normalized);
    return true;
}

static bool normalize_slice_axes(Conversion *conversion) {
    OpContext context = opset_make_context(conversion);
    IntList axes;
    // Runtimes accept negative axes in opset 10 too, so axes that are not constant can stay.
    if (op_read_int_list(&context, nullptr, 3, &axes) != LIST_KNOWN) return true;
    bool is_changed = false;
    for (int i = 0, rank; i < axes.count; i++) {
        if (axes.items[i] >= 0) continue;
        TRY(opset_require_rank(conversion, 0, &rank));
        axes.items[i] += rank;
        is_changed = true;
    }
    if (!is_changed) return true;
    Value *normalized = opset_emit_ints(conversion, axes.items, axes.count);
    node_set_operand(conversion->node, 3,
                     opset_emit_cast(conversion, normalized, opset_get_input(conversion, 3)->dtype));
    return true;
}

static bool remove_slice_steps(Conversion *conversion) {
    if (opset_get_operand(conversion, 4) && abstract_value_count_elements(opset_get_input(conversion, 4)) &&
        !rewriter_is_splat_constant(conversion->rewriter, opset_get_operand(conversion, 4), 1))
        return opset_refuse(conversion, "steps other than the constant 1 need opset 10");
    opset_remove_operand(conversion, 4);
    return true;
}

static bool slice_shape(Conversion *conversion) {
    int64_t start = opset_get_int(conversion, "start"),
            end = attrs_get_int(conversion->node->attrs, "end", INT64_MAX);
    opset_remove_attr(conversion, "start");
    opset_remove_attr(conversion, "end");
    if (!start && end == INT64_MAX) return true;
    Node *epilogue = opset_begin_epilogue(conversion, 0, DT_INT64, 1);
    analysis_infer_node(conversion->rewriter->analysis, conversion->node);
    Value *starts = opset_emit_ints(conversion, &start, 1), *ends = opset_emit_ints(conversion, &end, 1);
    opset_finish_epilogue(conversion, epilogue, OP_Slice, nullptr,
                          VALUES(conversion->node->outputs, starts, ends));
    return true;
}

// Returns whether a Reshape gives the same result whether a 0 in its shape is a size or copies one.
static bool is_zero_unambiguous(const Conversion *conversion, int64_t count) {
    Analysis *analysis = conversion->rewriter->analysis;
    const AbstractValue *data = opset_get_input(conversion, 0);
    const Expr **sizes = abstract_value_get_elements(analysis, opset_get_input(conversion, 1));
    // With "allowzero", a shape that has -1 must not have 0.
    for (int64_t i = 0; sizes && i < count; i++)
        if (sym_equals_constant(sizes[i], -1)) return true;
    bool has_elements = data->rank >= 0;
    for (int i = 0; i < data->rank; i++)
        has_elements &= sym_is_at_least_constant(analysis->symbols, data->dims[i], 1);
    if (has_elements) return true;
    for (int64_t i = 0; i < count; i++)
        MATCH(sizes && sizes[i] &&
              (sym_is_at_least_constant(analysis->symbols, sizes[i], 1) ||
               (i < data->rank && sizes[i] == data->dims[i])));
    return count >= 0;
}

// Returns the shape [-1, 1, 1, ...] with the length of `shape`, or with length 1 if that is empty.
static Value *emit_column_shape(Conversion *conversion, Value *shape) {
    Value *length = opset_emit_shape(conversion, shape), *one = opset_emit_ints(conversion, INTS(1));
    Value *ones = opset_emit(conversion, OP_Tile, nullptr, VALUES(one, length));
    ones = opset_emit_slice(conversion, ones, 0, 1, INT64_MAX);
    Value *inferred_size = opset_emit_ints(conversion, INTS(-1));
    return opset_emit(conversion, OP_Concat, opset_make_int_attrs(conversion, "axis", 0),
                      VALUES(inferred_size, ones));
}

// Without "allowzero", a 0 copies the input's size. So the input first gets a size of 0 on exactly those
// axes.
static bool remove_allowzero(Conversion *conversion) {
    int64_t rank = abstract_value_count_elements(opset_get_input(conversion, 1));
    if (opset_get_int(conversion, "allowzero") && !is_zero_unambiguous(conversion, rank)) {
        Value *column_shape = emit_column_shape(conversion, opset_get_operand(conversion, 1));
        Value *column = opset_emit(conversion, OP_Reshape, nullptr,
                                   VALUES(opset_get_operand(conversion, 0), column_shape));
        Value *is_nonzero = opset_emit_cast(conversion, opset_get_operand(conversion, 1), DT_BOOL);
        Value *factors = opset_emit_cast(conversion, is_nonzero, DT_INT64);
        node_set_operand(conversion->node, 0,
                         opset_emit(conversion, OP_Expand, nullptr, VALUES(column, factors)));
    }
    opset_remove_attr(conversion, "allowzero");
    return true;
}

static bool add_output_count(Conversion *conversion) {
    if (opset_get_operand(conversion, 1) && abstract_value_count_elements(opset_get_input(conversion, 1)))
        return true;
    opset_remove_operand(conversion, 1);
    opset_set_int(conversion, "num_outputs", conversion->node->output_count);
    return true;
}

// With "num_outputs" the last part may be smaller, whereas older versions need equal or explicit sizes.
static bool remove_output_count(Conversion *conversion) {
    Node *node = conversion->node;
    Symbols *symbols = conversion->rewriter->analysis->symbols;
    int64_t axis = opset_get_int(conversion, "axis"), count = node->output_count;
    const Expr *size = abstract_value_get_dim(opset_get_input(conversion, 0), axis);
    opset_remove_attr(conversion, "num_outputs");
    if (opset_get_operand(conversion, 1) || count < 2 ||
        (size &&
         sym_scale(symbols, sym_divide(symbols, size, sym_make_constant(symbols, count)), count, 0) == size))
        return true;
    Value *total = opset_emit_size(conversion, opset_get_operand(conversion, 0), axis);
    Value *divisor = opset_emit_ints(conversion, INTS(count)),
          *full_count = opset_emit_ints(conversion, INTS(count - 1));
    Value *rounded = opset_emit(conversion, OP_Add, nullptr, VALUES(total, full_count));
    Value *part = opset_emit(conversion, OP_Div, nullptr, VALUES(rounded, divisor));
    Value *covered = opset_emit(conversion, OP_Mul, nullptr, VALUES(part, full_count));
    Value *last = opset_emit(conversion, OP_Sub, nullptr, VALUES(total, covered));
    int64_t *indices = NEW_ARRAY(conversion->rewriter->scratch, int64_t, count);
    indices[count - 1] = 1;
    node_set_operand(node, 1, opset_emit_selection(conversion, part, last, indices, (int)count));
    return true;
}

static bool remove_pad_axes(Conversion *conversion) {
    OpContext context = opset_make_context(conversion);
    IntList axes;
    int rank;
    ListState state = op_read_int_list(&context, nullptr, 3, &axes);
    if (state == LIST_ABSENT) return true;
    if (!state) return opset_refuse(conversion, "axes that are not constant need opset 18");
    TRY(opset_require_rank(conversion, 0, &rank));
    int64_t indices[2 * MAX_RANK];
    for (int i = 0; i < 2 * rank; i++) indices[i] = 2 * (int64_t)axes.count;
    for (int i = 0, axis; i < axes.count; i++) {
        if (!op_normalize_axis(axes.items[i], rank, &axis))
            return opset_refuse(conversion, "an axis is out of range for rank %d", rank);
        indices[axis] = i;
        indices[rank + axis] = axes.count + i;
    }
    Value *zero = opset_emit_ints(conversion, INTS(0));
    node_set_operand(
        conversion->node, 1,
        opset_emit_selection(conversion, opset_get_operand(conversion, 1), zero, indices, 2 * rank));
    opset_remove_operand(conversion, 3);
    return true;
}

static bool is_within_size(const Conversion *conversion, const Expr *amount, const Expr *size) {
    return sym_is_constant(amount) && amount->constant >= 0 &&
           sym_is_at_least(conversion->rewriter->analysis->symbols, size, amount);
}

static bool replace_wrap_padding(Conversion *conversion) {
    if (!opset_has_string(conversion, "mode", "wrap")) return true;
    OpContext context = opset_make_context(conversion);
    const AbstractValue *data = opset_get_input(conversion, 0);
    ExprList pads;
    bool is_known = op_read_pads(&context, data->rank, &pads);
    for (int i = 0; is_known && i < pads.count; i++)
        is_known = is_within_size(conversion, pads.items[i], data->dims[i % data->rank]);
    if (!is_known)
        return opset_refuse(conversion, "the mode \"wrap\" needs opset 19, unless the pads are constants "
                                        "between 0 and the sizes of their axes");
    Value *result = opset_get_operand(conversion, 0);
    for (int axis = 0; axis < data->rank; axis++) {
        int64_t before = pads.items[axis]->constant, after = pads.items[data->rank + axis]->constant;
        Value *parts[3];
        size_t count = 0;
        if (before) parts[count++] = opset_emit_slice(conversion, result, axis, -before, INT64_MAX);
        parts[count++] = result;
        if (after) parts[count++] = opset_emit_slice(conversion, result, axis, 0, after);
        if (count > 1)
            result = opset_emit(conversion, OP_Concat, opset_make_int_attrs(conversion, "axis", axis), parts,
                                count);
    }
    return opset_replace_node(conversion, OP_Identity, nullptr, VALUES(result));
}

static bool rename_scatter(Conversion *conversion) {
    Node *node = conversion->node;
    bool is_upgrade = node_get_opcode(node) == OP_Scatter;
    TRY(is_upgrade || normalize_axes(conversion));
    node_set_op(node, graph_get_known_op(node->scope->graph, is_upgrade ? OP_ScatterElements : OP_Scatter));
    return true;
}

static bool check_scatter_reduction(Conversion *conversion) {
    if (!opset_has_string(conversion, "reduction", "max") &&
        !opset_has_string(conversion, "reduction", "min"))
        return true;
    return opset_refuse(conversion, "the reduction \"%s\" needs opset 18",
                        opset_get_string(conversion, "reduction"));
}

// Copies a sequence by appending a tensor and erasing it again.
static bool replace_sequence_identity(Conversion *conversion) {
    const AbstractValue *sequence = opset_get_input(conversion, 0);
    if (sequence->kind != TYPE_SEQUENCE) return true;
    if (!sequence->item || !dtype_is_numeric(sequence->item->dtype))
        return opset_refuse(conversion, "a sequence without a known numeric dtype needs opset 14");
    int64_t sizes[MAX_RANK];
    for (int i = 0; i < sequence->item->rank; i++) sizes[i] = 1;
    Value *item = opset_emit_constant(conversion, sequence->item->dtype, MAX(sequence->item->rank, 0), sizes,
                                      &(int64_t){});
    Value *longer =
        opset_emit(conversion, OP_SequenceInsert, nullptr, VALUES(opset_get_operand(conversion, 0), item));
    return opset_replace_node(conversion, OP_SequenceErase, nullptr, VALUES(longer));
}

// From opset 18 on, the input need not be an optional.
static bool resolve_optional(Conversion *conversion) {
    Value *input = opset_get_operand(conversion, 0);
    TypeKind kind = abstract_value_get(input)->kind;
    if (input && kind != TYPE_TENSOR && kind != TYPE_SEQUENCE) return true;
    if (node_get_opcode(conversion->node) == OP_OptionalHasElement)
        input = opset_emit_scalar(conversion, DT_BOOL, input != nullptr);
    return opset_replace_node(conversion, OP_Identity, nullptr, VALUES(input));
}

// Before opset 11, the branches of an If must give the same shapes.
static bool check_branch_shapes(Conversion *conversion) {
    const Scope *first = conversion->node->bodies, *second = first ? first->next_body : nullptr;
    for (uint32_t i = 0; second && i < conversion->node->output_count; i++) {
        const AbstractValue *a = abstract_value_get(node_get_operand(first->output, i)),
                            *b = abstract_value_get(node_get_operand(second->output, i));
        bool differ = a->rank >= 0 && b->rank >= 0 && a->rank != b->rank;
        for (int axis = 0; a->rank == b->rank && axis < a->rank; axis++)
            differ |=
                sym_provably_differ(conversion->rewriter->analysis->symbols, a->dims[axis], b->dims[axis]);
        if (differ)
            return opset_refuse(conversion, "branches that differ in the shape of output %u need opset 11",
                                i);
    }
    return true;
}

const Adapter opset_shape_adapters[] = {
    {OPS(OP_If), 11, "convert-if", .downgrade = check_branch_shapes},
    {OPS(OP_Slice), 10, "convert-slice", .downgrade = remove_slice_steps},
    {OPS(OP_Slice), 11, "normalize-axes", .downgrade = normalize_slice_axes},
    {OPS(OP_ArgMax, OP_ArgMin, OP_Compress, OP_Concat, OP_Flatten, OP_Hardmax, OP_LogSoftmax, OP_Softmax,
         OP_Split, OP_Squeeze, OP_Unsqueeze, OP_ReduceL1, OP_ReduceL2, OP_ReduceLogSum, OP_ReduceLogSumExp,
         OP_ReduceMax, OP_ReduceMean, OP_ReduceMin, OP_ReduceProd, OP_ReduceSum, OP_ReduceSumSquare),
     11, "normalize-axes", .downgrade = normalize_axes},
    {OPS(OP_Scatter, OP_ScatterElements), 11, "convert-scatter", rename_scatter, rename_scatter},
    {OPS(OP_Identity), 14, "convert-identity", .downgrade = replace_sequence_identity},
    {OPS(OP_Reshape), 14, "convert-reshape", .downgrade = remove_allowzero},
    {OPS(OP_Shape), 15, "convert-shape", .downgrade = slice_shape},
    {OPS(OP_OptionalGetElement, OP_OptionalHasElement), 18, "convert-optional",
     .downgrade = resolve_optional},
    {OPS(OP_Pad), 18, "convert-pad", .downgrade = remove_pad_axes},
    {OPS(OP_ScatterElements, OP_ScatterND), 18, "convert-scatter", .downgrade = check_scatter_reduction},
    {OPS(OP_Split), 18, "convert-split", add_output_count, remove_output_count},
    {OPS(OP_Pad), 19, "convert-pad", .downgrade = replace_wrap_padding},
    {},
};
