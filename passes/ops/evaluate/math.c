// Evaluators of reductions, scans and matrix products.
#include "ops/evaluate/array.h"

#include <float.h>
#include <math.h>

// A product with more multiplications is not folded, since a runtime computes it much faster.
constexpr double MAX_MULTIPLICATIONS = 1e8;

// Allocates an accumulator with the shape of `prototype`. Floats are accumulated in float64, and rounded at
// the end.
static Array allocate_accumulator(const Evaluation *evaluation, const Array *prototype) {
    Array accumulator = *prototype;
    if (dtype_is_float(prototype->dtype)) accumulator.dtype = DT_FLOAT64;
    accumulator.element_size = (size_t)dtype_count_bytes(accumulator.dtype, 1);
    accumulator.data = arena_alloc(evaluation->scratch, (size_t)accumulator.count, accumulator.element_size);
    return accumulator;
}

// Computes the term that each input element contributes to the reduction.
static bool compute_reduction_terms(const Evaluation *evaluation, Array *terms) {
    const Array *x = evaluation->inputs;
    OpCode code = evaluation->context->code;
    *terms = allocate_accumulator(evaluation, x);
    if (!dtype_is_float(x->dtype)) {
        // Runtimes compute the other integer reductions in floating point, with differing results.
        array_copy_elements(terms, 0, x, 0, x->count);
        return code == OP_ReduceSum || code == OP_ReduceProd || code == OP_ReduceMax || code == OP_ReduceMin;
    }
    for (int64_t i = 0; i < x->count; i++) {
        array_poll_cancellation(i);
        double value = array_get_double(x, i);
        MATCH(!isnan(value) && (code != OP_ReduceLogSumExp || fabs(value) < 700));
        if (code == OP_ReduceL2 || code == OP_ReduceSumSquare) value *= value;
        // A runtime's float32 accumulator could overflow where the double here does not.
        MATCH(x->dtype == DT_FLOAT64 || code == OP_ReduceMax || code == OP_ReduceMin || isinf(value) ||
              fabs(value) * (double)x->count <= FLT_MAX);
        array_store_double(terms, i,
                           code == OP_ReduceL1          ? fabs(value)
                           : code == OP_ReduceLogSumExp ? exp(value)
                                                        : value);
    }
    return true;
}

static double finish_reduction(OpCode code, double total, double count) {
    if (code == OP_ReduceLogSum || code == OP_ReduceLogSumExp) return log(total);
    if (code == OP_ReduceMean) return total / count;
    return code == OP_ReduceL2 ? sqrt(total) : total;
}

bool evaluate_reduce(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs;
    OpCode code = evaluation->context->code, combining_op = code == OP_ReduceProd  ? OP_Mul
                                                            : code == OP_ReduceMax ? OP_Max
                                                            : code == OP_ReduceMin ? OP_Min
                                                                                   : OP_Add;
    bool reduced[MAX_RANK], has_reduced_axis = false;
    Array terms, kept_shape = *x;
    MATCH(x->count && dtype_is_numeric(x->dtype) &&
          op_read_reduced_axes(evaluation->context, x->rank, reduced) &&
          compute_reduction_terms(evaluation, &terms));
    for (int i = 0; i < x->rank; i++) {
        has_reduced_axis |= reduced[i];
        if (reduced[i]) kept_shape.dims[i] = 1;
    }
    // Runtimes disagree on whether reducing no axis still squares, or takes logarithms.
    MATCH(has_reduced_axis || !x->rank);
    Array totals = allocate_accumulator(evaluation, output);
    bool *is_initialized = NEW_ARRAY(evaluation->scratch, bool, output->count);
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < x->count; offset++, array_advance_index(index, x)) {
        array_poll_cancellation(offset);
        int64_t target_offset = array_get_broadcast_offset(&kept_shape, index, x->rank);
        if (is_initialized[target_offset])
            MATCH(array_accumulate_element(combining_op, &totals, target_offset, &terms, offset));
        else
            array_copy_elements(&totals, target_offset, &terms, offset, 1);
        is_initialized[target_offset] = true;
    }
    if (!dtype_is_float(x->dtype)) array_copy_elements(output, 0, &totals, 0, output->count);
    for (int64_t i = 0; i < output->count && dtype_is_float(x->dtype); i++)
        array_store_double(
            output, i,
            finish_reduction(code, array_get_double(&totals, i), (double)x->count / (double)output->count));
    return true;
}

