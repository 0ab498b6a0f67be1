// Decompositions of reductions, global pools and Softmax. Sums of 16-bit floats are computed in float32.
#include "transforms/decompose/emitter.h"

#include <float.h>

// The axes that a node reduces.
typedef struct {
    int64_t axes[MAX_RANK];
    size_t count;
    bool keeps_dims;
} Reduction;

static Reduction read_reduction(Emitter *emitter) {
    Reduction reduction = {.keeps_dims = op_get_int_attr(&emitter->context, "keepdims")};
    bool is_reduced[MAX_RANK];
    if (emitter->rank < 0 || !op_read_reduced_axes(&emitter->context, emitter->rank, is_reduced)) {
        emitter_fail(emitter, "its axes or the rank of its operand are unknown");
        return reduction;
    }
    for (int axis = 0; axis < emitter->rank; axis++)
        if (is_reduced[axis]) reduction.axes[reduction.count++] = axis;
    // Runtimes disagree on whether the elementwise part still applies.
    if (!reduction.count && emitter->rank) emitter_fail(emitter, "it reduces no axis");
    return reduction;
}

static Value *apply_reduction(Emitter *emitter, OpCode code, Value *value, const Reduction *reduction) {
    return emitter_reduce(emitter, code, value, reduction->keeps_dims, reduction->axes, reduction->count);
}

// Returns the number of elements that each result combines, as a scalar with the dtype of `like`.
static Value *emit_element_count(Emitter *emitter, const Reduction *reduction, const Value *like) {
    Value *count = emitter_add_ints(emitter, INTS(1));
    for (size_t i = 0; i < reduction->count; i++) {
        Value *size = emitter_add_size(emitter, emitter->input, (int)reduction->axes[i]);
        count = i ? EMIT(emitter, Mul, count, size) : size;
    }
    return emitter_cast(emitter, emitter_squeeze(emitter, count, INTS(0)), abstract_value_get(like)->dtype);
}

static Value *emit_mean(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    Reduction reduction = read_reduction(emitter);
    Value *sum = apply_reduction(emitter, OP_ReduceSum, emitter_widen(emitter, emitter->input), &reduction);
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Div, sum, emit_element_count(emitter, &reduction, sum)));
}

static Value *emit_sum_by_mean(Emitter *emitter) {
    REQUIRE(emitter,
            dtype_is_float(emitter->dtype) &&
                abstract_value_count_elements(abstract_value_get(emitter->input)) > 0,
            "its operand is not floating-point, or may be empty");
    Reduction reduction = read_reduction(emitter);
    Value *mean = apply_reduction(emitter, OP_ReduceMean, emitter_widen(emitter, emitter->input), &reduction);
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Mul, mean, emit_element_count(emitter, &reduction, mean)));
}

static Value *emit_sum_by_matmul(Emitter *emitter) {
    Reduction reduction = read_reduction(emitter);
    int64_t size = emitter_get_static_size(emitter->input, -1);
    REQUIRE(emitter, reduction.count == 1 && reduction.axes[0] == emitter->rank - 1 && size > 0,
            "it does not reduce only the last axis, with a static size");
    Value *x = emitter_widen(emitter, emitter->input);
    Value *ones = emitter_add_splat(emitter, abstract_value_get(x)->dtype, 2, (int64_t[]){size, 1}, 1);
    Value *sum = EMIT(emitter, MatMul, x, ones);
    return emitter_cast_to_result(emitter,
                                  reduction.keeps_dims ? sum : emitter_squeeze(emitter, sum, INTS(-1)));
}

// ReduceL1, ReduceL2, ReduceSumSquare and ReduceLogSum.
static Value *emit_mapped_sum(Emitter *emitter) {
    OpCode code = emitter->context.code;
    Reduction reduction = read_reduction(emitter);
    Value *x = emitter_widen(emitter, emitter->input);
    if (code == OP_ReduceL1) x = EMIT(emitter, Abs, x);
    if (code == OP_ReduceL2 || code == OP_ReduceSumSquare) x = EMIT(emitter, Mul, x, x);
    Value *sum = apply_reduction(emitter, OP_ReduceSum, x, &reduction);
    if (code == OP_ReduceL2) sum = EMIT(emitter, Sqrt, sum);
    if (code == OP_ReduceLogSum) sum = EMIT(emitter, Log, sum);
    return emitter_cast_to_result(emitter, sum);
}

