// Shape rules of operators that keep or broadcast shapes, and symbolic arithmetic on the elements of shape
// tensors.
#include "ops/infer/rules.h"

// Returns the constant 1 if larger - smaller >= margin is proved, 0 if it is disproved, or else nullptr.
static const Expr *compare_elements(const OpContext *context, const Expr *larger, const Expr *smaller,
                                    int64_t margin) {
    const Expr *difference = sym_subtract(context->symbols, larger, smaller);
    if (sym_is_at_least_constant(context->symbols, difference, margin))
        return op_make_constant_dim(context, 1);
    return sym_is_at_least(context->symbols, op_make_constant_dim(context, margin - 1), difference)
               ? op_make_constant_dim(context, 0)
               : nullptr;
}

static const Expr *compare_element_equality(const OpContext *context, const Expr *a, const Expr *b) {
    if (a && a == b) return op_make_constant_dim(context, 1);
    return sym_equals_constant(compare_elements(context, a, b, 1), 1) ||
                   sym_equals_constant(compare_elements(context, b, a, 1), 1)
               ? op_make_constant_dim(context, 0)
               : nullptr;
}

// Returns whether `bound` is a constant, and `a` lies strictly between -bound and bound.
static bool has_smaller_magnitude(const OpContext *context, const Expr *a, const Expr *bound) {
    return sym_is_constant(bound) && bound->constant > 0 &&
           sym_is_at_least(context->symbols, op_make_constant_dim(context, bound->constant - 1), a) &&
           sym_is_at_least_constant(context->symbols, a, 1 - bound->constant);
}

// Integer division truncates, which equals floor division only for non-negative operands.
static const Expr *divide_elements(const OpContext *context, const Expr *a, const Expr *b) {
    if (context->code == OP_Div && has_smaller_magnitude(context, a, b))
        return op_make_constant_dim(context, 0);
    bool rounds_down = (context->code == OP_Mod && !attrs_get_int(context->attrs, "fmod", 0)) ||
                       sym_is_at_least_constant(context->symbols, a, 0);
    const Expr *quotient = rounds_down && sym_is_at_least_constant(context->symbols, b, 0)
                               ? sym_divide(context->symbols, a, b)
                               : nullptr;
    return context->code == OP_Div
               ? quotient
               : sym_subtract(context->symbols, a, sym_multiply(context->symbols, quotient, b));
}

static const Expr *compute_element(const OpContext *context, const Expr *const *x) {
    Symbols *symbols = context->symbols;
    switch (context->code) {
    case OP_Add: return sym_add(symbols, x[0], x[1]);
    case OP_Sub: return sym_subtract(symbols, x[0], x[1]);
    case OP_Mul: return sym_multiply(symbols, x[0], x[1]);
    case OP_Div:
    case OP_Mod: return divide_elements(context, x[0], x[1]);
    case OP_Neg: return sym_scale(symbols, x[0], -1, 0);
    case OP_Abs: return sym_is_at_least_constant(symbols, x[0], 0) ? x[0] : nullptr;
    case OP_Min: return context->node->operand_count == 2 ? sym_make_min(symbols, x[0], x[1]) : nullptr;
    case OP_Max: return context->node->operand_count == 2 ? sym_make_max(symbols, x[0], x[1]) : nullptr;
    case OP_Equal: return compare_element_equality(context, x[0], x[1]);
    case OP_Greater: return compare_elements(context, x[0], x[1], 1);
    case OP_GreaterOrEqual: return compare_elements(context, x[0], x[1], 0);
    case OP_Less: return compare_elements(context, x[1], x[0], 1);
    case OP_LessOrEqual: return compare_elements(context, x[1], x[0], 0);
    case OP_Where:
        return sym_is_constant(x[0]) || x[1] == x[2] ? x[sym_equals_constant(x[0], 0) ? 2 : 1] : nullptr;
    default: return nullptr;
    }
}

static bool is_size_dtype(DType dtype) {
    return dtype == DT_INT64 || dtype == DT_INT32;
}