// The one-dimensional slices of an array along one axis.
typedef struct {
    int64_t count;  // of the slices
    int64_t length; // the elements per slice
    int64_t stride; // the distance between consecutive elements of a slice
} AxisSlices;

static AxisSlices get_axis_slices(const Array *x, int axis) {
    return (AxisSlices){.count = x->count ? x->count / x->dims[axis] : 0,
                        .length = x->dims[axis],
                        .stride = array_multiply_sizes(x, axis + 1, x->rank)};
}

static int64_t get_slice_offset(const AxisSlices *slices, int64_t slice, int64_t i) {
    return (slice / slices->stride * slices->length + i) * slices->stride + slice % slices->stride;
}

bool evaluate_arg_extremum(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs;
    int axis, sign = evaluation->context->code == OP_ArgMax ? 1 : -1;
    MATCH(x->count && dtype_is_numeric(x->dtype) && x->dtype != DT_UINT64 &&
          op_read_axis(evaluation->context, x->rank, &axis));
    AxisSlices slices = get_axis_slices(x, axis);
    bool selects_last = attrs_get_int(evaluation->context->attrs, "select_last_index", 0);
    for (int64_t slice = 0; slice < slices.count; slice++) {
        int64_t best_index = 0;
        for (int64_t i = 0; i < slices.length; i++) {
            array_poll_cancellation(slice * slices.length + i);
            int64_t a = get_slice_offset(&slices, slice, i), b = get_slice_offset(&slices, slice, best_index);
            MATCH(!isnan(array_get_double(x, a)));
            int order = dtype_is_float(x->dtype) ? COMPARE(array_get_double(x, a), array_get_double(x, b))
                                                 : COMPARE(array_get_integer(x, a), array_get_integer(x, b));
            if (order == sign || (!order && selects_last)) best_index = i;
        }
        element_set_integer(DT_INT64, evaluation->outputs->data, slice, best_index);
    }
    return true;
}

bool evaluate_softmax(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs;
    bool is_flattened = evaluation->context->opset < 13;
    int axis;
    MATCH(x->count && dtype_is_float(x->dtype) && op_read_axis(evaluation->context, x->rank, &axis));
    AxisSlices slices = is_flattened ? (AxisSlices){.count = array_multiply_sizes(x, 0, axis),
                                                    .length = array_multiply_sizes(x, axis, x->rank),
                                                    .stride = 1}
                                     : get_axis_slices(x, axis);
    for (int64_t slice = 0; slice < slices.count; slice++) {
        double max_value = -INFINITY, total = 0;
        for (int64_t i = 0; i < slices.length; i++)
            max_value = fmax(max_value, array_get_double(x, get_slice_offset(&slices, slice, i)));
        for (int64_t i = 0; i < slices.length; i++)
            total += exp(array_get_double(x, get_slice_offset(&slices, slice, i)) - max_value);
        MATCH(isfinite(total));
        for (int64_t i = 0; i < slices.length; i++) {
            array_poll_cancellation(slice * slices.length + i);
            int64_t offset = get_slice_offset(&slices, slice, i);
            double shifted = array_get_double(x, offset) - max_value;
            array_store_double(evaluation->outputs, offset,
                               evaluation->context->code == OP_Softmax ? exp(shifted) / total
                                                                       : shifted - log(total));
        }
    }
    return true;
}

bool evaluate_cumulative(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs;
    bool is_sum = evaluation->context->code == OP_CumSum,
         is_reverse = attrs_get_int(evaluation->context->attrs, "reverse", 0),
         is_exclusive = attrs_get_int(evaluation->context->attrs, "exclusive", 0);
    int64_t axis;
    MATCH(evaluation->inputs[1].count == 1 && array_read_index(&evaluation->inputs[1], 0, x->rank, &axis));
    AxisSlices slices = get_axis_slices(x, (int)axis);
    for (int64_t slice = 0; slice < slices.count; slice++) {
        for (int64_t i = 0, previous = 0; i < slices.length; i++) {
            array_poll_cancellation(slice * slices.length + i);
            int64_t offset = get_slice_offset(&slices, slice, is_reverse ? slices.length - 1 - i : i);
            if (i)
                array_copy_elements(output, offset, output, previous, 1);
            else
                MATCH(array_store_double(output, offset, !is_sum));
            MATCH((is_exclusive && !i) || array_accumulate_element(is_sum ? OP_Add : OP_Mul, output, offset,
                                                                   x, is_exclusive ? previous : offset));
            previous = offset;
        }
    }
    return true;
}

