// Decompositions of activation functions. None of them overflows where the function itself is finite.
#include "transforms/decompose/emitter.h"

#include <math.h>

static double get_alpha(const Emitter *emitter) {
    return op_get_float_attr(&emitter->context, "alpha");
}

// Emits `factor * x + offset`.
static Value *emit_affine(Emitter *emitter, Value *x, double factor, double offset) {
    return emitter_apply_scalar(emitter, OP_Add, emitter_apply_scalar(emitter, OP_Mul, x, factor), offset);
}

static Value *emit_relu_by_max(Emitter *emitter) {
    return emitter_apply_scalar(emitter, OP_Max, emitter->input, 0);
}

// The slope is the attribute of a LeakyRelu or the operand of a PRelu.
static Value *emit_slope(Emitter *emitter) {
    return emitter->context.code == OP_PRelu
               ? emitter_get_operand(emitter, 1)
               : emitter_add_scalar(emitter, emitter->input, get_alpha(emitter));
}

static Value *emit_leaky_relu_by_prelu(Emitter *emitter) {
    return EMIT(emitter, PRelu, emitter->input, emit_slope(emitter));
}

static Value *emit_leaky_relu_by_max(Emitter *emitter) {
    double alpha = get_alpha(emitter);
    REQUIRE(emitter, alpha > 0 && alpha <= 1, "alpha is %g, outside (0, 1]", alpha);
    return EMIT(emitter, Max, emitter->input, emitter_apply_scalar(emitter, OP_Mul, emitter->input, alpha));
}

static Value *emit_prelu_by_where(Emitter *emitter) {
    Value *x = emitter->input;
    return EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Less, x, 0),
                EMIT(emitter, Mul, x, emit_slope(emitter)), x);
}

static Value *emit_prelu_by_relu(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    Value *x = emitter->input, *negative_part = EMIT(emitter, Relu, EMIT(emitter, Neg, x));
    return EMIT(emitter, Sub, EMIT(emitter, Relu, x), EMIT(emitter, Mul, negative_part, emit_slope(emitter)));
}

// Elu, Selu and Celu are gamma * (relu(x) + alpha * (exp(min(x, 0) / divisor) - 1)).
static Value *emit_exponential_unit(Emitter *emitter) {
    OpCode code = emitter->context.code;
    double alpha = get_alpha(emitter),
           gamma = code == OP_Selu ? op_get_float_attr(&emitter->context, "gamma") : 1;
    REQUIRE(emitter, code != OP_Celu || alpha > 0, "alpha is %g, and must be positive", alpha);
    Value *x = emitter_widen(emitter, emitter->input),
          *exponent = emitter_apply_scalar(emitter, OP_Min, x, 0);
    exponent = emitter_apply_scalar(emitter, OP_Div, exponent, code == OP_Celu ? alpha : 1);
    Value *negative_part = emitter_apply_scalar(emitter, OP_Add, EMIT(emitter, Exp, exponent), -1);
    Value *sum = EMIT(emitter, Add, EMIT(emitter, Relu, x),
                      emitter_apply_scalar(emitter, OP_Mul, negative_part, alpha));
    return emitter_cast_to_result(emitter, emitter_apply_scalar(emitter, OP_Mul, sum, gamma));
}

static Value *emit_thresholded_relu(Emitter *emitter) {
    Value *x = emitter->input;
    return EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Greater, x, get_alpha(emitter)), x,
                emitter_add_scalar(emitter, x, 0));
}

static Value *emit_shrink(Emitter *emitter) {
    REQUIRE(emitter, dtype_is_float(emitter->dtype), "its operand is not floating-point");
    double bias = op_get_float_attr(&emitter->context, "bias"),
           lambda = op_get_float_attr(&emitter->context, "lambd");
    Value *x = emitter->input;
    Value *upper = EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Greater, x, lambda),
                        emitter_apply_scalar(emitter, OP_Add, x, -bias), emitter_add_scalar(emitter, x, 0));
    return EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Less, x, -lambda),
                emitter_apply_scalar(emitter, OP_Add, x, bias), upper);
}

static Value *emit_hard_sigmoid(Emitter *emitter) {
    double beta = op_get_float_attr(&emitter->context, "beta");
    return emitter_clip(emitter, emit_affine(emitter, emitter->input, get_alpha(emitter), beta), 0, 1);
}

static Value *emit_hard_swish(Emitter *emitter) {
    const Attrs *attrs = emitter_set_float(emitter, nullptr, "alpha", 1.0 / 6);
    return EMIT(emitter, Mul, emitter->input,
                emitter_add_node(emitter, OP_HardSigmoid, attrs, &emitter->input, 1));
}

// relu(x) + log(1 + exp(-|x|)), in which exp cannot overflow.
static Value *emit_softplus(Emitter *emitter) {
    Value *x = emitter_widen(emitter, emitter->input);
    Value *power = EMIT(emitter, Exp, EMIT(emitter, Neg, EMIT(emitter, Abs, x)));
    Value *logarithm = EMIT(emitter, Log, emitter_apply_scalar(emitter, OP_Add, power, 1));
    return emitter_cast_to_result(emitter, EMIT(emitter, Add, EMIT(emitter, Relu, x), logarithm));
}

static Value *emit_softsign(Emitter *emitter) {
    Value *x = emitter->input;
    return EMIT(emitter, Div, x, emitter_apply_scalar(emitter, OP_Add, EMIT(emitter, Abs, x), 1));
}

static Value *emit_mish(Emitter *emitter) {
    return EMIT(emitter, Mul, emitter->input, EMIT(emitter, Tanh, EMIT(emitter, Softplus, emitter->input)));
}

