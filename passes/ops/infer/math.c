// Shape rules of reductions, matrix products, losses and Fourier transforms.
#include "ops/einsum.h"
#include "ops/infer/rules.h"

#include <ctype.h>

void infer_reduce(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    DType dtype = context->code == OP_ArgMax || context->code == OP_ArgMin ? DT_INT64 : x->dtype;
    bool keeps_dims = op_get_int_attr(context, "keepdims"), reduced[MAX_RANK];
    if (!op_read_reduced_axes(context, x->rank, reduced)) {
        op_set_output(context, 0, dtype, keeps_dims ? x->rank : -1);
        return;
    }
    const Expr *dims[MAX_RANK];
    int rank = 0;
    for (int i = 0; i < x->rank; i++)
        if (keeps_dims || !reduced[i])
            dims[rank++] = reduced[i] ? op_make_constant_dim(context, 1) : x->dims[i];
    AbstractValue *output = op_set_output_dims(context, 0, dtype, rank, dims);
    if (context->code != OP_ReduceProd || x->rank != 1 || !reduced[0] || !x->elements) return;
    output->elements = NEW(context->analysis->arena, const Expr *);
    output->elements[0] = abstract_value_drop_overflow(
        sym_multiply_all(context->symbols, x->elements, (int)abstract_value_count_elements(x)), dtype);
}

void infer_top_k(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    const Expr *k = op_has_input(context, 1)
                        ? op_get_scalar_input(context, 1)
                        : op_make_constant_dim(context, attrs_get_int(context->attrs, "k", -1));
    AbstractValue *values = op_set_output_like(context, 0, x->dtype, x);
    int axis;
    if (op_read_axis(context, x->rank, &axis))
        values->dims[axis] = k ? k : sym_make_symbol(context->symbols, nullptr, 1);
    op_set_output_like(context, 1, DT_INT64, values);
}

static DType get_product_dtype(const OpContext *context) {
    if (context->code == OP_MatMulInteger) return DT_INT32;
    if (context->code == OP_QLinearMatMul) return op_get_input(context, 7)->dtype;
    if (context->code == MS_MatMulIntegerToFloat) return op_get_input(context, 2)->dtype;
    return op_get_common_dtype(context, context->code == MS_DynamicQuantizeMatMul ? 1 : 2);
}

void infer_matmul(OpContext *context) {
    const AbstractValue *a = op_get_input(context, 0),
                        *b = op_get_input(context, context->code == OP_QLinearMatMul ? 3 : 1);
    bool transposes_batch =
        attrs_get_int(context->attrs, "transBatchA", 0) || attrs_get_int(context->attrs, "transBatchB", 0);
    op_set_output(context, 0, get_product_dtype(context), -1);
    if (a->rank < 1 || b->rank < 1 || transposes_batch) return;
    op_require_equal(
        context, "the inner sizes",
        abstract_value_get_dim(a, a->rank > 1 && attrs_get_int(context->attrs, "transA", 0) ? -2 : -1),
        abstract_value_get_dim(b, b->rank > 1 && !attrs_get_int(context->attrs, "transB", 0) ? -2 : -1));
    int rank = MAX(MAX(a->rank, b->rank) - 2, 0);
    const Expr *dims[MAX_RANK];
    for (int i = 0; i < rank; i++) dims[i] = op_make_constant_dim(context, 1);
    op_broadcast_dims(context, dims, rank, a->dims, a->rank - 2);
    op_broadcast_dims(context, dims, rank, b->dims, b->rank - 2);
    if (a->rank > 1)
        dims[rank++] = abstract_value_get_dim(a, attrs_get_int(context->attrs, "transA", 0) ? -1 : -2);
    if (b->rank > 1)
        dims[rank++] = abstract_value_get_dim(b, attrs_get_int(context->attrs, "transB", 0) ? -2 : -1);
    op_set_output_dims(context, 0, get_product_dtype(context), rank, dims);
}

static void infer_gemm_output(OpContext *context, DType dtype, const AbstractValue *b,
                              const AbstractValue *bias) {
    const AbstractValue *a = op_get_input(context, 0);
    bool transposes_a = attrs_get_int(context->attrs, "transA", 0),
         transposes_b = attrs_get_int(context->attrs, "transB", 0);
    const AbstractValue *output = OP_SET_OUTPUT_DIMS(
        context, 0, dtype, abstract_value_get_dim(a, transposes_a), abstract_value_get_dim(b, !transposes_b));
    op_require_equal(context, "the inner sizes", abstract_value_get_dim(a, !transposes_a),
                     abstract_value_get_dim(b, transposes_b));
    for (int axis = -2; axis < 0; axis++)
        op_require_broadcast_to(context, "the sizes of the bias and the product",
                                abstract_value_get_dim(bias, axis), abstract_value_get_dim(output, axis));
}

