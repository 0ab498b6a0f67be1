// Decompositions of elementwise arithmetic, comparisons and logic.
#include "transforms/decompose/emitter.h"

#include <math.h>

// Repeated squaring loses about one unit in the last place for each unit of the exponent.
static constexpr double MAX_EXPANDED_EXPONENT = 32;

static Value *get_second(const Emitter *emitter) {
    return emitter_get_operand(emitter, 1);
}

static Value *emit_identity(Emitter *emitter) {
    REQUIRE(emitter,
            rewriter_can_replace_uses(emitter->emission->rewriter, emitter->node->outputs, emitter->input),
            "an output of the graph or body needs it");
    return emitter->input;
}

static Value *emit_dropout(Emitter *emitter) {
    REQUIRE(emitter, !op_can_use_training_mode(emitter->node), "it may be in training mode");
    return emitter->input;
}

static Value *emit_cast_like(Emitter *emitter) {
    DType dtype = abstract_value_get(get_second(emitter))->dtype;
    REQUIRE(emitter, dtype, "the dtype of its second operand is unknown");
    if (dtype_is_numeric(dtype) || dtype == DT_STRING) return emitter_cast(emitter, emitter->input, dtype);
    REQUIRE(emitter, emitter->context.opset == emitter_get_opset(emitter, OP_Cast) || !emitter->node->attrs,
            "its attributes depend on the opset");
    return emitter_add_node(emitter, OP_Cast, emitter_set_int(emitter, emitter->node->attrs, "to", dtype),
                            &emitter->input, 1);
}

static Value *emit_neg_by_mul(Emitter *emitter) {
    return emitter_apply_scalar(emitter, OP_Mul, emitter->input, -1);
}

static Value *emit_neg_by_sub(Emitter *emitter) {
    return EMIT(emitter, Sub, emitter_add_scalar(emitter, emitter->input, -0.0), emitter->input);
}

static Value *emit_add_or_sub(Emitter *emitter) {
    return emitter_add_node(emitter, emitter->context.code == OP_Add ? OP_Sub : OP_Add, nullptr,
                            VALUES(emitter->input, EMIT(emitter, Neg, get_second(emitter))));
}

static Value *emit_div(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operands are not floating-point");
    Value *reciprocal = EMIT(emitter, Reciprocal, emitter_widen(emitter, get_second(emitter)));
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Mul, emitter_widen(emitter, emitter->input), reciprocal));
}

static Value *emit_reciprocal_by_div(Emitter *emitter) {
    return EMIT(emitter, Div, emitter_add_scalar(emitter, emitter->input, 1), emitter->input);
}

// Reciprocal and Sqrt.
static Value *emit_as_pow(Emitter *emitter) {
    return emitter_apply_scalar(emitter, OP_Pow, emitter->input, emitter->context.code == OP_Sqrt ? 0.5 : -1);
}

// Reads operand `index` if it is one constant that does not raise the rank of the other operand.
static bool read_broadcast_scalar(Emitter *emitter, size_t index, double *number) {
    const Value *operand = emitter_get_operand(emitter, index);
    int other_rank = op_get_input(&emitter->context, 1 - index)->rank;
    return emitter_read_scalar(emitter, operand, number) &&
           abstract_value_get(operand)->rank <= MAX(other_rank, 0);
}

