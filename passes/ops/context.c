#include "ops/context.h"

static const Attrs *resolve_attr_references(const Analysis *analysis, const Attrs *attrs) {
    const Attrs *resolved = attrs;
    for (size_t i = 0; i < attrs_count(attrs) && analysis->call_attrs; i++)
        if (attrs->items[i].reference)
            resolved =
                attrs_resolve_reference(analysis->arena, resolved, &attrs->items[i], analysis->call_attrs);
    return resolved;
}

OpContext op_make_context(Analysis *analysis, Node *node) {
    return (OpContext){.analysis = analysis,
                       .symbols = analysis->symbols,
                       .node = node,
                       .code = node_get_opcode(node),
                       .attrs = resolve_attr_references(analysis, node->attrs),
                       .opset = scope_get_opset(node->scope, "")};
}

AbstractValue *op_set_output(OpContext *context, size_t port, DType dtype, int rank) {
    if (rank > MAX_RANK || rank < 0) rank = -1;
    context->outputs[port] =
        (AbstractValue){.kind = TYPE_TENSOR,
                        .dtype = dtype,
                        .rank = rank,
                        .dims = NEW_ARRAY(context->analysis->arena, const Expr *, MAX(rank, 0))};
    return &context->outputs[port];
}

AbstractValue *op_set_output_dims(OpContext *context, size_t port, DType dtype, int rank,
                                  const Expr *const *dims) {
    AbstractValue *output = op_set_output(context, port, dtype, rank);
    for (int i = 0; i < output->rank; i++) output->dims[i] = dims[i];
    return output;
}

AbstractValue *op_set_output_like(OpContext *context, size_t port, DType dtype, const AbstractValue *shape) {
    return op_set_output_dims(context, port, dtype, shape->rank, shape->dims);
}

bool op_normalize_axis(int64_t axis, int rank, int *normalized) {
    MATCH(rank > 0 && axis >= -rank && axis < rank);
    *normalized = (int)(axis < 0 ? axis + rank : axis);
    return true;
}

const Expr *abstract_value_get_dim(const AbstractValue *tensor, int64_t axis) {
    int normalized;
    return op_normalize_axis(axis, tensor->rank, &normalized) ? tensor->dims[normalized] : nullptr;
}

const Expr *op_make_constant_dim(const OpContext *context, int64_t value) {
    return sym_make_constant(context->symbols, value);
}

const Expr *op_merge_dims(const Expr *a, const Expr *b) {
    return !a || (b && !sym_is_constant(a) &&
                  (sym_is_constant(b) || (a->has_anonymous_symbol && !b->has_anonymous_symbol)))
               ? b
               : a;
}

DType op_get_common_dtype(const OpContext *context, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (op_get_input(context, i)->dtype) return op_get_input(context, i)->dtype;
    return DT_UNDEFINED;
}

ListState op_read_expr_list(const OpContext *context, const char *attr_name, size_t input_index,
                            ExprList *list) {
    const Attr *attr = attr_name ? attrs_find_list(context->attrs, attr_name, ATTR_INT) : nullptr;
    list->count = 0;
    if (!attr && !op_has_input(context, input_index))
        return attr_name && attrs_find(context->attrs, attr_name) ? LIST_UNKNOWN : LIST_ABSENT;
    int64_t count =
        attr ? (int64_t)attr->count : abstract_value_count_elements(op_get_input(context, input_index));
    if (count < 0 || count > (int64_t)COUNT_OF(list->items)) return LIST_UNKNOWN;
    const Expr **elements =
        attr ? nullptr : abstract_value_get_elements(context->analysis, op_get_input(context, input_index));
    for (; list->count < count; list->count++)
        list->items[list->count] = attr       ? op_make_constant_dim(context, attr->ints[list->count])
                                   : elements ? elements[list->count]
                                              : nullptr;
    return LIST_KNOWN;
}

ListState op_read_int_list(const OpContext *context, const char *attr_name, size_t input_index,
                           IntList *list) {
    ExprList exprs;
    ListState state = op_read_expr_list(context, attr_name, input_index, &exprs);
    for (list->count = 0; list->count < exprs.count; list->count++) {
        if (!sym_is_constant(exprs.items[list->count])) return LIST_UNKNOWN;
        list->items[list->count] = exprs.items[list->count]->constant;
    }
    return state;
}

bool op_make_axis_mask(const IntList *axes, int rank, bool *mask) {
    MATCH(rank >= 0 && rank <= MAX_RANK);
    memset(mask, 0, (size_t)rank);
    for (int i = 0, axis; i < axes->count; i++) {
        MATCH(op_normalize_axis(axes->items[i], rank, &axis) && !mask[axis]);
        mask[axis] = true;
    }
    return true;
}

bool abstract_value_get_scalar(Analysis *analysis, const AbstractValue *tensor, double *value) {
    MATCH(tensor->literal && tensor->literal->count == 1 && dtype_is_numeric(tensor->dtype));
    *value =
        element_get_double(tensor->dtype, abstract_value_load_data(analysis, tensor, analysis->arena), 0);
    return true;
}

void op_broadcast_dims(const OpContext *context, const Expr **dims, int rank, const Expr *const *shape,
                       int shape_rank) {
    for (int i = 1; i <= shape_rank && i <= rank; i++) {
        op_require_broadcast(context, dims[rank - i], shape[shape_rank - i]);
        dims[rank - i] = sym_broadcast(context->symbols, dims[rank - i], shape[shape_rank - i]);
    }
}

const Expr *op_get_scalar_input(const OpContext *context, size_t input_index) {
    const AbstractValue *input = op_get_input(context, input_index);
    const Expr **elements = abstract_value_count_elements(input) == 1
                                ? abstract_value_get_elements(context->analysis, input)
                                : nullptr;
    return elements ? elements[0] : nullptr;
}
