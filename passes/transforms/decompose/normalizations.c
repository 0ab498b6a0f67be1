// Decompositions of normalisations. The statistics of 16-bit floats are computed in float32, since their
// squares overflow, and the variance is that of the centred values, which avoids cancellation.
#include "transforms/decompose/emitter.h"

// The axes over which statistics are computed.
typedef struct {
    int64_t items[MAX_RANK];
    size_t count;
} Axes;

typedef struct {
    Value *normalized, *mean, *deviation;
} Statistics;

static Axes make_axis_range(int first, int end) {
    Axes axes = {};
    for (int axis = first; axis < end; axis++) axes.items[axes.count++] = axis;
    return axes;
}

static double get_epsilon(const Emitter *emitter) {
    return op_get_float_attr(&emitter->context, "epsilon");
}

static Statistics emit_statistics(Emitter *emitter, Value *x, const Axes *axes, bool is_centered,
                                  double epsilon) {
    Statistics result = {};
    if (is_centered) {
        result.mean = emitter_reduce(emitter, OP_ReduceMean, x, true, axes->items, axes->count);
        x = EMIT(emitter, Sub, x, result.mean);
    }
    Value *variance =
        emitter_reduce(emitter, OP_ReduceMean, EMIT(emitter, Mul, x, x), true, axes->items, axes->count);
    result.deviation = EMIT(emitter, Sqrt, emitter_apply_scalar(emitter, OP_Add, variance, epsilon));
    result.normalized = EMIT(emitter, Div, x, result.deviation);
    return result;
}

// Converts `value` to the dtype of `like`, and appends `trailing_rank` axes of size 1.
static Value *align_parameter(Emitter *emitter, Value *value, const Value *like, int trailing_rank) {
    if (!value) return nullptr;
    int64_t sizes[MAX_RANK] = {-1};
    for (int i = 1; i <= trailing_rank; i++) sizes[i] = 1;
    value = emitter_cast(emitter, value, abstract_value_get(like)->dtype);
    return trailing_rank ? emitter_reshape(emitter, value, sizes, (size_t)trailing_rank + 1) : value;
}

// Applies the operands 1 and 2 as scale and bias, and converts to the result's dtype.
static Value *emit_scale_and_bias(Emitter *emitter, Value *x, int trailing_rank) {
    x = EMIT(emitter, Mul, x, align_parameter(emitter, emitter_get_operand(emitter, 1), x, trailing_rank));
    Value *bias = align_parameter(emitter, emitter_get_operand(emitter, 2), x, trailing_rank);
    return emitter_cast_to_result(emitter, emitter_apply_optional(emitter, OP_Add, x, bias));
}

static void set_statistic_output(Emitter *emitter, size_t index, Value *value, bool is_inverted) {
    // A nested node has only the outputs that its parent uses.
    if (!emitter_is_output_used(emitter, index)) return;
    if (is_inverted) value = EMIT(emitter, Reciprocal, value);
    DType dtype = op_get_dtype_attr(&emitter->context, "stash_type");
    emitter->results[index] = emitter_cast(emitter, value, dtype);
}

// LayerNormalization, RMSNormalization and SimplifiedLayerNormalization.
static Value *emit_layer_norm(Emitter *emitter) {
    bool is_centered = emitter->context.code == OP_LayerNormalization;
    int64_t axis = op_get_int_attr(&emitter->context, "axis");
    if (axis >= 0) axis -= emitter->rank;
    REQUIRE(emitter, axis < 0 && -axis <= (emitter->rank < 0 ? MAX_RANK : emitter->rank),
            "its axis is out of range, or the rank of its operand is unknown");
    Axes axes = make_axis_range((int)axis, 0);
    Value *x = op_get_dtype_attr(&emitter->context, "stash_type") == DT_FLOAT64
                   ? emitter_cast(emitter, emitter->input, DT_FLOAT64)
                   : emitter_widen(emitter, emitter->input);
    Statistics statistics = emit_statistics(emitter, x, &axes, is_centered, get_epsilon(emitter));
    if (is_centered) set_statistic_output(emitter, 1, statistics.mean, false);
    set_statistic_output(emitter, is_centered ? 2 : 1, statistics.deviation, true);
    return emit_scale_and_bias(emitter, statistics.normalized, 0);
}

