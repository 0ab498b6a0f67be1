// The rule "attention": replaces a matched pattern by Attention, with operands in the shapes that ONNX
// Runtime accepts.
#include "transforms/attention/heads.h"
#include "transforms/attention/mask.h"
#include "transforms/attention/rules.h"

static constexpr int HEAD_AXIS = -3;

// The operands of the Attention that is being built. Q, K and V have the same rank.
typedef struct {
    Value *query, *key, *value;
    Value *mask; // nullptr if there is none
    int rank;    // at least 3
    // If the heads are grouped: a tensor with as many heads as the result. Else nullptr.
    Value *head_source;
} Operands;

static Value *emit_operand(const Emitter *emitter, const PermutedValue *operand, DType dtype, int rank) {
    Value *transposed = attention_emit_transpose(emitter, operand->value, operand->perm);
    return attention_emit_leading_axes(emitter, attention_emit_cast(emitter, transposed, dtype), rank);
}

// Returns Q, multiplied by the scales that are not constant.
static Value *emit_query(const Emitter *emitter, const AttentionPattern *pattern, int rank) {
    Value *query = emit_operand(emitter, &pattern->query, pattern->dtype, rank);
    for (const ScoreStep *step = pattern->steps; step < pattern->steps + pattern->step_count; step++)
        if (step->kind == STEP_FACTOR)
            query = EMIT(emitter, node_get_opcode(step->node), query,
                         attention_emit_cast(emitter, step->operand, pattern->dtype));
    return query;
}

// Returns the shape of Q·Kᵀ, without a dependency on that product.
static Value *emit_score_shape(const Emitter *emitter, const AttentionPattern *pattern) {
    int rank = attention_get_rank(pattern->scores);
    Value *key = emit_operand(emitter, &pattern->key, pattern->dtype, rank), *sizes[MAX_ATTENTION_RANK];
    Expansion query = {.value = emit_operand(emitter, &pattern->query, pattern->dtype, rank)};
    for (int axis = -rank; axis < -2; axis++) attention_require_size(emitter, &query, key, axis);
    attention_emit_expansion(emitter, &query);
    for (int axis = -rank; axis < -1; axis++)
        sizes[rank + axis] = attention_emit_size(emitter, query.value, axis);
    sizes[rank - 1] = attention_emit_size(emitter, key, -2);
    return attention_emit_concat(emitter, sizes, rank);
}

static bool has_one_head(const Rewriter *rewriter, const Value *value) {
    return sym_equals_constant(attention_get_size(rewriter, value, HEAD_AXIS), 1);
}

// Gives Q, K and V the same leading sizes, and K and V the same length.
static void broadcast_operands(const Emitter *emitter, Operands *operands) {
    const Rewriter *rewriter = emitter->rewriter;
    Expansion query = {.value = operands->query}, key = {.value = operands->key},
              value = {.value = operands->value};
    bool is_grouped = operands->head_source || (operands->rank > 3 && has_one_head(rewriter, key.value) &&
                                                has_one_head(rewriter, value.value) &&
                                                attention_is_shared_by_heads(rewriter, operands->mask));
    for (int axis = -operands->rank; axis <= -2; axis++) {
        if (operands->mask) attention_require_size(emitter, &query, operands->mask, axis);
        if (axis == -2 || (axis == HEAD_AXIS && is_grouped)) continue;
        attention_require_size(emitter, &query, key.value, axis);
        attention_require_size(emitter, &query, value.value, axis);
    }
    if (operands->head_source) attention_require_size(emitter, &query, operands->head_source, HEAD_AXIS);
    operands->query = attention_emit_expansion(emitter, &query);
    for (int axis = -operands->rank; axis < -2; axis++) {
        if (axis == HEAD_AXIS && is_grouped) continue;
        attention_require_size(emitter, &key, query.value, axis);
        attention_require_size(emitter, &value, query.value, axis);
    }
    // Only the mask can have broadcast the scores of a single key to the length of V.
    if (operands->mask && !attention_size_covers(rewriter, attention_get_size(rewriter, key.value, -2),
                                                 attention_get_size(rewriter, operands->mask, -1)))
        attention_require_size(emitter, &key, value.value, -2);
    operands->key = attention_emit_expansion(emitter, &key);
    operands->value = attention_emit_expansion(emitter, &value);
}

