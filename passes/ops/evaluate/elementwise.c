// Evaluators of elementwise operators. Floats are computed in double precision and rounded once; integers are
// not converted to floats.
#include "ops/evaluate/array.h"

#include <math.h>

bool array_store_double(const Array *output, int64_t offset, double value) {
    if (dtype_is_float(output->dtype)) {
        element_set_double(output->dtype, output->data, offset, value);
        return true;
    }
    value = output->dtype == DT_BOOL ? value != 0 : trunc(value);
    MATCH(dtype_is_numeric(output->dtype) && fabs(value) < 0x1p63 &&
          (value >= 0 || dtype_is_signed(output->dtype)));
    element_set_integer(output->dtype, output->data, offset, (int64_t)value);
    return array_get_integer(output, offset) == (int64_t)value;
}

static double clamp_double(double x, double low, double high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

static double compute_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double compute_softplus(double x) {
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

static double compute_gelu(double x, bool is_approximate) {
    return x / 2 *
           (1 + (is_approximate ? tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)) : erf(x * M_SQRT1_2)));
}

// The attributes of the unary operators, which are read once per evaluation.
typedef struct {
    double alpha, beta, gamma;               // of an activation
    bool is_tanh_approximation;              // of Gelu
    bool detects_positive, detects_negative; // of IsInf
} UnaryAttrs;

static UnaryAttrs read_unary_attrs(const OpContext *context) {
    return (UnaryAttrs){.alpha = op_get_float_attr(context, "alpha"),
                        .beta = op_get_float_attr(context, "beta"),
                        .gamma = op_get_float_attr(context, "gamma"),
                        .is_tanh_approximation =
                            string_equal(op_get_string_attr(context, "approximate"), "tanh"),
                        .detects_positive = op_get_int_attr(context, "detect_positive"),
                        .detects_negative = op_get_int_attr(context, "detect_negative")};
}

static bool compute_activation(OpCode code, const UnaryAttrs *attrs, double x, double *y) {
    switch (code) {
    case OP_Celu: *y = x > 0 ? x : attrs->alpha * expm1(x / attrs->alpha); break;
    case OP_Elu: *y = x < 0 ? attrs->alpha * expm1(x) : x; break;
    case OP_Gelu: *y = compute_gelu(x, attrs->is_tanh_approximation); break;
    case OP_HardSigmoid: *y = clamp_double(attrs->alpha * x + attrs->beta, 0, 1); break;
    case OP_HardSwish: *y = x * clamp_double(x / 6 + 0.5, 0, 1); break;
    case OP_LeakyRelu: *y = x < 0 ? attrs->alpha * x : x; break;
    case OP_Mish: *y = x * tanh(compute_softplus(x)); break;
    case OP_Selu: *y = attrs->gamma * (x > 0 ? x : attrs->alpha * expm1(x)); break;
    case OP_Softsign: *y = x / (1 + fabs(x)); break;
    case OP_Swish: *y = x * compute_sigmoid(attrs->alpha * x); break;
    case OP_ThresholdedRelu: *y = x > attrs->alpha ? x : 0; break;
    default: return false;
    }
    return true;
}