// SkipLayerNormalization and SkipSimplifiedLayerNormalization.
static Value *emit_skip_layer_norm(Emitter *emitter) {
    bool is_centered = emitter->context.code == MS_SkipLayerNormalization;
    Value *sum = EMIT(emitter, Add, emitter_widen(emitter, emitter->input),
                      emitter_widen(emitter, emitter_get_operand(emitter, 1)));
    sum = emitter_apply_optional(emitter, OP_Add, sum,
                                 emitter_widen(emitter, emitter_get_operand(emitter, is_centered ? 4 : 3)));
    if (emitter_is_output_used(emitter, 3)) emitter->results[3] = emitter_cast_to_result(emitter, sum);
    Value *scale = emitter_widen(emitter, emitter_get_operand(emitter, 2));
    Value *bias = is_centered ? emitter_widen(emitter, emitter_get_operand(emitter, 3)) : nullptr;
    const Attrs *attrs = emitter_set_float(emitter, nullptr, "epsilon", get_epsilon(emitter));
    OpCode code = is_centered ? OP_LayerNormalization : OP_RMSNormalization;
    return emitter_cast_to_result(emitter, emitter_add_node(emitter, code, attrs, VALUES(sum, scale, bias)));
}

static Value *emit_embedding(Emitter *emitter, size_t table_index, Value *ids) {
    Value *table = emitter_get_operand(emitter, table_index);
    return table && ids ? emitter_widen(emitter, emitter_gather(emitter, table, 0, ids)) : nullptr;
}

// Its second output is the number of unmasked tokens of each sequence.
static Value *emit_embed_layer_norm(Emitter *emitter) {
    Value *positions = emitter_get_operand(emitter, 8), *mask = emitter_get_operand(emitter, 7);
    if (!positions) positions = emitter_add_indices(emitter, emitter->input, 1);
    Value *sum =
        EMIT(emitter, Add, emit_embedding(emitter, 2, emitter->input), emit_embedding(emitter, 3, positions));
    sum = emitter_apply_optional(emitter, OP_Add, sum,
                                 emit_embedding(emitter, 4, emitter_get_operand(emitter, 1)));
    if (emitter_is_output_used(emitter, 1) && mask) {
        Value *is_unmasked =
            emitter_cast(emitter, emitter_apply_scalar(emitter, OP_Equal, mask, 1), DT_INT32);
        emitter->results[1] = emitter_reduce(emitter, OP_ReduceSum, is_unmasked, false, INTS(1));
    }
    if (emitter_is_output_used(emitter, 2)) emitter->results[2] = emitter_cast_to_result(emitter, sum);
    const Attrs *attrs = emitter_set_float(emitter, nullptr, "epsilon", get_epsilon(emitter));
    return emitter_cast_to_result(
        emitter, emitter_add_node(emitter, OP_LayerNormalization, attrs,
                                  VALUES(sum, emitter_widen(emitter, emitter_get_operand(emitter, 5)),
                                         emitter_widen(emitter, emitter_get_operand(emitter, 6)))));
}

static Value *emit_rms_norm_by_standard(Emitter *emitter) {
    const Attrs *attrs = emitter_set_float(emitter, nullptr, "epsilon", get_epsilon(emitter));
    attrs = emitter_set_int(emitter, attrs, "axis", op_get_int_attr(&emitter->context, "axis"));
    return emitter_add_node(emitter, OP_RMSNormalization, attrs,
                            VALUES(emitter->input, emitter_get_operand(emitter, 1)));
}

static Value *emit_instance_norm(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank > 2, "the rank of its operand is unknown or below 3");
    Axes axes = make_axis_range(2, emitter->rank);
    Statistics statistics =
        emit_statistics(emitter, emitter_widen(emitter, emitter->input), &axes, true, get_epsilon(emitter));
    return emit_scale_and_bias(emitter, statistics.normalized, emitter->rank - 2);
}

// Normalises `x`, whose second axis has the channels, as [batch, group_count, rest].
static Value *emit_normalized_groups(Emitter *emitter, Value *x, int64_t group_count) {
    REQUIRE(emitter, group_count > 0, "its number of groups is not positive");
    Value *groups = emitter_reshape(emitter, emitter_widen(emitter, x), INTS(0, group_count, -1));
    return emit_statistics(emitter, groups, &(Axes){.items = {2}, .count = 1}, true, get_epsilon(emitter))
        .normalized;
}

