// Shape rules of operators whose output shape comes from attributes or from the values of inputs.
#include "ops/infer/rules.h"

#include <math.h>

// A Constant is imported as a Const, unless it holds strings or refers to an attribute of its function's
// caller.
void infer_constant(OpContext *context) {
    const Attr *value = attrs_count(context->attrs) == 1 ? context->attrs->items : nullptr;
    if (!value || (!value->count && !value->is_list)) return;
    int64_t count = (int64_t)value->count;
    if (value->kind == ATTR_TENSOR && !value->is_list)
        context->outputs[0] = abstract_value_from_literal(context->analysis, value->tensors[0]);
    if (value->kind == ATTR_STRING)
        op_set_output_dims(context, 0, DT_STRING, value->is_list,
                           (const Expr *[]){op_make_constant_dim(context, count)});
    if (value->kind != ATTR_INT && value->kind != ATTR_FLOAT) return;
    DType dtype = value->kind == ATTR_INT ? DT_INT64 : DT_FLOAT32;
    context->outputs[0] = abstract_value_from_literal(
        context->analysis,
        literal_new(&context->analysis->computed_weights, dtype, value->is_list, &count, value->items));
}

static void set_output_from_list(OpContext *context, DType dtype, const char *attr_name, size_t input_index) {
    ExprList sizes;
    bool is_known = op_read_expr_list(context, attr_name, input_index, &sizes) == LIST_KNOWN;
    op_set_output_dims(context, 0, dtype, is_known ? sizes.count : -1, sizes.items);
}

void infer_constant_of_shape(OpContext *context) {
    const Literal *value = attrs_get_tensor(context->attrs, "value");
    set_output_from_list(context, value ? value->dtype : DT_FLOAT32, nullptr, 0);
}

void infer_random(OpContext *context) {
    set_output_from_list(context, op_get_dtype_attr(context, "dtype"), "shape", NO_INPUT);
}

void infer_tensor_like(OpContext *context) {
    op_set_output_like(
        context, 0,
        dtype_from_number(attrs_get_int(context->attrs, "dtype", op_get_input(context, 0)->dtype)),
        op_get_input(context, 0));
}

void infer_multinomial(OpContext *context) {
    OP_SET_OUTPUT_DIMS(context, 0, op_get_dtype_attr(context, "dtype"),
                       abstract_value_get_dim(op_get_input(context, 0), 0),
                       op_make_constant_dim(context, op_get_int_attr(context, "sample_size")));
}

static const Expr *compute_float_range_size(const OpContext *context) {
    double start, limit, delta;
    Analysis *analysis = context->analysis;
    if (!abstract_value_get_scalar(analysis, op_get_input(context, 0), &start) ||
        !abstract_value_get_scalar(analysis, op_get_input(context, 1), &limit) ||
        !abstract_value_get_scalar(analysis, op_get_input(context, 2), &delta))
        return nullptr;
    double size = ceil((limit - start) / delta);
    // Runtimes compute in single or double precision, and the results can differ near an integer.
    if (!(fabs(size) < INT32_MAX) || size != ceilf(((float)limit - (float)start) / (float)delta))
        return nullptr;
    return op_make_constant_dim(context, (int64_t)MAX(size, 0));
}

void infer_range(OpContext *context) {
    AbstractValue *output = op_set_output(context, 0, op_get_input(context, 0)->dtype, 1);
    const Expr *delta = op_get_scalar_input(context, 2),
               *span = sym_subtract(context->symbols, op_get_scalar_input(context, 1),
                                    op_get_scalar_input(context, 0));
    if (dtype_is_float(output->dtype) && dtype_get_bit_width(output->dtype) > 16)
        output->dims[0] = compute_float_range_size(context);
    if (!sym_is_constant(delta) || delta->constant == INT64_MIN) return;
    int64_t sign = delta->constant < 0 ? -1 : 1;
    output->dims[0] =
        sym_divide_ceil(context->symbols,
                        sym_make_max(context->symbols, sym_scale(context->symbols, span, sign, 0),
                                     op_make_constant_dim(context, 0)),
                        sign * delta->constant);
}