static double compute_dot_product(const Array *a, int64_t a_start, int64_t a_step, const Array *b,
                                  int64_t b_start, int64_t b_step, int64_t length) {
    cancellation_check();
    double total = 0;
    for (int64_t k = 0; k < length; k++)
        total += array_get_double(a, a_start + k * a_step) * array_get_double(b, b_start + k * b_step);
    return total;
}

static bool can_fold_product(const Evaluation *evaluation, int64_t a_inner_size, int64_t b_inner_size) {
    return dtype_is_float(evaluation->inputs->dtype) &&
           evaluation->inputs[1].dtype == evaluation->inputs->dtype && a_inner_size == b_inner_size &&
           (double)evaluation->outputs->count * (double)a_inner_size <= MAX_MULTIPLICATIONS;
}

bool evaluate_matmul(const Evaluation *evaluation) {
    Array a = evaluation->inputs[0], b = evaluation->inputs[1], batch = *evaluation->outputs;
    MATCH(a.rank >= 1 && a.rank <= MAX_RANK && b.rank >= 1 && b.rank <= MAX_RANK);
    int64_t inner_size = a.dims[a.rank - 1], row_count = a.rank > 1 ? a.dims[a.rank - 2] : 1,
            column_count = b.rank > 1 ? b.dims[b.rank - 1] : 1;
    MATCH(can_fold_product(evaluation, inner_size, b.dims[MAX(b.rank - 2, 0)]));
    a.rank = MAX(a.rank - 2, 0);
    b.rank = MAX(b.rank - 2, 0);
    batch.rank = MAX(a.rank, b.rank);
    MATCH(array_can_broadcast_to(&a, &batch) && array_can_broadcast_to(&b, &batch));
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < batch.count; array_advance_index(index, &batch)) {
        int64_t a_start = array_get_broadcast_offset(&a, index, batch.rank) * row_count * inner_size,
                b_start = array_get_broadcast_offset(&b, index, batch.rank) * inner_size * column_count;
        for (int64_t i = 0; i < row_count * column_count; i++)
            array_store_double(evaluation->outputs, offset++,
                               compute_dot_product(&a, a_start + i / column_count * inner_size, 1, &b,
                                                   b_start + i % column_count, column_count, inner_size));
    }
    return true;
}

bool evaluate_gemm(const Evaluation *evaluation) {
    const Array *a = evaluation->inputs, *b = &evaluation->inputs[1], *c = &evaluation->inputs[2],
                *output = evaluation->outputs;
    const Attrs *attrs = evaluation->context->attrs;
    bool transpose_a = attrs_get_int(attrs, "transA", 0), transpose_b = attrs_get_int(attrs, "transB", 0);
    MATCH(a->rank == 2 && b->rank == 2 &&
          can_fold_product(evaluation, a->dims[!transpose_a], b->dims[transpose_b]));
    MATCH(!c->data || (array_can_broadcast_to(c, output) && c->dtype == a->dtype));
    int64_t inner_size = a->dims[!transpose_a], index[MAX_RANK] = {};
    double alpha = op_get_float_attr(evaluation->context, "alpha"),
           beta = op_get_float_attr(evaluation->context, "beta");
    for (int64_t offset = 0; offset < output->count; offset++, array_advance_index(index, output)) {
        double product = compute_dot_product(
            a, index[0] * (transpose_a ? 1 : inner_size), transpose_a ? output->dims[0] : 1, b,
            index[1] * (transpose_b ? inner_size : 1), transpose_b ? 1 : output->dims[1], inner_size);
        array_store_double(output, offset,
                           alpha * product +
                               (c->data && beta != 0
                                    ? beta * array_get_double(c, array_get_broadcast_offset(c, index, 2))
                                    : 0));
    }
    return true;
}