// Before opset 21, the scale and the bias have an element for each group, not for each channel.
static Value *emit_group_norm(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank >= 2, "the rank of its operand is unknown or below 2");
    Value *groups =
        emit_normalized_groups(emitter, emitter->input, op_get_int_attr(&emitter->context, "num_groups"));
    if (emitter->context.opset < 21)
        return emitter_reshape_like(emitter, emit_scale_and_bias(emitter, groups, 1), emitter->input);
    return emit_scale_and_bias(emitter, emitter_reshape_like(emitter, groups, emitter->input),
                               emitter->rank - 2);
}

static Value *emit_batch_norm(Emitter *emitter) {
    bool is_training = op_get_int_attr(&emitter->context, "training_mode") ||
                       (emitter->context.opset < 14 && emitter->node->output_count > 1);
    REQUIRE(emitter, !is_training && attrs_get_int(emitter->node->attrs, "spatial", 1),
            "it is in training mode, or not spatial");
    REQUIRE(emitter, emitter->rank >= 2, "the rank of its operand is unknown or below 2");
    Value *x = emitter_widen(emitter, emitter->input), *parameters[5];
    for (size_t i = 1; i < COUNT_OF(parameters); i++)
        parameters[i] = align_parameter(emitter, emitter_get_operand(emitter, i), x, emitter->rank - 2);
    Value *deviation =
        EMIT(emitter, Sqrt, emitter_apply_scalar(emitter, OP_Add, parameters[4], get_epsilon(emitter)));
    Value *scaled = EMIT(emitter, Mul, EMIT(emitter, Sub, x, parameters[3]),
                         EMIT(emitter, Div, parameters[1], deviation));
    return emitter_cast_to_result(emitter, EMIT(emitter, Add, scaled, parameters[2]));
}

// A vector of zeros stays zero.
static Value *emit_lp_norm(Emitter *emitter) {
    int64_t order = op_get_int_attr(&emitter->context, "p"),
            axis = op_get_int_attr(&emitter->context, "axis");
    REQUIRE(emitter, order == 1 || order == 2, "its attribute p is neither 1 nor 2");
    Value *x = emitter_widen(emitter, emitter->input);
    Value *norm = emitter_reduce(emitter, order == 1 ? OP_ReduceL1 : OP_ReduceL2, x, true, &axis, 1);
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Equal, norm, 0),
                                       emitter_add_scalar(emitter, x, 0), EMIT(emitter, Div, x, norm)));
}

static Value *emit_mean_variance_norm(Emitter *emitter) {
    constexpr double EPSILON = 1e-9; // from the operator's function body
    const Attr *listed = attrs_find_list(emitter->node->attrs, "axes", ATTR_INT);
    Axes axes = {.items = {0, 2, 3}, .count = listed ? listed->count : 3};
    REQUIRE(emitter, axes.count && axes.count <= MAX_RANK, "its list of axes is empty or too long");
    if (listed) memcpy(axes.items, listed->ints, axes.count * sizeof(int64_t));
    Value *x = emitter_widen(emitter, emitter->input);
    Statistics statistics = emit_statistics(emitter, x, &axes, true, 0);
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Div, EMIT(emitter, Sub, x, statistics.mean),
                                       emitter_apply_scalar(emitter, OP_Add, statistics.deviation, EPSILON)));
}

const Decomposition decompose_normalizations[] = {
    {OP_LayerNormalization, emit_layer_norm},
    {OP_RMSNormalization, emit_layer_norm},
    {OP_SimplifiedLayerNormalization, emit_layer_norm},
    {OP_SimplifiedLayerNormalization, emit_rms_norm_by_standard},
    {MS_SkipLayerNormalization, emit_skip_layer_norm},
    {MS_SkipSimplifiedLayerNormalization, emit_skip_layer_norm},
    {MS_EmbedLayerNormalization, emit_embed_layer_norm},
    {OP_InstanceNormalization, emit_instance_norm},
    {OP_GroupNormalization, emit_group_norm},
    {OP_BatchNormalization, emit_batch_norm},
    {OP_LpNormalization, emit_lp_norm},
    {OP_MeanVarianceNormalization, emit_mean_variance_norm},
    {},
};