void infer_window_function(OpContext *context) {
    OP_SET_OUTPUT_DIMS(context, 0, op_get_dtype_attr(context, "output_datatype"),
                       op_get_scalar_input(context, 0));
}

void infer_mel_weight_matrix(OpContext *context) {
    const Expr *bin_count = sym_scale(
        context->symbols,
        sym_divide(context->symbols, op_get_scalar_input(context, 1), op_make_constant_dim(context, 2)), 1,
        1);
    OP_SET_OUTPUT_DIMS(context, 0, op_get_dtype_attr(context, "output_datatype"), bin_count,
                       op_get_scalar_input(context, 0));
}

void infer_one_hot(OpContext *context) {
    const AbstractValue *indices = op_get_input(context, 0);
    int axis;
    double depth;
    bool is_known = indices->rank >= 0 && op_read_axis(context, indices->rank + 1, &axis);
    AbstractValue *output =
        op_set_output(context, 0, op_get_input(context, 2)->dtype, is_known ? indices->rank + 1 : -1);
    if (!is_known || output->rank < 0) return;
    for (int i = 0; i < indices->rank; i++) output->dims[i + (i >= axis)] = indices->dims[i];
    output->dims[axis] = abstract_value_get_scalar(context->analysis, op_get_input(context, 1), &depth) &&
                                 fabs(depth) < INT32_MAX
                             ? op_make_constant_dim(context, (int64_t)depth)
                             : op_get_scalar_input(context, 1);
}

void infer_non_zero(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    // Runtimes disagree on the output shape for a scalar input.
    AbstractValue *output = OP_SET_OUTPUT_DIMS(
        context, 0, DT_INT64, x->rank > 0 ? op_make_constant_dim(context, x->rank) : nullptr, nullptr);
    if (!x->literal || !dtype_is_numeric(x->dtype) || x->literal->blob->size > CHUNK_BYTES) return;
    const void *data = abstract_value_load_data(context->analysis, x, context->analysis->scratch);
    int64_t count = 0;
    for (int64_t i = 0; i < x->literal->count; i++) count += element_get_double(x->dtype, data, i) != 0;
    output->dims[1] = op_make_constant_dim(context, count);
}

void infer_unique(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    const Expr *count = sym_make_symbol(context->symbols, nullptr, 1),
               *inverse_size = x->rank < 0 ? nullptr : sym_multiply_all(context->symbols, x->dims, x->rank);
    int axis;
    if (!attrs_find(context->attrs, "axis")) {
        OP_SET_OUTPUT_DIMS(context, 0, x->dtype, count);
    } else {
        inverse_size = abstract_value_get_dim(x, attrs_get_int(context->attrs, "axis", 0));
        AbstractValue *output = op_set_output_like(context, 0, x->dtype, x);
        if (op_read_axis(context, x->rank, &axis)) output->dims[axis] = count;
    }
    for (size_t port = 1; port < 4; port++)
        OP_SET_OUTPUT_DIMS(context, port, DT_INT64, port == 2 ? inverse_size : count);
}

// StringNormalizer, StringSplit and TfIdfVectorizer keep the sizes of their input, except for a last size
// that depends on the strings.
void infer_string_operator(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int rank = x->rank < 0 ? -1 : x->rank + (context->code == OP_StringSplit);
    AbstractValue *output =
        op_set_output(context, 0, context->code == OP_TfIdfVectorizer ? DT_FLOAT32 : DT_STRING, rank);
    for (int i = 0; i + 1 < output->rank; i++) output->dims[i] = x->dims[i];
    op_set_output_like(context, 1, DT_INT64, x);
    const Attr *indexes = attrs_find_list(context->attrs, "ngram_indexes", ATTR_INT);
    int64_t max_index = -1;
    for (size_t i = 0; indexes && i < indexes->count; i++) max_index = MAX(max_index, indexes->ints[i]);
    if (indexes && output->rank > 0)
        output->dims[output->rank - 1] =
            sym_scale(context->symbols, op_make_constant_dim(context, max_index), 1, 1);
}