static Value *emit_swish(Emitter *emitter) {
    Value *x = emitter->input;
    return EMIT(emitter, Mul, x,
                EMIT(emitter, Sigmoid, emitter_apply_scalar(emitter, OP_Mul, x, get_alpha(emitter))));
}

static Value *emit_sigmoid_by_exp(Emitter *emitter) {
    Value *power = EMIT(emitter, Exp, EMIT(emitter, Neg, emitter_widen(emitter, emitter->input)));
    return emitter_cast_to_result(emitter,
                                  EMIT(emitter, Reciprocal, emitter_apply_scalar(emitter, OP_Add, power, 1)));
}

static Value *emit_sigmoid_by_tanh(Emitter *emitter) {
    Value *half = emitter_apply_scalar(emitter, OP_Mul, emitter_widen(emitter, emitter->input), 0.5);
    return emitter_cast_to_result(emitter, emit_affine(emitter, EMIT(emitter, Tanh, half), 0.5, 0.5));
}

static Value *emit_tanh(Emitter *emitter) {
    Value *doubled = emitter_apply_scalar(emitter, OP_Mul, emitter_widen(emitter, emitter->input), 2);
    return emitter_cast_to_result(emitter, emit_affine(emitter, EMIT(emitter, Sigmoid, doubled), 2, -1));
}

// Abramowitz and Stegun, formula 7.1.26. Its absolute error of 1.5e-7 is about float32's rounding error.
static Value *emit_erf(Emitter *emitter) {
    static const double coefficients[] = {-1.453152027, 1.421413741, -0.284496736, 0.254829592};
    Value *x = emitter_widen(emitter, emitter->input);
    REQUIRE(emitter, abstract_value_get(x)->dtype == DT_FLOAT32,
            "its approximation has only float32's precision");
    Value *t = EMIT(emitter, Reciprocal, emit_affine(emitter, EMIT(emitter, Abs, x), 0.3275911, 1));
    Value *polynomial = emitter_apply_scalar(emitter, OP_Mul, t, 1.061405429);
    for (size_t i = 0; i < COUNT_OF(coefficients); i++)
        polynomial =
            EMIT(emitter, Mul, emitter_apply_scalar(emitter, OP_Add, polynomial, coefficients[i]), t);
    Value *tail =
        EMIT(emitter, Mul, polynomial, EMIT(emitter, Exp, EMIT(emitter, Neg, EMIT(emitter, Mul, x, x))));
    Value *magnitude = emit_affine(emitter, tail, -1, 1);
    return emitter_cast_to_result(emitter, EMIT(emitter, Where, emitter_apply_scalar(emitter, OP_Less, x, 0),
                                                EMIT(emitter, Neg, magnitude), magnitude));
}

static Value *emit_gelu(Emitter *emitter) {
    Value *x = emitter->input, *odd_part;
    if (string_equal(op_get_string_attr(&emitter->context, "approximate"), "tanh")) {
        double factor = sqrt(2 / M_PI);
        Value *quadratic = emit_affine(emitter, EMIT(emitter, Mul, x, x), 0.044715 * factor, factor);
        odd_part = EMIT(emitter, Tanh, EMIT(emitter, Mul, x, quadratic));
    } else {
        odd_part = EMIT(emitter, Erf, emitter_apply_scalar(emitter, OP_Mul, x, M_SQRT1_2));
    }
    return EMIT(emitter, Mul, x, emit_affine(emitter, odd_part, 0.5, 0.5));
}

// Gelu, BiasGelu and FastGelu of com.microsoft.
static Value *emit_contrib_gelu(Emitter *emitter) {
    Arena *arena = emitter->emission->rewriter->graph->arena;
    const Attrs *attrs = emitter->context.code == MS_FastGelu
                             ? attrs_set(arena, nullptr, attr_from_string(arena, "approximate", "tanh"))
                             : nullptr;
    Value *x = emitter_apply_optional(emitter, OP_Add, emitter->input, emitter_get_operand(emitter, 1));
    return emitter_add_node(emitter, OP_Gelu, attrs, &x, 1);
}

const Decomposition decompose_activations[] = {
    {OP_Relu, emit_relu_by_max},
    {OP_LeakyRelu, emit_leaky_relu_by_prelu},
    {OP_LeakyRelu, emit_leaky_relu_by_max},
    {OP_PRelu, emit_prelu_by_where},
    {OP_PRelu, emit_prelu_by_relu},
    {OP_Elu, emit_exponential_unit},
    {OP_Selu, emit_exponential_unit},
    {OP_Celu, emit_exponential_unit},
    {OP_ThresholdedRelu, emit_thresholded_relu},
    {OP_Shrink, emit_shrink},
    {OP_HardSigmoid, emit_hard_sigmoid},
    {OP_HardSwish, emit_hard_swish},
    {OP_Softplus, emit_softplus},
    {OP_Softsign, emit_softsign},
    {OP_Mish, emit_mish},
    {OP_Swish, emit_swish},
    {MS_QuickGelu, emit_swish},
    {OP_Sigmoid, emit_sigmoid_by_exp},
    {OP_Sigmoid, emit_sigmoid_by_tanh},
    {OP_Tanh, emit_tanh},
    {OP_Erf, emit_erf},
    {OP_Gelu, emit_gelu},
    {MS_Gelu, emit_contrib_gelu},
    {MS_BiasGelu, emit_contrib_gelu},
    {MS_FastGelu, emit_contrib_gelu},
    {},
};
