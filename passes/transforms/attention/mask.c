#include "transforms/attention/mask.h"

#include <float.h>
#include <math.h>

static constexpr int MAX_RANGE_DEPTH = 32;
static constexpr ValueRange UNKNOWN_RANGE = {-INFINITY, INFINITY};
static constexpr double FLOAT16_LOWEST = -65504;
// A float16 mask above this rounds a score that is added to it by at most 1/128.
static constexpr double MIN_PRECISE_FLOAT16_MASK = -32;

// What one scan of a constant finds.
typedef struct {
    ValueRange range;
    double min_row_maximum; // the minimum over the rows of the last axis
} LiteralSummary;

double attention_get_lowest(DType dtype) {
    return dtype == DT_FLOAT16 ? FLOAT16_LOWEST : -FLT_MAX;
}

static const LiteralSummary *summarise_literal(Rewriter *rewriter, const AbstractValue *tensor) {
    const Literal *literal = tensor->literal;
    HashMapEntry *entry = attention_get_cache_entry(rewriter, "literal", &(int64_t){(intptr_t)literal}, 1);
    if (entry->value) return entry->value;
    LiteralSummary summary = {{INFINITY, -INFINITY}, INFINITY};
    const void *data = abstract_value_load_data(rewriter->analysis, tensor, rewriter->scratch);
    int64_t width = literal->rank ? literal->dims[literal->rank - 1] : 1;
    for (int64_t row = 0; row < literal->count; row += width) {
        cancellation_check();
        double row_maximum = -INFINITY;
        for (int64_t i = row; i < row + width; i++) {
            double element = element_get_double(literal->dtype, data, i);
            summary.range.low = fmin(summary.range.low, element);
            row_maximum = fmax(row_maximum, element);
        }
        summary.range.high = fmax(summary.range.high, row_maximum);
        summary.min_row_maximum = fmin(summary.min_row_maximum, row_maximum);
    }
    return entry->value = CLONE(rewriter->arena, &summary, 1);
}

