// The rules that move the surroundings of an Attention into it. They also apply to one that an exporter
// wrote.
#include "transforms/attention/heads.h"
#include "transforms/attention/rules.h"

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, OPERAND_COUNT };

// Returns whether `node` has Q, K and V of rank 4, at most a mask besides, and one output.
static bool is_plain_attention(const Node *node) {
    for (size_t i = QUERY; i <= VALUE; i++) MATCH(attention_get_rank(node_get_operand(node, i)) == 4);
    return node->operand_count <= PAST_KEY && node->output_count == 1;
}

static bool absorb_grouped_heads(Rewriter *rewriter, Node *node) {
    MATCH(is_plain_attention(node) && attention_is_shared_by_heads(rewriter, node_get_operand(node, MASK)));
    PermutedValue key = attention_wrap_value(node_get_operand(node, KEY)),
                  value = attention_wrap_value(node_get_operand(node, VALUE));
    attention_absorb_producers(rewriter, &key, nullptr);
    attention_absorb_producers(rewriter, &value, nullptr);
    const Emitter *emitter = &(Emitter){rewriter, node};
    MATCH(attention_ungroup_heads(emitter, &key, &value));
    Value *operands[] = {node_get_operand(node, QUERY),
                         attention_emit_transpose(emitter, key.value, key.perm), nullptr,
                         node_get_operand(node, MASK)};
    operands[VALUE] = attention_emit_transpose(emitter, value.value, value.perm);
    return rewriter_replace_op_in_place(rewriter, node, OP_Attention,
                                        attrs_remove(rewriter->graph->arena, node->attrs, "kv_num_heads"),
                                        operands, node->operand_count);
}

// Returns the Concat of the past and the new entries that is operand `index` of `node`, or nullptr. It must
// have no other consumer, since that might precede `node`.
static Node *match_cache(const Rewriter *rewriter, const Node *node, size_t index) {
    Node *concat = rewriter_match_producer(rewriter, node_get_operand(node, index), OP_Concat);
    if (!concat || concat->operand_count != 2 || !value_is_output(concat->outputs)) return nullptr;
    EACH_USE (use, concat->outputs)
        if (use != &node->inputs[index] && node_get_opcode(use->user) != OP_NetOutput) return nullptr;
    int64_t axis = rewriter_get_int_attr(concat, "axis");
    bool has_ranks = attention_get_rank(node_get_operand(concat, 0)) == 4 &&
                     attention_get_rank(node_get_operand(concat, 1)) == 4;
    return has_ranks && (axis == 2 || axis == -2) ? concat : nullptr;
}

static bool has_equal_lengths(const Rewriter *rewriter, const Node *keys, const Node *values, size_t index) {
    return attention_get_size(rewriter, node_get_operand(keys, index), -2) ==
           attention_get_size(rewriter, node_get_operand(values, index), -2);
}

static bool absorb_kv_cache(Rewriter *rewriter, Node *node) {
    MATCH(is_plain_attention(node));
    // A past shifts the diagonal of the causal mask, and of the windows of later opsets.
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        MATCH(!strstr(node->attrs->items[i].name, "window"));
    MATCH(!rewriter_get_int_attr(node, "is_causal"));
    Node *keys = match_cache(rewriter, node, KEY), *values = match_cache(rewriter, node, VALUE);
    MATCH(keys && values &&
          (has_equal_lengths(rewriter, keys, values, 0) || has_equal_lengths(rewriter, keys, values, 1)));
    Value *operands[OPERAND_COUNT] = {
        [QUERY] = node_get_operand(node, QUERY), [KEY] = node_get_operand(keys, 1),
        [VALUE] = node_get_operand(values, 1),   [MASK] = node_get_operand(node, MASK),
        [PAST_KEY] = node_get_operand(keys, 0),  [PAST_VALUE] = node_get_operand(values, 0)};
    Node *fused = rewriter_notify_inserted(
        rewriter, node_add(node, OP_Attention, node->attrs, operands, OPERAND_COUNT, 3));
    rewriter_replace_output_uses(rewriter, keys->outputs, &fused->outputs[KEY]);
    rewriter_replace_output_uses(rewriter, values->outputs, &fused->outputs[VALUE]);
    return rewriter_replace_node_keeping_name(rewriter, node, fused->outputs);
}