static void compute_elements(OpContext *context) {
    AbstractValue *output = context->outputs;
    uint32_t operand_count = context->node->operand_count;
    if (operand_count > 3 || !is_size_dtype(op_get_input(context, operand_count - 1)->dtype) ||
        output->rank > 2)
        return;
    const Expr **elements[3] = {nullptr};
    int64_t counts[3] = {}, count = 0;
    bool is_symbolic = false;
    for (uint32_t i = 0; i < operand_count; i++) {
        elements[i] = abstract_value_get_elements(context->analysis, op_get_input(context, i));
        counts[i] = abstract_value_count_elements(op_get_input(context, i));
        is_symbolic |= !op_get_input(context, i)->literal;
        if (!elements[i] ||
            (counts[i] != 1 && !abstract_value_has_same_shape(op_get_input(context, i), output)))
            return;
        count = counts[i] == 1 && i ? count : counts[i];
    }
    if (!is_symbolic) return;
    output->elements = NEW_ARRAY(context->analysis->arena, const Expr *, count);
    for (int64_t index = 0; index < count; index++) {
        const Expr *x[3] = {nullptr};
        for (uint32_t i = 0; i < operand_count; i++) x[i] = elements[i][counts[i] == 1 ? 0 : index];
        output->elements[index] = abstract_value_drop_overflow(compute_element(context, x), output->dtype);
    }
}

void infer_unary(OpContext *context) {
    op_set_output_like(context, 0, op_get_common_dtype(context, context->code == OP_Clip ? 3 : 1),
                       op_get_input(context, 0));
    if (context->code == OP_Neg || context->code == OP_Abs) compute_elements(context);
}

void infer_predicate(OpContext *context) {
    op_set_output_like(context, 0, DT_BOOL, op_get_input(context, 0));
}

// Broadcasts every `step`th operand below `count`.
static void broadcast_operands(OpContext *context, DType dtype, uint32_t count, uint32_t step) {
    int rank = 0;
    for (uint32_t i = 0; i < count && rank >= 0; i += step)
        if (op_has_input(context, i))
            rank = op_get_input(context, i)->rank < 0 ? -1 : MAX(rank, op_get_input(context, i)->rank);
    AbstractValue *output = op_set_output(context, 0, dtype, rank);
    for (int axis = 0; axis < rank; axis++) output->dims[axis] = op_make_constant_dim(context, 1);
    for (uint32_t i = 0; i < count; i += step)
        op_broadcast_dims(context, output->dims, rank, op_get_input(context, i)->dims,
                          op_get_input(context, i)->rank);
}

static void broadcast_all_operands(OpContext *context, DType dtype) {
    broadcast_operands(context, dtype, context->node->operand_count, 1);
    compute_elements(context);
}

void infer_broadcast(OpContext *context) {
    broadcast_all_operands(
        context, op_get_common_dtype(context, context->code == OP_Pow ? 1 : context->node->operand_count));
}

void infer_comparison(OpContext *context) {
    broadcast_all_operands(context, DT_BOOL);
}

void infer_where(OpContext *context) {
    broadcast_all_operands(context, op_get_input(context, 1)->dtype ? op_get_input(context, 1)->dtype
                                                                    : op_get_input(context, 2)->dtype);
}

void infer_quantized_binary(OpContext *context) {
    broadcast_operands(context, op_get_input(context, 0)->dtype, 4, 3);
}

void infer_cast(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    AbstractValue *output = op_set_output_like(
        context, 0,
        context->code == OP_CastLike ? op_get_input(context, 1)->dtype : op_get_dtype_attr(context, "to"), x);
    if (context->code == OP_BitCast || x->literal || !x->elements || !is_size_dtype(x->dtype) ||
        !is_size_dtype(output->dtype))
        return;
    int64_t count = abstract_value_count_elements(x);
    output->elements = CLONE(context->analysis->arena, x->elements, count);
    for (int64_t i = 0; i < count && output->dtype != DT_INT64; i++)
        output->elements[i] = abstract_value_drop_overflow(output->elements[i], output->dtype);
}

void infer_identity(OpContext *context) {
    context->outputs[0] = *op_get_input(context, 0);
}

void infer_dropout(OpContext *context) {
    infer_unary(context);
    op_set_output_like(context, 1, context->opset >= 10 ? DT_BOOL : op_get_input(context, 0)->dtype,
                       op_get_input(context, 0));
}

void infer_quantize(OpContext *context) {
    DType requested = op_get_dtype_attr(context, "output_dtype");
    op_set_output_like(context, 0,
                       op_has_input(context, 2) ? op_get_input(context, 2)->dtype
                       : requested              ? requested
                                                : DT_UINT8,
                       op_get_input(context, 0));
}

void infer_dequantize(OpContext *context) {
    DType requested = op_get_dtype_attr(context, "output_dtype");
    op_set_output_like(context, 0, requested ? requested : op_get_input(context, 1)->dtype,
                       op_get_input(context, 0));
}

void infer_dynamic_quantize(OpContext *context) {
    op_set_output_like(context, 0, DT_UINT8, op_get_input(context, 0));
    op_set_output(context, 1, DT_FLOAT32, 0);
    op_set_output(context, 2, DT_UINT8, 0);
}
