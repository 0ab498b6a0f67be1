#include "transforms/attention/emitter.h"

const Expr *attention_get_size(const Rewriter *rewriter, const Value *value, int axis) {
    const Expr *size = abstract_value_get_dim(abstract_value_get(value), axis);
    return size ? size : sym_make_constant(rewriter->analysis->symbols, 1);
}

bool attention_size_covers(const Rewriter *rewriter, const Expr *size, const Expr *other) {
    if (size == other || sym_equals_constant(other, 1)) return true;
    // sym_broadcast() assumes compatible sizes, which the callers that compare a Reshape's sizes cannot.
    return !sym_is_constant(size) && sym_broadcast(rewriter->analysis->symbols, size, other) == size;
}

Node *attention_match_view(const Rewriter *rewriter, const Value *value) {
    Node *node = rewriter_get_producer(rewriter, value);
    return node && op_get_info(node)->traits & TRAIT_VIEW ? node : nullptr;
}

HashMapEntry *attention_get_cache_entry(Rewriter *rewriter, const char *kind, const int64_t *key,
                                        size_t count) {
    size_t key_size = count * sizeof *key, kind_size = strlen(kind) + 1;
    char *bytes = NEW_ARRAY(rewriter->scratch, char, kind_size + key_size);
    memcpy(bytes, kind, kind_size);
    memcpy(bytes + kind_size, key, key_size);
    return hash_map_get_or_add(&rewriter->expressions, (Bytes){bytes, kind_size + key_size});
}

// Returns the cache entry of an emitted tensor. A tensor of an earlier iteration is not shared, because it
// may depend on the anchor.
static HashMapEntry *get_tensor_entry(const Emitter *emitter, const char *kind, const int64_t *key,
                                      size_t count) {
    int64_t scoped_key[MAX_ATTENTION_RANK + 3] = {emitter->anchor->scope->id,
                                                  emitter->rewriter->iteration_count};
    memcpy(scoped_key + 2, key, count * sizeof *key);
    HashMapEntry *entry = attention_get_cache_entry(emitter->rewriter, kind, scoped_key, count + 2);
    const Value *cached = entry->value;
    if (cached && !cached->node->scope) entry->value = nullptr;
    return entry;
}

Value *attention_emit_node(const Emitter *emitter, OpCode opcode, const Attrs *attrs, Value *const *operands,
                           size_t count) {
    int64_t key[MAX_ATTENTION_RANK + 1] = {opcode};
    for (size_t i = 0; i < count; i++) key[i + 1] = (intptr_t)operands[i];
    HashMapEntry *entry = get_tensor_entry(emitter, "node", key, count + 1);
    const Value *cached = entry->value;
    if (!cached || !attrs_equal(cached->node->attrs, attrs))
        entry->value = rewriter_emit_node(emitter->rewriter, emitter->anchor, opcode, attrs, operands, count);
    return entry->value;
}

Value *attention_emit_ints(const Emitter *emitter, const int64_t *values, int count) {
    HashMapEntry *entry = get_tensor_entry(emitter, "ints", values, (size_t)count);
    if (!entry->value) entry->value = rewriter_emit_ints(emitter->rewriter, emitter->anchor, values, count);
    return entry->value;
}

Value *attention_emit_scalar(const Emitter *emitter, DType dtype, double number) {
    int64_t key[2] = {dtype};
    element_set_double(dtype, &key[1], 0, number);
    HashMapEntry *entry = get_tensor_entry(emitter, "scalar", key, 2);
    if (!entry->value)
        entry->value = rewriter_emit_constant(emitter->rewriter, emitter->anchor, dtype, 0, key, &key[1]);
    return entry->value;
}

static Value *emit_shape_slice(const Emitter *emitter, Value *value, int axis) {
    Rewriter *rewriter = emitter->rewriter;
    int rank = attention_get_rank(value), start = rank + axis, perm[MAX_RANK];
    // Reading the operand of a Transpose lets Attention absorb that node.
    Node *transpose = rewriter_match_producer(rewriter, value, OP_Transpose);
    if (transpose && attention_get_rank(node_get_operand(transpose, 0)) == rank) {
        OpContext context = op_make_context(rewriter->analysis, transpose);
        if (op_read_transpose_perm(&context, rank, perm)) {
            value = node_get_operand(transpose, 0);
            start = perm[start];
        }
    }
    const Attrs *attrs = attrs_set(rewriter->graph->arena, rewriter_make_int_attrs(rewriter, "start", start),
                                   attr_from_int(rewriter->graph->arena, "end", start + 1));
    return rewriter_emit_node(rewriter, emitter->anchor, OP_Shape, attrs, &value, 1);
}

Value *attention_emit_unshared_size(const Emitter *emitter, Value *value, int axis) {
    const Expr *size = attention_get_size(emitter->rewriter, value, axis);
    if (sym_is_constant(size)) return EMIT_INTS(emitter, size->constant);

    // The size of a KV cache is read from the operands of its Concat, which Attention can then absorb.
    const Node *concat = rewriter_match_producer(emitter->rewriter, value, OP_Concat);
    int rank = attention_get_rank(value);
    if (!concat || concat->operand_count != 2 || attention_get_rank(node_get_operand(concat, 0)) != rank ||
        attention_get_rank(node_get_operand(concat, 1)) != rank)
        return emit_shape_slice(emitter, value, axis);
    Value *result = emit_shape_slice(emitter, node_get_operand(concat, 0), axis);
    int64_t concat_axis = rewriter_get_int_attr(concat, "axis");
    if (concat_axis == axis || concat_axis == axis + rank)
        result = EMIT(emitter, OP_Add, result, emit_shape_slice(emitter, node_get_operand(concat, 1), axis));
    return result;
}