static Value *emit_pow_by_products(Emitter *emitter) {
    double exponent;
    REQUIRE(emitter, read_broadcast_scalar(emitter, 1, &exponent), "its exponent is not one constant");
    double magnitude = fabs(exponent);
    bool has_root = magnitude != floor(magnitude);
    REQUIRE(emitter,
            magnitude <= MAX_EXPANDED_EXPONENT && 2 * magnitude == floor(2 * magnitude) &&
                (dtype_is_float(emitter->dtype) || (exponent >= 0 && !has_root)),
            "its exponent %g has no expansion into products", exponent);
    if (exponent == 0)
        return EMIT(emitter, Expand, emitter_add_scalar(emitter, emitter->input, 1),
                    EMIT(emitter, Shape, emitter->input));
    bool is_rounded_once = exponent == 0.5 || exponent == 2 || magnitude == 1;
    Value *base = is_rounded_once ? emitter->input : emitter_widen(emitter, emitter->input);
    Value *product = has_root ? EMIT(emitter, Sqrt, base) : nullptr;
    for (int bits = (int)magnitude; bits; bits >>= 1) {
        if (bits & 1) product = emitter_apply_optional(emitter, OP_Mul, base, product);
        if (bits > 1) base = EMIT(emitter, Mul, base, base);
    }
    if (exponent < 0) product = EMIT(emitter, Reciprocal, product);
    return is_rounded_once ? product : emitter_cast_to_result(emitter, product);
}

// exp(y * log(x)) is x^y if x is positive, or if y is not an integer, so that a negative x gives NaN.
static Value *emit_pow_by_exp(Emitter *emitter) {
    double base, exponent;
    bool has_positive_base =
        emitter_read_scalar(emitter, emitter->input, &base) && base > 0 && base != 1 && isfinite(base);
    bool has_fraction = emitter_read_scalar(emitter, get_second(emitter), &exponent) &&
                        exponent != floor(exponent) && 2 * exponent != floor(2 * exponent);
    REQUIRE(emitter, dtype_is_float(emitter->dtype) && (has_positive_base || has_fraction),
            "its base may be negative");
    Value *logarithm = EMIT(emitter, Log, emitter_widen(emitter, emitter->input));
    Value *factor = emitter_cast(emitter, get_second(emitter), abstract_value_get(logarithm)->dtype);
    return emitter_cast_to_result(emitter, EMIT(emitter, Exp, EMIT(emitter, Mul, logarithm, factor)));
}

static Value *emit_abs_by_max(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_numeric(emitter->dtype), "the dtype of its operand is unknown");
    if (dtype_is_integer(emitter->dtype) && !dtype_is_signed(emitter->dtype)) return emitter->input;
    return EMIT(emitter, Max, emitter->input, EMIT(emitter, Neg, emitter->input));
}

static Value *emit_abs_by_relu(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    return EMIT(emitter, Add, EMIT(emitter, Relu, emitter->input),
                EMIT(emitter, Relu, EMIT(emitter, Neg, emitter->input)));
}

// Max and Min. A NaN in either operand is propagated.
static Value *emit_extremum_by_where(Emitter *emitter) {
    OpCode comparison = emitter->context.code == OP_Max ? OP_Less : OP_Greater;
    Value *result = emitter->input;
    for (uint32_t i = 1; i < emitter->node->operand_count; i++) {
        Value *other = emitter_get_operand(emitter, i);
        Value *selects_other = emitter_add_node(emitter, comparison, nullptr, VALUES(result, other));
        double number;
        if (!dtype_is_integer(emitter->dtype) &&
            !(emitter_read_scalar(emitter, other, &number) && !isnan(number)))
            selects_other = EMIT(emitter, Or, selects_other, EMIT(emitter, IsNaN, other));
        result = EMIT(emitter, Where, selects_other, other, result);
    }
    return result;
}

static Value *emit_extremum_by_clip(Emitter *emitter) {
    double bound;
    REQUIRE(emitter,
            emitter->node->operand_count == 2 && dtype_is_float(emitter->dtype) &&
                read_broadcast_scalar(emitter, 1, &bound) && isfinite(bound) && (float)bound == bound,
            "its second operand is not one floating-point constant");
    if (emitter->context.code == OP_Min) return emitter_clip(emitter, emitter->input, -INFINITY, bound);
    return emitter_clip(emitter, emitter->input, bound, INFINITY);
}

