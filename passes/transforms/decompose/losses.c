// Decompositions of the losses and of the window functions.
#include "transforms/decompose/emitter.h"

#include <math.h>

static Value *reduce_all_axes(Emitter *emitter, OpCode code, Value *value, int rank) {
    int64_t axes[MAX_RANK];
    for (int i = 0; i < rank; i++) axes[i] = i;
    return emitter_reduce(emitter, code, value, false, axes, (size_t)rank);
}

// Emits the loss of `log_probabilities`, whose axis 1 is the class, with the node's targets and class
// weights.
static Value *emit_loss(Emitter *emitter, Value *log_probabilities) {
    Value *targets = emitter_cast(emitter, emitter_get_operand(emitter, 1), DT_INT64), *is_ignored = nullptr;
    if (attrs_find(emitter->context.attrs, "ignore_index")) {
        int64_t ignored_index = op_get_int_attr(&emitter->context, "ignore_index");
        Value *ignored = emitter_add_ints(emitter, &ignored_index, 1);
        is_ignored = EMIT(emitter, Equal, targets, ignored);
        Value *first_class = emitter_add_scalar(emitter, targets, 0);
        targets = EMIT(emitter, Where, is_ignored, first_class, targets);
    }
    Value *indices = emitter_unsqueeze(emitter, targets, INTS(1));
    Value *losses = emitter_add_node(emitter, OP_GatherElements, emitter_set_int(emitter, nullptr, "axis", 1),
                                     VALUES(log_probabilities, indices));
    losses = EMIT(emitter, Neg, emitter_squeeze(emitter, losses, INTS(1)));
    Value *weights = emitter_widen(emitter, emitter_get_operand(emitter, 2));
    if (weights) weights = emitter_gather(emitter, weights, 0, targets);
    losses = emitter_apply_optional(emitter, OP_Mul, losses, weights);
    if (is_ignored) {
        Value *zero = emitter_add_scalar(emitter, losses, 0);
        if (!weights) weights = emitter_add_scalar(emitter, losses, 1);
        weights = EMIT(emitter, Where, is_ignored, zero, weights);
        losses = EMIT(emitter, Where, is_ignored, zero, losses);
    }
    const char *reduction = op_get_string_attr(&emitter->context, "reduction");
    bool is_mean = string_equal(reduction, "mean");
    if (!string_equal(reduction, "none"))
        losses = reduce_all_axes(emitter, is_mean && !weights ? OP_ReduceMean : OP_ReduceSum, losses,
                                 emitter->rank - 1);
    if (is_mean && weights)
        losses =
            EMIT(emitter, Div, losses, reduce_all_axes(emitter, OP_ReduceSum, weights, emitter->rank - 1));
    return emitter_cast_to_result(emitter, losses);
}

static Value *emit_likelihood_loss(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank >= 2, "the rank of its operand is unknown, or less than 2");
    return emit_loss(emitter, emitter_widen(emitter, emitter->input));
}

static Value *emit_cross_entropy_loss(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank >= 2, "the rank of its operand is unknown, or less than 2");
    Value *scores = emitter_widen(emitter, emitter->input);
    Value *shifted = EMIT(emitter, Sub, scores, emitter_reduce(emitter, OP_ReduceMax, scores, true, INTS(1)));
    Value *sum = emitter_reduce(emitter, OP_ReduceSum, EMIT(emitter, Exp, shifted), true, INTS(1));
    Value *log_probabilities = EMIT(emitter, Sub, shifted, EMIT(emitter, Log, sum));
    if (emitter_is_output_used(emitter, 1))
        emitter->results[1] = emitter_cast(emitter, log_probabilities, emitter->dtype);
    return emit_loss(emitter, log_probabilities);
}

// Emits a0 - a1 * cos(angle) + a2 * cos(2 * angle), where the angle makes one turn over the window.
static Value *emit_cosine_window(Emitter *emitter, double a0, double a1, double a2) {
    DType dtype = abstract_value_get_result(emitter->node)->dtype;
    REQUIRE(emitter, dtype_is_float(dtype) && dtype != DT_FLOAT64,
            "its output is not a float of at most 32 bits");
    Value *size = emitter_cast(emitter, emitter->input, DT_FLOAT32);
    Value *zero = emitter_add_scalar(emitter, size, 0), *one = emitter_add_scalar(emitter, size, 1);
    Value *period = op_get_int_attr(&emitter->context, "periodic") ? size : EMIT(emitter, Sub, size, one);
    Value *angles = emitter_apply_scalar(emitter, OP_Mul, EMIT(emitter, Range, zero, size, one), 2 * M_PI);
    angles = EMIT(emitter, Div, angles, period);
    Value *window = emitter_apply_scalar(emitter, OP_Mul, EMIT(emitter, Cos, angles), -a1);
    window = emitter_apply_scalar(emitter, OP_Add, window, a0);
    if (a2 != 0) {
        Value *harmonic = EMIT(emitter, Cos, emitter_apply_scalar(emitter, OP_Mul, angles, 2));
        window = EMIT(emitter, Add, window, emitter_apply_scalar(emitter, OP_Mul, harmonic, a2));
    }
    return emitter_cast_to_result(emitter, window);
}

static Value *emit_hann_window(Emitter *emitter) {
    return emit_cosine_window(emitter, 0.5, 0.5, 0);
}

static Value *emit_hamming_window(Emitter *emitter) {
    return emit_cosine_window(emitter, 25.0 / 46, 21.0 / 46, 0);
}

static Value *emit_blackman_window(Emitter *emitter) {
    return emit_cosine_window(emitter, 0.42, 0.5, 0.08);
}

const Decomposition decompose_losses[] = {
    {OP_NegativeLogLikelihoodLoss, emit_likelihood_loss},
    {OP_SoftmaxCrossEntropyLoss, emit_cross_entropy_loss},
    {OP_HannWindow, emit_hann_window},
    {OP_HammingWindow, emit_hamming_window},
    {OP_BlackmanWindow, emit_blackman_window},
    {},
};