static ValueRange join_ranges(ValueRange a, ValueRange b) {
    return (ValueRange){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static ValueRange multiply_ranges(ValueRange a, ValueRange b) {
    double products[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
    ValueRange range = {INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(products); i++)
        range =
            join_ranges(range, isnan(products[i]) ? UNKNOWN_RANGE : (ValueRange){products[i], products[i]});
    return range;
}

static ValueRange compute_range(Rewriter *rewriter, Value *value, int depth);

static ValueRange compute_node_range(Rewriter *rewriter, const Node *node, int depth) {
    OpCode opcode = node_get_opcode(node);
    unsigned traits = op_get_info(node)->traits;
    if (opcode == OP_Cast || (traits & TRAIT_COPIES_FIRST_INPUT && !(traits & TRAIT_COPIES_INPUTS)))
        return compute_range(rewriter, node_get_operand(node, 0), depth);
    if (opcode == OP_Trilu)
        return join_ranges(compute_range(rewriter, node_get_operand(node, 0), depth), (ValueRange){});
    if (opcode != OP_Where && opcode != OP_Add && opcode != OP_Sub && opcode != OP_Mul) return UNKNOWN_RANGE;
    size_t first = opcode == OP_Where;
    ValueRange a = compute_range(rewriter, node_get_operand(node, first), depth),
               b = compute_range(rewriter, node_get_operand(node, first + 1), depth);
    if (opcode == OP_Where) return join_ranges(a, b);
    if (opcode == OP_Mul) return multiply_ranges(a, b);
    return opcode == OP_Add ? (ValueRange){a.low + b.low, a.high + b.high}
                            : (ValueRange){a.low - b.high, a.high - b.low};
}

static ValueRange compute_range(Rewriter *rewriter, Value *value, int depth) {
    const AbstractValue *tensor = abstract_value_get(value);
    if (tensor->dtype == DT_BOOL) return (ValueRange){0, 1};
    if (tensor->dtype != DT_FLOAT32 && tensor->dtype != DT_FLOAT16) return UNKNOWN_RANGE;
    if (tensor->literal) return summarise_literal(rewriter, tensor)->range;
    const Node *node = rewriter_get_producer(rewriter, value);
    if (!node || depth == MAX_RANGE_DEPTH) return UNKNOWN_RANGE;
    HashMapEntry *entry = attention_get_cache_entry(rewriter, "range", &(int64_t){node->id}, 1);
    if (!entry->value) {
        ValueRange range = compute_node_range(rewriter, node, depth + 1);
        double lowest = attention_get_lowest(tensor->dtype);
        if (!(range.low >= lowest)) range.low = -INFINITY;
        if (!(range.high <= -lowest)) range.high = INFINITY;
        entry->value = CLONE(rewriter->arena, &range, 1);
    }
    return *(const ValueRange *)entry->value;
}

ValueRange attention_compute_range(Rewriter *rewriter, Value *value) {
    return compute_range(rewriter, value, 0);
}

// Applies `step` to `mask`, the part of the scores that does not depend on Q·Kᵀ. nullptr stands for zero.
static Value *apply_step(const Emitter *emitter, const ScoreStep *step, DType dtype, Value *mask) {
    OpCode opcode = node_get_opcode(step->node);
    if (step->kind == STEP_BIAS) {
        Value *bias = attention_emit_cast(emitter, step->operand, dtype);
        if (mask) return EMIT(emitter, opcode, mask, bias);
        return opcode == OP_Add ? bias : EMIT(emitter, OP_Neg, bias);
    }
    if (step->kind == STEP_FILL) {
        Value *operands[3] = {step->operand};
        operands[step->score_index] = mask ? mask : attention_emit_scalar(emitter, dtype, 0);
        operands[3 - step->score_index] = attention_emit_scalar(emitter, dtype, step->number);
        return attention_emit_node(emitter, OP_Where, nullptr, operands, 3);
    }
    if (!mask || (step->kind != STEP_SCALE && step->kind != STEP_CLAMP)) return mask;
    return EMIT(emitter, step->kind == STEP_SCALE ? OP_Mul : OP_Max, mask,
                attention_emit_scalar(emitter, dtype, step->number));
}

Value *attention_emit_mask(const Emitter *emitter, const AttentionPattern *pattern, Value *score_shape) {
    Value *mask = nullptr;
    bool is_reshaped = false;
    for (const ScoreStep *step = pattern->steps; step < pattern->steps + pattern->step_count; step++) {
        if (step->kind != STEP_VIEW) {
            mask = apply_step(emitter, step, pattern->dtype, mask);
            continue;
        }
        // With the full shape of the scores, the mask can pass through the same views.
        if (!mask) mask = attention_emit_scalar(emitter, pattern->dtype, 0);
        if (!is_reshaped) mask = EMIT(emitter, OP_Expand, mask, score_shape);
        is_reshaped = true;
        Value *operands[] = {mask, node_get_operand(step->node, 1)};
        mask = attention_emit_node(emitter, node_get_opcode(step->node), step->node->attrs, operands,
                                   operands[1] ? 2 : 1);
    }
    if (!is_reshaped ||
        abstract_value_has_same_shape(abstract_value_get(mask), abstract_value_get(pattern->scores)))
        return mask;
    return attention_emit_reshape(emitter, mask, score_shape);
}

static Value *emit_row_maximum(const Emitter *emitter, Value *mask) {
    return EMIT(emitter, OP_ReduceMax, mask, EMIT_INTS(emitter, -1));
}

Value *attention_emit_masked_rows(const Emitter *emitter, Value *mask, double threshold) {
    Value *maximum = emit_row_maximum(emitter, mask);
    return EMIT(emitter, OP_Less, maximum,
                attention_emit_scalar(emitter, attention_get_dtype(mask), threshold));
}

bool attention_may_mask_row(Rewriter *rewriter, Value *mask, double threshold) {
    const AbstractValue *tensor = abstract_value_get(mask);
    return threshold > (tensor->literal ? summarise_literal(rewriter, tensor)->min_row_maximum
                                        : attention_compute_range(rewriter, mask).low);
}

// ONNX Runtime adds a float16 mask in float32, which preserves the scores of a fully masked row, but its
// Attention rounds the sum to float16. Subtracting the maximum of each row makes that rounding harmless, and
// turns a row of -inf into NaN.
static Value *emit_shifted_mask(const Emitter *emitter, Value *mask) {
    if (!attention_may_mask_row(emitter->rewriter, mask, MIN_PRECISE_FLOAT16_MASK)) return mask;
    return EMIT(emitter, OP_Sub, mask, emit_row_maximum(emitter, mask));
}

Value *attention_emit_portable_mask(const Emitter *emitter, Value *mask, bool keeps_nan) {
    DType dtype = attention_get_dtype(mask);
    if (dtype == DT_FLOAT16) return emit_shifted_mask(emitter, mask);
    double lowest = -FLT_MAX, second_lowest = nextafterf(-FLT_MAX, 0);
    if (!attention_may_mask_row(emitter->rewriter, mask, second_lowest)) return mask;
    Value *replacement = attention_emit_scalar(emitter, dtype, second_lowest);
    if (!attention_may_mask_row(emitter->rewriter, mask, lowest) && !abstract_value_get(mask)->literal)
        return EMIT(emitter, OP_Max, mask, replacement);
    Value *is_lowest = EMIT(emitter, OP_Equal, mask, attention_emit_scalar(emitter, dtype, lowest));
    Value *raised = EMIT(emitter, OP_Where, is_lowest, replacement, mask);
    if (!keeps_nan) return raised;
    // The difference is NaN for a row of -inf, and otherwise 0.
    Value *maximum = emit_row_maximum(emitter, mask);
    return EMIT(emitter, OP_Add, raised, EMIT(emitter, OP_Sub, maximum, maximum));
}