void infer_gemm(OpContext *context) {
    infer_gemm_output(context, op_get_common_dtype(context, 3), op_get_input(context, 1),
                      op_get_input(context, 2));
}

void infer_quantized_gemm(OpContext *context) {
    infer_gemm_output(context, op_has_input(context, 8) ? op_get_input(context, 8)->dtype : DT_FLOAT32,
                      op_get_input(context, 3), op_get_input(context, 6));
}

void infer_einsum(OpContext *context) {
    Einsum einsum;
    char implicit[COUNT_OF(einsum.sizes) + 2] = ".", *end = implicit + 1;
    const Expr *dims[2 * MAX_RANK];
    int rank = 0;
    op_set_output(context, 0, op_get_input(context, 0)->dtype, -1);
    if (!einsum_parse_equation(context, &einsum)) return;
    for (size_t label = 0; label < COUNT_OF(einsum.sizes); label++)
        if (einsum.use_counts[label] == 1) *end++ = (char)label;
    for (const char *cursor = *einsum.remainder ? einsum.remainder : implicit; *cursor && rank <= MAX_RANK;
         cursor++) {
        if (isalpha((unsigned char)*cursor) && *cursor > 0) dims[rank++] = einsum.sizes[(int)*cursor];
        for (; *cursor == '.' && einsum.batch_rank; einsum.batch_rank--)
            dims[rank++] = einsum.batch[MAX_RANK - einsum.batch_rank];
    }
    op_set_output_dims(context, 0, op_get_input(context, 0)->dtype, rank, dims);
}

void infer_det(OpContext *context) {
    op_set_output_dims(context, 0, op_get_input(context, 0)->dtype, op_get_input(context, 0)->rank - 2,
                       op_get_input(context, 0)->dims);
}

void infer_loss(OpContext *context) {
    DType dtype = op_get_input(context, 0)->dtype;
    if (string_equal(op_get_string_attr(context, "reduction"), "none"))
        op_set_output_like(context, 0, dtype, op_get_input(context, 1));
    else
        op_set_output(context, 0, dtype, 0);
    op_require_equal(context, "the batch sizes", abstract_value_get_dim(op_get_input(context, 0), 0),
                     abstract_value_get_dim(op_get_input(context, 1), 0));
    op_set_output_like(context, 1, dtype, op_get_input(context, 0));
}

static const Expr *count_frequency_bins(const OpContext *context, const Expr *length) {
    if (!op_get_int_attr(context, "onesided")) return length;
    return sym_scale(context->symbols, sym_divide(context->symbols, length, op_make_constant_dim(context, 2)),
                     1, 1);
}

void infer_dft(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    const Expr *requested_axis =
        op_has_input(context, 2)
            ? op_get_scalar_input(context, 2)
            : op_make_constant_dim(context, context->opset >= 20 ? -2 : op_get_int_attr(context, "axis"));
    bool has_real_output =
        attrs_get_int(context->attrs, "inverse", 0) && attrs_get_int(context->attrs, "onesided", 0);
    int axis;
    op_set_output(context, 0, x->dtype, x->rank);
    if (has_real_output || !sym_is_constant(requested_axis) ||
        !op_normalize_axis(requested_axis->constant, x->rank, &axis))
        return;
    AbstractValue *output = op_set_output_like(context, 0, x->dtype, x);
    output->dims[axis] = count_frequency_bins(
        context, op_has_input(context, 1) ? op_get_scalar_input(context, 1) : x->dims[axis]);
    output->dims[x->rank - 1] = op_make_constant_dim(context, 2);
}

void infer_stft(OpContext *context) {
    const AbstractValue *signal = op_get_input(context, 0);
    const Expr *length = op_has_input(context, 3) ? op_get_scalar_input(context, 3)
                                                  : abstract_value_get_dim(op_get_input(context, 2), 0);
    const Expr *step_count = sym_divide(
        context->symbols, sym_subtract(context->symbols, abstract_value_get_dim(signal, 1), length),
        op_get_scalar_input(context, 1));
    OP_SET_OUTPUT_DIMS(context, 0, signal->dtype, abstract_value_get_dim(signal, 0),
                       sym_scale(context->symbols, step_count, 1, 1), count_frequency_bins(context, length),
                       op_make_constant_dim(context, 2));
}