static Value *emit_log_sum_exp(Emitter *emitter) {
    Reduction reduction = read_reduction(emitter);
    Value *x = emitter_widen(emitter, emitter->input);
    Value *max = emitter_reduce(emitter, OP_ReduceMax, x, true, reduction.axes, reduction.count);
    // An infinite shift would give NaN.
    double limit =
        emitter->dtype == DT_FLOAT64 && emitter_get_opset(emitter, OP_Clip) >= 11 ? DBL_MAX : FLT_MAX;
    Value *shift = emitter_clip(emitter, max, -limit, limit);
    Value *sum = emitter_reduce(emitter, OP_ReduceSum, EMIT(emitter, Exp, EMIT(emitter, Sub, x, shift)), true,
                                reduction.axes, reduction.count);
    Value *result = EMIT(emitter, Add, EMIT(emitter, Log, sum), shift);
    if (!reduction.keeps_dims) result = emitter_squeeze(emitter, result, reduction.axes, reduction.count);
    return emitter_cast_to_result(emitter, result);
}

// ReduceMin and ReduceMax.
static Value *emit_extremum(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    Reduction reduction = read_reduction(emitter);
    OpCode opposite = emitter->context.code == OP_ReduceMin ? OP_ReduceMax : OP_ReduceMin;
    return EMIT(emitter, Neg,
                apply_reduction(emitter, opposite, EMIT(emitter, Neg, emitter->input), &reduction));
}

static Value *emit_arg_min(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    REQUIRE(emitter, emitter->context.opset == emitter_get_opset(emitter, OP_ArgMax),
            "its attributes depend on the opset");
    return emitter_add_node(emitter, OP_ArgMax, emitter->node->attrs,
                            VALUES(EMIT(emitter, Neg, emitter->input)));
}

static Value *emit_global_pool(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank > 2, "the rank of its operand is unknown or below 3");
    Reduction reduction = {.keeps_dims = true};
    for (int axis = 2; axis < emitter->rank; axis++) reduction.axes[reduction.count++] = axis;
    return apply_reduction(emitter, emitter->context.code == OP_GlobalMaxPool ? OP_ReduceMax : OP_ReduceMean,
                           emitter->input, &reduction);
}

// Softmax and LogSoftmax. Before opset 13 they cover every axis from "axis" on.
static Value *emit_softmax(Emitter *emitter) {
    int axis = (int)op_get_int_attr(&emitter->context, "axis");
    REQUIRE(emitter,
            axis == -1 || (emitter->rank >= 0 && op_read_axis(&emitter->context, emitter->rank, &axis)),
            "the rank of its operand is unknown");
    Reduction reduction = {.axes = {axis}, .count = 1, .keeps_dims = true};
    for (int next = axis + 1; emitter->context.opset < 13 && axis >= 0 && next < emitter->rank; next++)
        reduction.axes[reduction.count++] = next;
    Value *x = emitter_widen(emitter, emitter->input);
    Value *shifted = EMIT(emitter, Sub, x, apply_reduction(emitter, OP_ReduceMax, x, &reduction));
    Value *powers = EMIT(emitter, Exp, shifted),
          *sum = apply_reduction(emitter, OP_ReduceSum, powers, &reduction);
    return emitter_cast_to_result(emitter, emitter->context.code == OP_Softmax
                                               ? EMIT(emitter, Div, powers, sum)
                                               : EMIT(emitter, Sub, shifted, EMIT(emitter, Log, sum)));
}

const Decomposition decompose_reductions[] = {
    {OP_ReduceMean, emit_mean},
    {OP_ReduceSum, emit_sum_by_mean},
    {OP_ReduceSum, emit_sum_by_matmul},
    {OP_ReduceL1, emit_mapped_sum},
    {OP_ReduceL2, emit_mapped_sum},
    {OP_ReduceSumSquare, emit_mapped_sum},
    {OP_ReduceLogSum, emit_mapped_sum},
    {OP_ReduceLogSumExp, emit_log_sum_exp},
    {OP_ReduceMin, emit_extremum},
    {OP_ReduceMax, emit_extremum},
    {OP_ArgMin, emit_arg_min},
    {OP_GlobalAveragePool, emit_global_pool},
    {OP_GlobalMaxPool, emit_global_pool},
    {OP_Softmax, emit_softmax},
    {OP_LogSoftmax, emit_softmax},
    {},
};