// Returns `mask` with all of its rows and columns, which ONNX Runtime does not broadcast.
static Value *emit_full_mask(const Emitter *emitter, const Operands *operands, Value *mask) {
    const Rewriter *rewriter = emitter->rewriter;
    const Expr *width = attention_get_size(rewriter, mask, -1);
    Expansion expansion = {.value = mask};
    attention_require_size(emitter, &expansion, operands->query, -2);
    for (int axis = -operands->rank; axis < HEAD_AXIS && operands->rank > 4; axis++)
        attention_require_size(emitter, &expansion, operands->query, axis);
    if (width != attention_get_size(rewriter, operands->key, -2) &&
        width != attention_get_size(rewriter, operands->value, -2) &&
        (!sym_is_constant(width) || width->constant == 1))
        expansion.last_size = attention_emit_size(emitter, operands->value, -2);
    mask = attention_emit_expansion(emitter, &expansion);
    // With one head, the third axis from the end is the batch.
    if (operands->rank == 3 && attention_get_rank(mask) == 3)
        return EMIT(emitter, OP_Unsqueeze, mask, EMIT_INTS(emitter, 1));
    return attention_emit_leading_axes(emitter, mask, operands->rank > 4 ? operands->rank : 2);
}

// Merges the axes before the last three, such as the batch and the windows.
static Value *emit_merged_batch(const Emitter *emitter, Value *value) {
    if (attention_get_rank(value) <= 4) return value;
    Value *sizes[4] = {EMIT_INTS(emitter, -1)};
    for (int i = 1; i < 4; i++) sizes[i] = attention_emit_size(emitter, value, i - 4);
    return EMIT(emitter, OP_Reshape, value, attention_emit_concat(emitter, sizes, 4));
}

static const Attrs *make_attention_attrs(const Rewriter *rewriter, const AttentionPattern *pattern,
                                         int rank) {
    Arena *arena = rewriter->graph->arena;
    const Attrs *attrs = attrs_set(arena, nullptr, attr_from_float(arena, "scale", pattern->scale));
    if (pattern->softcap)
        attrs = attrs_set(arena, attrs, attr_from_float(arena, "softcap", pattern->softcap));
    if (pattern->dtype == DT_FLOAT16 && attention_get_dtype(pattern->softmax->outputs) == DT_FLOAT32)
        attrs = attrs_set(arena, attrs, attr_from_int(arena, "softmax_precision", DT_FLOAT32));
    if (rank > 3) return attrs;
    attrs = attrs_set(arena, attrs, attr_from_int(arena, "q_num_heads", 1));
    return attrs_set(arena, attrs, attr_from_int(arena, "kv_num_heads", 1));
}

// Returns the result of Attention, with the rank of `operands`.
static Value *emit_attention(const Emitter *emitter, const AttentionPattern *pattern,
                             const Operands *operands) {
    Value *inputs[] = {operands->query, operands->key, operands->value, nullptr}, *sizes[MAX_ATTENTION_RANK];
    if (operands->mask)
        inputs[3] = emit_full_mask(
            emitter, operands, attention_emit_portable_mask(emitter, operands->mask, !pattern->zeroes_nan));
    size_t count = operands->mask ? 4 : 3;
    int rank = operands->rank;
    for (size_t i = 0; i < count; i++) inputs[i] = emit_merged_batch(emitter, inputs[i]);
    Value *result = rewriter_emit_node(emitter->rewriter, emitter->anchor, OP_Attention,
                                       make_attention_attrs(emitter->rewriter, pattern, rank), inputs, count);
    if (rank <= 4) return result;
    for (int axis = -rank; axis < 0; axis++)
        sizes[rank + axis] =
            attention_emit_size(emitter, axis == -1 ? operands->value : operands->query, axis);
    return attention_emit_reshape(emitter, result, attention_emit_concat(emitter, sizes, rank));
}