static bool compute_unary_double(OpCode code, const UnaryAttrs *attrs, double x, double *y) {
    static double (*const functions[OP_COUNT])(double) = {[OP_Abs] = fabs,
                                                          [OP_Acos] = acos,
                                                          [OP_Acosh] = acosh,
                                                          [OP_Asin] = asin,
                                                          [OP_Asinh] = asinh,
                                                          [OP_Atan] = atan,
                                                          [OP_Atanh] = atanh,
                                                          [OP_Ceil] = ceil,
                                                          [OP_Cos] = cos,
                                                          [OP_Cosh] = cosh,
                                                          [OP_Erf] = erf,
                                                          [OP_Exp] = exp,
                                                          [OP_Floor] = floor,
                                                          [OP_Log] = log,
                                                          [OP_Round] = nearbyint,
                                                          [OP_Sin] = sin,
                                                          [OP_Sinh] = sinh,
                                                          [OP_Sqrt] = sqrt,
                                                          [OP_Tan] = tan,
                                                          [OP_Tanh] = tanh,
                                                          [OP_Sigmoid] = compute_sigmoid,
                                                          [OP_Softplus] = compute_softplus};
    switch (code) {
    case OP_Neg: *y = -x; return true;
    case OP_Reciprocal: *y = 1 / x; return true;
    case OP_Relu: *y = x < 0 ? 0 : x; return true;
    case OP_Sign: *y = COMPARE(x, 0); return !isnan(x);
    case OP_IsNaN: *y = isnan(x) != 0; return true;
    case OP_IsInf: *y = isinf(x) && (x > 0 ? attrs->detects_positive : attrs->detects_negative); return true;
    default: break;
    }
    if (!functions[code]) return compute_activation(code, attrs, x, y);
    *y = functions[code](x);
    return true;
}

static bool compute_unary_integer(OpCode code, DType dtype, int64_t x, int64_t *y) {
    bool is_negative = x < 0 && dtype_is_signed(dtype);
    switch (code) {
    case OP_Abs: *y = is_negative ? (int64_t)(0 - (uint64_t)x) : x; return true;
    case OP_Neg: *y = (int64_t)(0 - (uint64_t)x); return true;
    case OP_Relu: *y = is_negative ? 0 : x; return true;
    case OP_Sign: *y = is_negative ? -1 : x != 0; return true;
    case OP_Not: *y = !x; return true;
    case OP_BitwiseNot: *y = ~x; return true;
    default: return false;
    }
}

bool evaluate_unary(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs;
    MATCH(dtype_is_numeric(x->dtype));
    UnaryAttrs attrs = read_unary_attrs(evaluation->context);
    for (int64_t i = 0; i < output->count; i++) {
        array_poll_cancellation(i);
        double number;
        int64_t integer;
        if (dtype_is_float(x->dtype)) {
            MATCH(compute_unary_double(evaluation->context->code, &attrs, array_get_double(x, i), &number) &&
                  array_store_double(output, i, number));
        } else {
            MATCH(compute_unary_integer(evaluation->context->code, x->dtype, array_get_integer(x, i),
                                        &integer));
            element_set_integer(output->dtype, output->data, i, integer);
        }
    }
    return true;
}

// `order` is negative, zero or positive as the first operand is less, equal or greater.
static bool compute_comparison(OpCode code, int order, int64_t *result) {
    switch (code) {
    case OP_Equal: *result = order == 0; return true;
    case OP_Greater: *result = order > 0; return true;
    case OP_GreaterOrEqual: *result = order >= 0; return true;
    case OP_Less: *result = order < 0; return true;
    case OP_LessOrEqual: *result = order <= 0; return true;
    default: return false;
    }
}

static bool compute_binary_double(OpCode code, double a, double b, double *result) {
    int64_t is_true = 0;
    switch (code) {
    case OP_Add: *result = a + b; return true;
    case OP_Sub: *result = a - b; return true;
    case OP_Mul: *result = a * b; return true;
    case OP_Div: *result = a / b; return true;
    case OP_Pow: *result = pow(a, b); return true;
    case OP_Mod: *result = fmod(a, b); return true;
    case OP_PRelu: *result = a < 0 ? a * b : a; return true;
    case OP_Max: *result = a > b || isnan(a) ? a : b; return true;
    case OP_Min: *result = a < b || isnan(a) ? a : b; return true;
    default: MATCH(compute_comparison(code, COMPARE(a, b), &is_true));
    }
    *result = is_true && !isunordered(a, b);
    return true;
}