Value *attention_emit_size(const Emitter *emitter, Value *value, int axis) {
    const Expr *size = attention_get_size(emitter->rewriter, value, axis);
    HashMapEntry *entry = get_tensor_entry(emitter, "size", &(int64_t){size->id}, 1);
    if (!entry->value) entry->value = attention_emit_unshared_size(emitter, value, axis);
    return entry->value;
}

Value *attention_emit_concat(const Emitter *emitter, Value *const *vectors, int count) {
    if (count == 1) return vectors[0];
    return attention_emit_node(emitter, OP_Concat, rewriter_make_int_attrs(emitter->rewriter, "axis", 0),
                               vectors, (size_t)count);
}

Value *attention_emit_reshape(const Emitter *emitter, Value *value, Value *shape) {
    return attention_emit_node(emitter, OP_Reshape,
                               rewriter_make_int_attrs(emitter->rewriter, "allowzero", 1),
                               VALUES(value, shape));
}

Value *attention_emit_cast(const Emitter *emitter, Value *value, DType dtype) {
    if (attention_get_dtype(value) == dtype) return value;
    return attention_emit_node(emitter, OP_Cast, rewriter_make_int_attrs(emitter->rewriter, "to", dtype),
                               &value, 1);
}

Value *attention_emit_transpose(const Emitter *emitter, Value *value, const int *perm) {
    int rank = attention_get_rank(value);
    int64_t axes[MAX_ATTENTION_RANK];
    bool is_identity = true;
    for (int i = 0; i < rank; i++) {
        axes[i] = perm[i];
        is_identity &= perm[i] == i;
    }
    if (is_identity) return value;
    Arena *arena = emitter->rewriter->graph->arena;
    return attention_emit_node(emitter, OP_Transpose,
                               attrs_set(arena, nullptr, attr_from_ints(arena, "perm", axes, (size_t)rank)),
                               &value, 1);
}

Value *attention_emit_leading_axes(const Emitter *emitter, Value *value, int rank) {
    static constexpr int64_t AXES[MAX_ATTENTION_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    int count = rank - attention_get_rank(value);
    return count > 0 ? EMIT(emitter, OP_Unsqueeze, value, attention_emit_ints(emitter, AXES, count)) : value;
}

Value *attention_emit_squeeze(const Emitter *emitter, Value *value, int axis) {
    const Node *view = attention_match_view(emitter->rewriter, value);
    const AbstractValue *shape = abstract_value_get(value),
                        *source = abstract_value_get(view ? node_get_operand(view, 0) : nullptr);
    bool is_inverse = source->rank == shape->rank - 1 && view;
    for (int i = 0; is_inverse && i < source->rank; i++)
        is_inverse = source->dims[i] == shape->dims[i + (i >= axis)];
    return is_inverse ? node_get_operand(view, 0)
                      : EMIT(emitter, OP_Squeeze, value, EMIT_INTS(emitter, axis));
}

// Emits one remark per run about an Expand that is probably a no-op.
static void report_unproven_size(const Emitter *emitter) {
    HashMapEntry *entry = attention_get_cache_entry(emitter->rewriter, "remark", &(int64_t){0}, 1);
    if (entry->value) return;
    entry->value = emitter->anchor;
    pass_emit_remark(
        emitter->rewriter->run, emitter->anchor,
        "operands whose sizes are not provably equal are broadcast with Expand, here and possibly "
        "elsewhere: set \"assume_equal_symbols\" or run \"set-shape\" first to avoid the copies");
}

void attention_require_size(const Emitter *emitter, Expansion *expansion, Value *source, int axis) {
    const Rewriter *rewriter = emitter->rewriter;
    const Expr *size = attention_get_size(rewriter, expansion->value, axis),
               *required = attention_get_size(rewriter, source, axis);
    if ((sym_is_constant(size) && size->constant != 1) || attention_size_covers(rewriter, size, required))
        return;
    if (!sym_is_constant(size)) report_unproven_size(emitter);
    Value **pending = &expansion->sources[-axis - 1];
    if (*pending) {
        const Expr *pending_size = attention_get_size(rewriter, *pending, axis);
        if (sym_is_constant(pending_size) || attention_size_covers(rewriter, pending_size, required)) return;
        if (!attention_size_covers(rewriter, required, pending_size))
            attention_emit_expansion(emitter, expansion);
    }
    *pending = source;
}

Value *attention_emit_expansion(const Emitter *emitter, Expansion *expansion) {
    int count = MAX_ATTENTION_RANK;
    while (count > (expansion->last_size ? 1 : 0) && !expansion->sources[count - 1]) count--;
    if (!count) return expansion->value;
    Value *sizes[MAX_ATTENTION_RANK];
    for (int i = 0; i < count; i++) {
        Value *source = expansion->sources[count - 1 - i];
        if (i == count - 1 && expansion->last_size)
            sizes[i] = expansion->last_size;
        else
            sizes[i] = source ? attention_emit_size(emitter, source, i - count) : EMIT_INTS(emitter, 1);
    }
    Value *expanded =
        EMIT(emitter, OP_Expand, expansion->value, attention_emit_concat(emitter, sizes, count));
    *expansion = (Expansion){.value = expanded};
    return expanded;
}