// Returns `value` with zeros in the rows in which `mask`, if there is one, is below `threshold` everywhere.
static Value *emit_zeroed_rows(const Emitter *emitter, Value *value, Value *mask, double threshold) {
    if (!mask || !attention_may_mask_row(emitter->rewriter, mask, threshold)) return value;
    Value *is_masked =
        attention_emit_masked_rows(emitter, attention_emit_leading_axes(emitter, mask, 1), threshold);
    return EMIT(emitter, OP_Where, is_masked, attention_emit_scalar(emitter, attention_get_dtype(value), 0),
                value);
}

static Operands emit_operands(const Emitter *emitter, AttentionPattern *pattern) {
    Operands operands = {.rank = MAX(attention_get_rank(emitter->anchor->outputs), 3)};
    bool reshapes_scores = false;
    for (int i = 0; i < pattern->step_count; i++) reshapes_scores |= pattern->steps[i].kind == STEP_VIEW;
    if (pattern->has_mask) {
        Value *mask = attention_emit_mask(emitter, pattern,
                                          reshapes_scores ? emit_score_shape(emitter, pattern) : nullptr);
        operands.mask = attention_emit_leading_axes(emitter, mask, 1);
    }
    operands.query = emit_query(emitter, pattern, operands.rank);
    // Where a weak fill replaced all scores of a row, a zero query makes them equal again.
    if (pattern->weak_fill)
        operands.query = emit_zeroed_rows(emitter, operands.query, operands.mask, pattern->weak_fill / 2);
    const Expr *head_count = attention_get_size(emitter->rewriter, pattern->scores, HEAD_AXIS);
    if (operands.rank == 4 && !pattern->has_view && sym_is_constant(head_count) && head_count->constant > 1 &&
        attention_is_shared_by_heads(emitter->rewriter, operands.mask) &&
        attention_ungroup_heads(emitter, &pattern->key, &pattern->value))
        operands.head_source = pattern->scores;
    operands.key = emit_operand(emitter, &pattern->key, pattern->dtype, operands.rank);
    operands.value = emit_operand(emitter, &pattern->value, pattern->dtype, operands.rank);
    broadcast_operands(emitter, &operands);
    return operands;
}

static bool fuse_attention(Rewriter *rewriter, Node *node) {
    MATCH(scope_get_opset(node->scope, "") >= ATTENTION_OPSET);
    AttentionPattern pattern = {};
    if (!attention_match_pattern(rewriter, node, &pattern)) {
        if (pattern.softmax && !rewriter->iteration_count)
            pass_emit_remark(rewriter->run, pattern.softmax, "the attention is not fused: %s",
                             pattern.failure_reason);
        return false;
    }
    const Emitter *emitter = &(Emitter){rewriter, node};
    Operands operands = emit_operands(emitter, &pattern);
    Value *result = emit_attention(emitter, &pattern, &operands);
    if (pattern.zeroes_nan)
        result = emit_zeroed_rows(emitter, result, operands.mask, attention_get_lowest(pattern.dtype));
    if (attention_get_rank(node->outputs) == 2) result = attention_emit_squeeze(emitter, result, 0);
    result = attention_emit_cast(emitter, result, attention_get_dtype(node->outputs));
    return rewriter_replace_node_keeping_name(rewriter, node,
                                              attention_emit_transpose(emitter, result, pattern.output_perm));
}

const Rule attention_rule = {.name = "attention",
                             .created_ops =
                                 OPS(OP_Attention, ATTENTION_SHAPE_OPS, OP_Gather, OP_Cast, OP_Where,
                                     OP_Equal, OP_Less, OP_Max, OP_ReduceMax, OP_Neg, OP_Sub, OP_Mul, OP_Div),
                             .ops = OPS(OP_MatMul, OP_Einsum),
                             .apply = fuse_attention};