static Value *emit_max_by_relu(Emitter *emitter) {
    double bound;
    REQUIRE(emitter,
            emitter->node->operand_count == 2 && dtype_is_float(emitter->dtype) &&
                read_broadcast_scalar(emitter, 1, &bound) && bound == 0,
            "its second operand is not a floating-point zero");
    return EMIT(emitter, Relu, emitter->input);
}

// Min, Max, Ceil and Floor are each -f(-x) for their counterpart f.
static Value *emit_by_negation(Emitter *emitter) {
    static const OpCode counterparts[OP_COUNT] = {
        [OP_Min] = OP_Max, [OP_Max] = OP_Min, [OP_Ceil] = OP_Floor, [OP_Floor] = OP_Ceil};
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operands are not floating-point");
    size_t count = emitter->node->operand_count;
    Value **operands = NEW_ARRAY(emitter->arena, Value *, count);
    for (size_t i = 0; i < count; i++) operands[i] = EMIT(emitter, Neg, emitter_get_operand(emitter, i));
    return EMIT(emitter, Neg,
                emitter_add_node(emitter, counterparts[emitter->context.code], nullptr, operands, count));
}

// Returns the bound that is operand `index` or the attribute `name`, or nullptr if it clips nothing finite.
static Value *emit_clip_bound(Emitter *emitter, size_t index, const char *name) {
    Value *bound = emitter_get_operand(emitter, index);
    double number = attrs_get_float(emitter->node->attrs, name, NAN);
    if (!isnan(number)) return isinf(number) ? nullptr : emitter_add_scalar(emitter, emitter->input, number);
    return emitter_read_scalar(emitter, bound, &number) && number == (index == 1 ? -INFINITY : INFINITY)
               ? nullptr
               : bound;
}

static Value *emit_clip(Emitter *emitter) {
    Value *lower_clipped =
        emitter_apply_optional(emitter, OP_Max, emitter->input, emit_clip_bound(emitter, 1, "min"));
    return emitter_apply_optional(emitter, OP_Min, lower_clipped, emit_clip_bound(emitter, 2, "max"));
}

// Sum and Mean.
static Value *emit_sum(Emitter *emitter) {
    uint32_t count = emitter->node->operand_count;
    bool is_mean = emitter->context.code == OP_Mean;
    Value *sum = nullptr;
    for (uint32_t i = 0; i < count; i++) {
        Value *term = emitter_get_operand(emitter, i);
        if (is_mean || count > 2) term = emitter_widen(emitter, term);
        sum = sum ? EMIT(emitter, Add, sum, term) : term;
    }
    return emitter_cast_to_result(emitter, emitter_apply_scalar(emitter, OP_Div, sum, is_mean ? count : 1));
}

static Value *emit_tan(Emitter *emitter) {
    Value *x = emitter_widen(emitter, emitter->input);
    return emitter_cast_to_result(emitter, EMIT(emitter, Div, EMIT(emitter, Sin, x), EMIT(emitter, Cos, x)));
}

static Value *emit_swapped_comparison(Emitter *emitter) {
    return emitter_add_node(emitter, emitter->context.code == OP_Less ? OP_Greater : OP_Less, nullptr,
                            VALUES(get_second(emitter), emitter->input));
}

// GreaterOrEqual and LessOrEqual. Negating the opposite comparison is wrong for NaN.
static Value *emit_inclusive_comparison(Emitter *emitter) {
    bool is_greater = emitter->context.code == OP_GreaterOrEqual;
    Value *operands[] = {emitter->input, get_second(emitter)};
    if (dtype_is_integer(emitter->dtype))
        return EMIT(emitter, Not,
                    emitter_add_node(emitter, is_greater ? OP_Less : OP_Greater, nullptr, operands, 2));
    return EMIT(emitter, Or,
                emitter_add_node(emitter, is_greater ? OP_Greater : OP_Less, nullptr, operands, 2),
                emitter_add_node(emitter, OP_Equal, nullptr, operands, 2));
}