static bool divide_integers(OpCode code, bool is_fmod, bool is_signed, int64_t a, int64_t b,
                            int64_t *result) {
    MATCH(b && !(is_signed && b == -1 && (a == INT64_MIN || a == INT32_MIN)));
    if (!is_signed)
        *result = (int64_t)(code == OP_Div ? (uint64_t)a / (uint64_t)b : (uint64_t)a % (uint64_t)b);
    else if (code == OP_Div)
        *result = a / b;
    else
        *result = a % b + (!is_fmod && a % b && (a < 0) != (b < 0) ? b : 0);
    return true;
}

static bool compute_binary_integer(OpCode code, const Attrs *attrs, DType dtype, int64_t a, int64_t b,
                                   int64_t *result) {
    uint64_t x = (uint64_t)a, y = (uint64_t)b;
    int order = dtype_is_signed(dtype) ? COMPARE(a, b) : COMPARE(x, y);
    switch (code) {
    case OP_Add: *result = (int64_t)(x + y); return true;
    case OP_Sub: *result = (int64_t)(x - y); return true;
    case OP_Mul: *result = (int64_t)(x * y); return true;
    case OP_Div:
    case OP_Mod:
        return divide_integers(code, attrs_get_int(attrs, "fmod", 0), dtype_is_signed(dtype), a, b, result);
    case OP_And:
    case OP_BitwiseAnd: *result = a & b; return true;
    case OP_Or:
    case OP_BitwiseOr: *result = a | b; return true;
    case OP_Xor:
    case OP_BitwiseXor: *result = a ^ b; return true;
    case OP_Max: *result = order > 0 ? a : b; return true;
    case OP_Min: *result = order < 0 ? a : b; return true;
    case OP_BitShift:
        MATCH(y < (uint64_t)dtype_get_bit_width(dtype) && y < 64);
        *result = (int64_t)(string_equal(attrs_get_string(attrs, "direction", ""), "LEFT") ? x << y : x >> y);
        return true;
    default: return compute_comparison(code, order, result);
    }
}

static bool compute_binary_element(OpCode code, const Attrs *attrs, const Array *a, int64_t a_offset,
                                   const Array *b, int64_t b_offset, const Array *output, int64_t offset) {
    double number;
    int64_t integer;
    if (dtype_is_float(a->dtype) || code == OP_Pow) {
        MATCH(compute_binary_double(code, array_get_double(a, a_offset), array_get_double(b, b_offset),
                                    &number));
        // Runtimes compute float16 in float32, where a later operation can bring the value back into range.
        constexpr double FLOAT16_MAX = 65504;
        MATCH(output->dtype != DT_FLOAT16 || !isfinite(number) || fabs(number) <= FLOAT16_MAX);
        // Runtimes raise integers to a power in floating point, which is exact only below 2^53.
        return (dtype_is_float(a->dtype) || (fabs(number) < 0x1p53 && number == floor(number))) &&
               array_store_double(output, offset, number);
    }
    MATCH(compute_binary_integer(code, attrs, a->dtype, array_get_integer(a, a_offset),
                                 array_get_integer(b, b_offset), &integer));
    element_set_integer(output->dtype, output->data, offset, integer);
    return true;
}

bool array_accumulate_element(OpCode op, const Array *output, int64_t offset, const Array *source,
                              int64_t source_offset) {
    return dtype_is_numeric(output->dtype) &&
           compute_binary_element(op, nullptr, output, offset, source, source_offset, output, offset);
}

