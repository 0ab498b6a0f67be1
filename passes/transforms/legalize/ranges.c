#include "transforms/legalize/ranges.h"

#include "ops/op_table.h"

#include <math.h>

// Doubles represent the integers up to this exactly, so that no bound is rounded inwards.
static constexpr double MAX_EXACT_BOUND = 0x1p53;
static const Interval unbounded = {-INFINITY, INFINITY}, empty = {INFINITY, -INFINITY};

static Interval join_intervals(Interval a, Interval b) {
    return (Interval){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static Interval intersect_intervals(Interval a, Interval b) {
    return (Interval){fmax(a.low, b.low), fmin(a.high, b.high)};
}

static Interval multiply_intervals(Interval a, Interval b) {
    double products[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
    Interval result = empty;
    for (size_t i = 0; i < COUNT_OF(products); i++)
        result =
            join_intervals(result, isnan(products[i]) ? unbounded : (Interval){products[i], products[i]});
    return result;
}

static Interval get_dtype_interval(DType dtype) {
    int width = dtype_get_bit_width(dtype);
    if (dtype == DT_BOOL) return (Interval){0, 1};
    if (!dtype_is_integer(dtype) || width > 32) return unbounded;
    return dtype_is_signed(dtype) ? (Interval){-ldexp(1, width - 1), ldexp(1, width - 1) - 1}
                                  : (Interval){0, ldexp(1, width) - 1};
}

// A size is below 2^31, even where interval arithmetic on its expression cannot show that.
static Interval get_expr_interval(const Expr *expr) {
    Interval result = unbounded;
    if (expr) sym_get_range(expr, &result.low, &result.high);
    return expr && sym_fits_int32(expr) ? intersect_intervals(result, get_dtype_interval(DT_INT32)) : result;
}

// Returns what the shape analysis has proved about the elements of `tensor`.
static Interval get_proved_interval(Ranges *ranges, const AbstractValue *tensor) {
    if (!dtype_is_integer(tensor->dtype) || (!tensor->literal && !tensor->elements))
        return get_dtype_interval(tensor->dtype);
    Interval result = empty;
    const void *data = tensor->literal
                           ? abstract_value_load_data(ranges->analysis, tensor, ranges->analysis->scratch)
                           : nullptr;
    for (int64_t i = 0, count = abstract_value_count_elements(tensor); i < count; i++) {
        double element = tensor->literal ? element_get_double(tensor->dtype, data, i) : 0;
        result = join_intervals(result, tensor->literal ? (Interval){element, element}
                                                        : get_expr_interval(tensor->elements[i]));
    }
    arena_clear(ranges->analysis->scratch);
    return result.low <= result.high ? intersect_intervals(result, get_dtype_interval(tensor->dtype))
                                     : (Interval){};
}

void ranges_set_interval(Ranges *ranges, const Value *value, Interval interval) {
    hash_map_get_or_add(&ranges->intervals, HASH_KEY(value))->value =
        CLONE(ranges->intervals.arena, &interval, 1);
}

Interval ranges_get_interval(Ranges *ranges, Value *value) {
    if (!value) return unbounded;
    while (value_get_outer(value)) value = value_get_outer(value);
    const Interval *known = hash_map_get(&ranges->intervals, HASH_KEY(value));
    if (known) return *known;
    Interval interval = get_proved_interval(ranges, abstract_value_get(value));
    const json_t *declared = json_get_field(ranges->inputs, value->name->string);
    if (declared && node_get_opcode(value->node) == OP_Data &&
        value->node->scope == ranges->analysis->graph->root)
        interval = (Interval){json_number_value(json_array_get(declared, 0)),
                              json_number_value(json_array_get(declared, 1))};
    ranges_set_interval(ranges, value, interval);
    return interval;
}

bool ranges_is_copied_operand(const Node *node, uint32_t index) {
    if (node_get_opcode(node) == OP_Where) return index > 0;
    return op_has_trait(node, index ? TRAIT_COPIES_INPUTS : TRAIT_COPIES_FIRST_INPUT);
}

// Returns the interval of the copied operands or, with `is_any_operand`, of all.
static Interval join_operands(Ranges *ranges, const Node *node, bool is_any_operand) {
    Interval result = empty;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && (is_any_operand || ranges_is_copied_operand(node, i)))
            result = join_intervals(result, ranges_get_interval(ranges, node_get_operand(node, i)));
    return result.low <= result.high ? result : unbounded;
}

// Returns the interval of the number of terms in a ReduceSum or CumSum.
static Interval get_term_count(const OpContext *context) {
    const AbstractValue *tensor = op_get_input(context, 0);
    bool is_summed[MAX_RANK] = {};
    const Expr *axis = op_get_scalar_input(context, 1), *count = op_make_constant_dim(context, 1);
    if (tensor->rank < 0 ||
        (context->code == OP_ReduceSum && !op_read_reduced_axes(context, tensor->rank, is_summed)))
        return unbounded;
    if (context->code == OP_CumSum)
        count = sym_is_constant(axis) ? abstract_value_get_dim(tensor, axis->constant) : nullptr;
    for (int i = 0; i < tensor->rank; i++)
        if (is_summed[i]) count = sym_multiply(context->symbols, count, tensor->dims[i]);
    return (Interval){0, get_expr_interval(count).high};
}

static Interval infer_arithmetic(const OpContext *context, Interval a, Interval b) {
    double magnitude = fmax(-a.low, a.high);
    switch (context->code) {
    case OP_Add: return (Interval){a.low + b.low, a.high + b.high};
    case OP_Sub: return (Interval){a.low - b.high, a.high - b.low};
    case OP_Mul: return multiply_intervals(a, b);
    case OP_Neg: return (Interval){-a.high, -a.low};
    case OP_Abs: return (Interval){isinf(magnitude) ? -INFINITY : 0, magnitude};
    case OP_Div: return (Interval){a.low >= 0 && b.low >= 0 ? 0 : -magnitude, magnitude};
    // The most negative int32 modulo -1 overflows.
    case OP_Mod:
        return b.low < 0 ? unbounded
                         : (Interval){a.low >= 0 || !op_get_int_attr(context, "fmod") ? 0 : -b.high, b.high};
    case OP_Range: return join_intervals(a, b);
    case OP_ReduceMax:
    case OP_ReduceMin: return abstract_value_count_elements(op_get_input(context, 0)) > 0 ? a : unbounded;
    case OP_Cast: return a;
    case OP_CumSum:
    case OP_ReduceSum: return multiply_intervals(a, get_term_count(context));
    default: return unbounded;
    }
}

static Interval infer_result(Ranges *ranges, Node *node) {
    OpContext context = op_make_context(ranges->analysis, node);
    Interval a = ranges_get_interval(ranges, node_get_operand(node, 0)),
             b = ranges_get_interval(ranges, node_get_operand(node, 1));
    const Literal *fill = attrs_get_tensor(node->attrs, "value");
    switch (context.code) {
    case OP_Shape:
    case OP_ArgMax:
    case OP_ArgMin:
    case OP_NonZero: return (Interval){0, INT32_MAX};
    case OP_Min: return (Interval){join_operands(ranges, node, true).low, fmin(a.high, b.high)};
    case OP_Max: return (Interval){fmax(a.low, b.low), join_operands(ranges, node, true).high};
    case OP_Clip: return join_operands(ranges, node, true);
    case OP_Trilu: return join_intervals(a, (Interval){});
    case OP_Pad:
        return join_intervals(a, op_has_input(&context, 2)
                                     ? ranges_get_interval(ranges, node_get_operand(node, 2))
                                     : (Interval){});
    case OP_ConstantOfShape: {
        if (!fill) return unbounded;
        AbstractValue tensor = abstract_value_from_literal(ranges->analysis, fill);
        return get_proved_interval(ranges, &tensor);
    }
    default:
        return context.code == OP_Where || ranges_is_copied_operand(node, 0)
                   ? join_operands(ranges, node, false)
                   : infer_arithmetic(&context, a, b);
    }
}

void ranges_infer_node(Ranges *ranges, Node *node) {
    for (uint32_t i = 0; i < node->output_count && op_get_info(node)->infer; i++) {
        Value *output = &node->outputs[i];
        if (abstract_value_get(output)->dtype != DT_INT64) continue;
        OpCode code = node_get_opcode(node);
        // The outputs of a Split have one interval.
        Interval interval = code == OP_TopK && i == 1 ? (Interval){0, INT32_MAX}
                            : i == 0                  ? infer_result(ranges, node)
                            : code == OP_Split        ? ranges_get_interval(ranges, node_get_operand(node, 0))
                                                      : unbounded;
        // A result that may wrap around has no bound on either side.
        if (!(interval.low >= -MAX_EXACT_BOUND && interval.high <= MAX_EXACT_BOUND)) interval = unbounded;
        ranges_set_interval(
            ranges, output,
            intersect_intervals(interval, get_proved_interval(ranges, abstract_value_get(output))));
    }
}
