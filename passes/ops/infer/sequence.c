// Shape rules of sequences and optionals.
//
// The `item` of a sequence describes each of its tensors. An anonymous size in `item` may differ between the
// tensors, so it is replaced by a new symbol whenever a tensor is extracted.
#include "ops/infer/rules.h"

static void set_container_output(OpContext *context, TypeKind kind, DType dtype, const AbstractValue *item) {
    context->outputs[0] = (AbstractValue){.kind = kind,
                                          .dtype = dtype,
                                          .rank = -1,
                                          .item = item ? CLONE(context->analysis->arena, item, 1) : nullptr};
}

AbstractValue infer_sequence_element(Analysis *analysis, const AbstractValue *sequence) {
    if (sequence->kind != TYPE_SEQUENCE || !sequence->item)
        return (AbstractValue){.kind = TYPE_TENSOR, .dtype = sequence->dtype, .rank = -1};
    AbstractValue item = abstract_value_widen(analysis, sequence->item, UINT32_MAX);
    for (int i = 0; i < item.rank; i++)
        if (item.dims[i]->has_anonymous_symbol)
            item.dims[i] = sym_make_symbol(analysis->symbols, nullptr, sym_estimate(item.dims[i]));
    return item;
}

void infer_sequence_construct(OpContext *context) {
    if (context->code == OP_SequenceEmpty) {
        set_container_output(context, TYPE_SEQUENCE,
                             dtype_from_number(attrs_get_int(context->attrs, "dtype", DT_FLOAT32)), nullptr);
        return;
    }
    bool is_insert = context->code == OP_SequenceInsert;
    AbstractValue item =
        abstract_value_widen(context->analysis, op_get_input(context, is_insert), UINT32_MAX);
    for (uint32_t i = 1; !is_insert && i < context->node->operand_count; i++)
        item = abstract_value_join(context->analysis, &item, op_get_input(context, i));
    set_container_output(context, TYPE_SEQUENCE, item.dtype, &item);
    if (is_insert)
        context->outputs[0] =
            abstract_value_join(context->analysis, context->outputs, op_get_input(context, 0));
}

void infer_sequence_at(OpContext *context) {
    context->outputs[0] = infer_sequence_element(context->analysis, op_get_input(context, 0));
}

void infer_sequence_length(OpContext *context) {
    op_set_output(context, 0, DT_INT64, 0);
}

void infer_split_to_sequence(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int axis;
    AbstractValue item = {.kind = TYPE_TENSOR, .dtype = x->dtype, .rank = -1};
    // With a scalar "split" and keepdims=0, ONNX Runtime drops the axis and the specification keeps it.
    bool is_ambiguous = op_has_input(context, 1) && op_get_input(context, 1)->rank != 1 &&
                        !op_get_int_attr(context, "keepdims");
    if (!is_ambiguous && op_read_axis(context, x->rank, &axis)) {
        item = abstract_value_widen(context->analysis, x, UINT32_MAX);
        item.dims[axis] = op_has_input(context, 1) ? sym_make_symbol(context->symbols, nullptr, 1)
                                                   : op_make_constant_dim(context, 1);
        if (!op_has_input(context, 1) && !op_get_int_attr(context, "keepdims"))
            memmove(&item.dims[axis], &item.dims[axis + 1], (size_t)(--item.rank - axis) * sizeof *item.dims);
    }
    set_container_output(context, TYPE_SEQUENCE, x->dtype, &item);
}

void infer_concat_from_sequence(OpContext *context) {
    AbstractValue item = infer_sequence_element(context->analysis, op_get_input(context, 0));
    int new_axis_count = attrs_get_int(context->attrs, "new_axis", 0) != 0, axis;
    bool is_known =
        item.rank >= 0 && op_read_axis_or_default(context, INT64_MAX, item.rank + new_axis_count, &axis);
    AbstractValue *output = op_set_output(context, 0, item.dtype, is_known ? item.rank + new_axis_count : -1);
    for (int i = 0; is_known && i < output->rank; i++)
        output->dims[i] = i == axis ? nullptr : item.dims[i - (new_axis_count && i > axis)];
}

void infer_optional(OpContext *context) {
    const Attr *type = attrs_find(context->attrs, "type");
    bool is_typed = type && type->kind == ATTR_TYPE && type->count;
    AbstractValue item =
        op_has_input(context, 0)
            ? abstract_value_widen(context->analysis, op_get_input(context, 0), UINT32_MAX)
            : abstract_value_from_type(context->analysis, is_typed ? type->types[0] : nullptr, false);
    set_container_output(context, TYPE_OPTIONAL, DT_UNDEFINED, &item);
}

void infer_optional_get_element(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    context->outputs[0] = x->kind == TYPE_OPTIONAL && x->item ? *x->item : *x;
}

void infer_optional_has_element(OpContext *context) {
    op_set_output(context, 0, DT_BOOL, 0);
}