static Value *emit_equal(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_integer(emitter->dtype), "its operands are not integers");
    Value *a = emitter->input, *b = get_second(emitter);
    return EMIT(emitter, Not, EMIT(emitter, Or, EMIT(emitter, Less, a, b), EMIT(emitter, Greater, a, b)));
}

static Value *emit_is_nan(Emitter *emitter) {
    return EMIT(emitter, Not, EMIT(emitter, Equal, emitter->input, emitter->input));
}

static Value *emit_is_inf(Emitter *emitter) {
    Value *result = nullptr;
    if (op_get_int_attr(&emitter->context, "detect_positive"))
        result = emitter_apply_scalar(emitter, OP_Equal, emitter->input, INFINITY);
    if (op_get_int_attr(&emitter->context, "detect_negative"))
        result = emitter_apply_optional(
            emitter, OP_Or, emitter_apply_scalar(emitter, OP_Equal, emitter->input, -INFINITY), result);
    return result;
}

// And and Or.
static Value *emit_de_morgan(Emitter *emitter) {
    OpCode dual = emitter->context.code == OP_And ? OP_Or : OP_And;
    return EMIT(emitter, Not,
                emitter_add_node(
                    emitter, dual, nullptr,
                    VALUES(EMIT(emitter, Not, emitter->input), EMIT(emitter, Not, get_second(emitter)))));
}

static Value *emit_xor(Emitter *emitter) {
    return EMIT(emitter, Not, EMIT(emitter, Equal, emitter->input, get_second(emitter)));
}

static Value *emit_not(Emitter *emitter) {
    return emitter_apply_scalar(emitter, OP_Equal, emitter->input, 0);
}

static Value *emit_bitwise_not(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_integer(emitter->dtype), "the dtype of its operand is unknown");
    return EMIT(emitter, Sub, emitter_add_scalar(emitter, emitter->input, -1), emitter->input);
}

const Decomposition decompose_arithmetic[] = {
    {OP_Identity, emit_identity},
    {OP_Dropout, emit_dropout},
    {OP_CastLike, emit_cast_like},
    {OP_Neg, emit_neg_by_mul},
    {OP_Neg, emit_neg_by_sub},
    {OP_Add, emit_add_or_sub},
    {OP_Sub, emit_add_or_sub},
    {OP_Div, emit_div},
    {OP_Reciprocal, emit_reciprocal_by_div},
    {OP_Reciprocal, emit_as_pow},
    {OP_Sqrt, emit_as_pow},
    {OP_Pow, emit_pow_by_products},
    {OP_Pow, emit_pow_by_exp},
    {OP_Abs, emit_abs_by_max},
    {OP_Abs, emit_abs_by_relu},
    {OP_Max, emit_extremum_by_where},
    {OP_Max, emit_max_by_relu},
    {OP_Max, emit_extremum_by_clip},
    {OP_Max, emit_by_negation},
    {OP_Min, emit_extremum_by_where},
    {OP_Min, emit_extremum_by_clip},
    {OP_Min, emit_by_negation},
    {OP_Ceil, emit_by_negation},
    {OP_Floor, emit_by_negation},
    {OP_Clip, emit_clip},
    {OP_Sum, emit_sum},
    {OP_Mean, emit_sum},
    {OP_Tan, emit_tan},
    {OP_Less, emit_swapped_comparison},
    {OP_Greater, emit_swapped_comparison},
    {OP_GreaterOrEqual, emit_inclusive_comparison},
    {OP_LessOrEqual, emit_inclusive_comparison},
    {OP_Equal, emit_equal},
    {OP_IsNaN, emit_is_nan},
    {OP_IsInf, emit_is_inf},
    {OP_And, emit_de_morgan},
    {OP_Or, emit_de_morgan},
    {OP_Xor, emit_xor},
    {OP_Not, emit_not},
    {OP_BitwiseNot, emit_bitwise_not},
    {},
};