// Binary operators, and those that fold any number of inputs from the left.
bool evaluate_variadic(const Evaluation *evaluation) {
    const Array *inputs = evaluation->inputs, *output = evaluation->outputs;
    uint32_t count = evaluation->context->node->operand_count;
    OpCode code = evaluation->context->code == OP_Sum || evaluation->context->code == OP_Mean
                      ? OP_Add
                      : evaluation->context->code;
    for (uint32_t i = 0; i < count; i++)
        MATCH(array_can_broadcast_to(&inputs[i], output) && dtype_is_numeric(inputs[i].dtype) &&
              (inputs[i].dtype == inputs->dtype || code == OP_Pow));
    MATCH(code != OP_Mod || !dtype_is_float(inputs->dtype) ||
          attrs_get_int(evaluation->context->attrs, "fmod", 0));
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < output->count; offset++, array_advance_index(index, output)) {
        array_poll_cancellation(offset);
        int64_t first_offset = array_get_broadcast_offset(inputs, index, output->rank);
        if (count == 1)
            array_copy_elements(output, offset, inputs, first_offset, 1);
        else
            MATCH(compute_binary_element(code, evaluation->context->attrs, inputs, first_offset, &inputs[1],
                                         array_get_broadcast_offset(&inputs[1], index, output->rank), output,
                                         offset));
        for (uint32_t i = 2; i < count; i++)
            MATCH(array_accumulate_element(code, output, offset, &inputs[i],
                                           array_get_broadcast_offset(&inputs[i], index, output->rank)));
        MATCH(evaluation->context->code != OP_Mean ||
              array_store_double(output, offset, array_get_double(output, offset) / count));
    }
    return true;
}

bool evaluate_where(const Evaluation *evaluation) {
    const Array *inputs = evaluation->inputs, *output = evaluation->outputs;
    for (int i = 0; i < 3; i++)
        MATCH(array_can_broadcast_to(&inputs[i], output) && inputs[i].dtype == (i ? output->dtype : DT_BOOL));
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < output->count; offset++, array_advance_index(index, output)) {
        array_poll_cancellation(offset);
        const Array *selected =
            &inputs[inputs->data[array_get_broadcast_offset(inputs, index, output->rank)] ? 1 : 2];
        array_copy_elements(output, offset, selected,
                            array_get_broadcast_offset(selected, index, output->rank), 1);
    }
    return true;
}

bool evaluate_cast(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs;
    MATCH(dtype_is_numeric(x->dtype) && dtype_is_numeric(output->dtype));
    for (int64_t i = 0; i < output->count; i++) {
        array_poll_cancellation(i);
        if (!dtype_is_float(x->dtype) && !dtype_is_float(output->dtype))
            element_set_integer(output->dtype, output->data, i, array_get_integer(x, i));
        // Through a double, a large integer would be rounded twice.
        else if (x->dtype == DT_INT64 && output->dtype == DT_FLOAT32)
            ((float *)output->data)[i] = (float)array_get_integer(x, i);
        else
            MATCH(array_store_double(output, i, array_get_double(x, i)));
    }
    return true;
}

bool evaluate_clip(const Evaluation *evaluation) {
    const Array *output = evaluation->outputs;
    MATCH(dtype_is_numeric(output->dtype));
    array_copy_elements(output, 0, evaluation->inputs, 0, output->count);
    for (int input_index = 1; input_index <= 2; input_index++) {
        const Array *bound = &evaluation->inputs[input_index];
        const char *attr_name = input_index == 1 ? "min" : "max";
        MATCH(!bound->data || (bound->count == 1 && bound->dtype == output->dtype));
        for (int64_t i = 0; i < output->count; i++) {
            array_poll_cancellation(i);
            if (bound->data)
                MATCH(array_accumulate_element(input_index == 1 ? OP_Max : OP_Min, output, i, bound, 0));
            // An absent bound defaults to the largest finite number, which would clip an infinity.
            else if (dtype_is_float(output->dtype) && isinf(array_get_double(output, i)) &&
                     !attrs_find(evaluation->context->attrs, attr_name))
                return false;
        }
    }
    // The schema's defaults are the limits of float32, which would clip the values of a wider dtype.
    double low = attrs_get_float(evaluation->context->attrs, "min", -INFINITY),
           high = attrs_get_float(evaluation->context->attrs, "max", INFINITY);
    for (int64_t i = 0; i < output->count && evaluation->context->attrs; i++)
        MATCH(array_store_double(output, i, clamp_double(array_get_double(output, i), low, high)));
    return true;
}
