#include "transforms/attention/heads.h"

#include "ir/order.h"

// An Expand or Tile of rank 5, whose axes `head_axis` and `head_axis + 1` a Reshape merges.
typedef struct {
    PermutedValue operand; // the permutation applies to the merged tensor
    const Expr *dims[4];   // of the merged tensor
    Node *repetition;      // the Expand or Tile
    int head_axis;
} RepeatedHeads;

bool attention_is_shared_by_heads(const Rewriter *rewriter, const Value *mask) {
    return !mask ||
           (attention_get_rank(mask) >= 0 && sym_equals_constant(attention_get_size(rewriter, mask, -3), 1));
}

// PyTorch transposes the keys with the batch and head axes merged: Reshape(Transpose(Reshape(k))). Moves that
// Transpose into the permutation.
static void absorb_merged_transpose(Rewriter *rewriter, RepeatedHeads *heads) {
    const Node *view = attention_match_view(rewriter, heads->operand.value);
    if (!view || attention_get_rank(node_get_operand(view, 0)) != 3) return;
    PermutedValue merged = attention_wrap_value(node_get_operand(view, 0));
    attention_absorb_producers(rewriter, &merged, nullptr);
    const Expr **dims = abstract_value_get(merged.value)->dims;
    if (merged.perm[1] != 2 || merged.perm[2] != 1 || dims[1] != heads->dims[3] || dims[2] != heads->dims[2])
        return;
    heads->operand.value = merged.value;
    heads->dims[2] = dims[1];
    heads->dims[3] = dims[2];
    for (int i = 0; i < 4; i++)
        if (heads->operand.perm[i] >= 2) heads->operand.perm[i] ^= 1;
}

// Returns whether the views after the repetition only merge the head axis with the next one. They preserve
// the element count, so the other sizes are equal if at most one is in doubt, or if none can have grown.
static bool merges_only_heads(const Rewriter *rewriter, const RepeatedHeads *heads) {
    const Expr **repeated = abstract_value_get_result(heads->repetition)->dims;
    int axis = heads->head_axis, differing_count = 0;
    MATCH(sym_is_constant(repeated[axis]) && sym_is_constant(repeated[axis + 1]) &&
          repeated[axis + 1]->constant > 0);
    MATCH(sym_multiply(rewriter->analysis->symbols, repeated[axis], repeated[axis + 1]) == heads->dims[axis]);
    bool covers_all = true;
    for (int i = 0; i < 4; i++) {
        if (i == axis) continue;
        differing_count += repeated[i + (i > axis)] != heads->dims[i];
        covers_all &= attention_size_covers(rewriter, repeated[i + (i > axis)], heads->dims[i]);
    }
    return differing_count <= 1 || covers_all;
}

// Returns whether the repetition may also enlarge an axis other than the one after the heads.
static bool repeats_other_axes(const RepeatedHeads *heads) {
    const Expr **source = abstract_value_get(node_get_operand(heads->repetition, 0))->dims,
               **repeated = abstract_value_get_result(heads->repetition)->dims;
    for (int i = 0; i < 5; i++)
        if (i != heads->head_axis + 1 && source[i] != repeated[i]) return true;
    return false;
}

static bool match_repeated_heads(Rewriter *rewriter, const PermutedValue *operand, RepeatedHeads *heads) {
    MATCH(attention_get_rank(operand->value) == 4);
    heads->operand = *operand;
    memcpy(heads->dims, abstract_value_get(operand->value)->dims, sizeof heads->dims);
    absorb_merged_transpose(rewriter, heads);
    heads->head_axis = heads->operand.perm[1];
    Value *value = heads->operand.value;
    for (int depth = 0; depth < MAX_SCORE_STEPS && attention_match_view(rewriter, value); depth++)
        value = node_get_operand(value->node, 0);
    Node *node = heads->repetition = rewriter_get_producer(rewriter, value);
    MATCH(node && (node_get_opcode(node) == OP_Expand || node_get_opcode(node) == OP_Tile));
    const AbstractValue *source = abstract_value_get(node_get_operand(node, 0));
    MATCH(attention_get_rank(value) == 5 && source->rank == 5 &&
          sym_equals_constant(source->dims[heads->head_axis + 1], 1));
    MATCH(merges_only_heads(rewriter, heads));
    return !repeats_other_axes(heads) ||
           (node_get_opcode(node) == OP_Expand &&
            abstract_value_count_elements(abstract_value_get(node_get_operand(node, 1))) == 5);
}

// Makes the Shape nodes of the repeated tensor read `distinct` instead, so that the repetition becomes dead.
static void redirect_shape_consumers(const Emitter *emitter, const RepeatedHeads *heads, Value *distinct) {
    Rewriter *rewriter = emitter->rewriter;
    const AbstractValue *repeated = abstract_value_get(heads->operand.value);
    if (repeated->rank != 4 || memcmp(repeated->dims, heads->dims, sizeof heads->dims) != 0) return;
    Nodes shapes = {};
    EACH_USE (use, heads->operand.value)
        if (rewriter_match_producer(rewriter, use->user->outputs, OP_Shape))
            PUSH(rewriter->scratch, shapes, use->user);
    nodes_sort_by_id(&shapes);
    EACH (shape, shapes) {
        OpContext context = op_make_context(rewriter->analysis, *shape);
        int start = 0, end = 0;
        op_read_shape_range(&context, 4, &start, &end);
        if (start >= end || value_is_output((*shape)->outputs)) continue;
        Value *sizes[4];
        for (int i = start; i < end; i++)
            sizes[i - start] = i == heads->head_axis ? EMIT_INTS(emitter, heads->dims[i]->constant)
                                                     : attention_emit_unshared_size(emitter, distinct, i - 4);
        rewriter_replace_uses(rewriter, (*shape)->outputs,
                              attention_emit_concat(emitter, sizes, end - start));
        rewriter_erase_if_dead(rewriter, *shape);
    }
}

static PermutedValue emit_distinct_heads(const Emitter *emitter, const RepeatedHeads *heads) {
    PermutedValue result = heads->operand;
    result.value =
        attention_emit_squeeze(emitter, node_get_operand(heads->repetition, 0), heads->head_axis + 1);
    if (!repeats_other_axes(heads)) return result;
    int64_t axes[4];
    for (int i = 0; i < 4; i++) axes[i] = i + (i > heads->head_axis);
    Value *shape = EMIT(emitter, OP_Gather, node_get_operand(heads->repetition, 1),
                        attention_emit_ints(emitter, axes, 4));
    result.value = EMIT(emitter, OP_Expand, result.value, shape);
    return result;
}

bool attention_ungroup_heads(const Emitter *emitter, PermutedValue *key, PermutedValue *value) {
    RepeatedHeads keys, values;
    MATCH(match_repeated_heads(emitter->rewriter, key, &keys) &&
          match_repeated_heads(emitter->rewriter, value, &values));
    for (int i = 0; i < 2; i++)
        MATCH(abstract_value_get_result(keys.repetition)->dims[keys.head_axis + i] ==
              abstract_value_get_result(values.repetition)->dims[values.head_axis + i]);
    *key = emit_distinct_heads(emitter, &keys);
    *value = emit_distinct_heads(emitter, &values);
    redirect_shape_consumers(emitter, &keys, key->value);
    redirect_shape_consumers(emitter, &values, value->value);
    return true;
}