// Returns x if `value` is x with the axes 1 and 2 swapped, else nullptr.
static Value *match_head_transpose(Rewriter *rewriter, Value *value) {
    if (attention_get_rank(value) != 4) return nullptr;
    PermutedValue operand = attention_wrap_value(value);
    attention_absorb_producers(rewriter, &operand, nullptr);
    return operand.perm[0] == 0 && operand.perm[1] == 2 && operand.perm[2] == 1 ? operand.value : nullptr;
}

// Returns whether the head count and the head size of `value`, as [batch, sequence, head, size], are
// constant.
static bool has_static_heads(const Value *value) {
    const Expr **dims = abstract_value_get(value)->dims;
    return sym_is_constant(dims[2]) && dims[2]->constant > 0 && dims[2]->constant <= INT32_MAX &&
           sym_is_constant(dims[3]) && dims[3]->constant > 0 && dims[3]->constant <= INT32_MAX;
}

// Returns `value`, as [batch, sequence, head, size], with the last two axes merged.
static Value *emit_packed_heads(const Emitter *emitter, Value *value) {
    const Expr **dims = abstract_value_get(value)->dims;
    const Node *view = attention_match_view(emitter->rewriter, value);
    const AbstractValue *source = abstract_value_get(view ? node_get_operand(view, 0) : nullptr);
    if (view && source->rank == 3 && source->dims[0] == dims[0] && source->dims[1] == dims[1])
        return node_get_operand(view, 0);
    return EMIT(emitter, OP_Reshape, value, EMIT_INTS(emitter, 0, 0, dims[2]->constant * dims[3]->constant));
}

static bool absorb_head_transposes(Rewriter *rewriter, Node *node) {
    Node *attention = rewriter_match_single_use_producer(rewriter, node_get_operand(node, 0), OP_Attention);
    MATCH(attention && is_plain_attention(attention) && match_head_transpose(rewriter, node->outputs));
    Value *operands[] = {nullptr, nullptr, nullptr, node_get_operand(attention, MASK)};
    const Expr **dims[MASK];
    for (size_t i = QUERY; i <= VALUE; i++) {
        operands[i] = match_head_transpose(rewriter, node_get_operand(attention, i));
        MATCH(operands[i] && has_static_heads(operands[i]));
        dims[i] = abstract_value_get(operands[i])->dims;
    }
    const Emitter *emitter = &(Emitter){rewriter, node};
    for (size_t i = QUERY; i <= VALUE; i++) operands[i] = emit_packed_heads(emitter, operands[i]);
    Arena *arena = rewriter->graph->arena;
    const Attrs *attrs =
        attrs_set(arena, attention->attrs, attr_from_int(arena, "q_num_heads", dims[QUERY][2]->constant));
    attrs = attrs_set(arena, attrs, attr_from_int(arena, "kv_num_heads", dims[KEY][2]->constant));
    Value *packed =
        rewriter_emit_node(rewriter, node, OP_Attention, attrs, operands, attention->operand_count);
    edit_log_add_origin(packed->node, attention);
    Value *shape = EMIT_INTS(emitter, 0, 0, dims[QUERY][2]->constant, dims[VALUE][3]->constant);
    return rewriter_replace_op_in_place(rewriter, node, OP_Reshape, nullptr, VALUES(packed, shape));
}

const Rule grouped_heads_rule = {.name = "grouped-heads",
                                 .created_ops = OPS(OP_Attention, ATTENTION_SHAPE_OPS, OP_Gather),
                                 .ops = OPS(OP_Attention),
                                 .apply = absorb_grouped_heads};
const Rule kv_cache_rule = {
    .name = "kv-cache", .created_ops = OPS(OP_Attention), .ops = OPS(OP_Attention), .apply = absorb_kv_cache};
const Rule packed_heads_rule = {.name = "packed-heads",
                                .created_ops = OPS(OP_Attention, OP_Reshape),
                                .ops = OPS(OP_Transpose),
                                .apply = absorb_head_transposes};
