// Decompositions of RotaryEmbedding, both the standard operator and that of com.microsoft.
#include "transforms/decompose/emitter.h"

// Rotates the pairs of the last axis of `x`, which is [batch, heads, sequence, 2 * half_size].
static Value *emit_rotation(Emitter *emitter, Value *x, Value *cos, Value *sin, int64_t half_size) {
    bool is_interleaved = op_get_int_attr(&emitter->context, "interleaved");
    if (is_interleaved) {
        x = emitter_reshape(emitter, x, INTS(0, 0, 0, half_size, 2));
        cos = emitter_unsqueeze(emitter, cos, INTS(4));
        sin = emitter_unsqueeze(emitter, sin, INTS(4));
    }
    int64_t size = is_interleaved ? 1 : half_size;
    Value *first = emitter_slice(emitter, x, -1, 0, size),
          *second = emitter_slice(emitter, x, -1, size, 2 * size);
    Value *real = EMIT(emitter, Sub, EMIT(emitter, Mul, first, cos), EMIT(emitter, Mul, second, sin));
    Value *imaginary = EMIT(emitter, Add, EMIT(emitter, Mul, first, sin), EMIT(emitter, Mul, second, cos));
    Value *rotated = emitter_concat(emitter, -1, VALUES(real, imaginary));
    return is_interleaved ? emitter_reshape(emitter, rotated, INTS(0, 0, 0, 2 * half_size)) : rotated;
}

// Returns the cache that is operand `index` as [batch, 1, sequence, half_size].
static Value *emit_angles(Emitter *emitter, size_t index, int64_t half_size) {
    Value *cache = emitter_get_operand(emitter, index), *positions = emitter_get_operand(emitter, 3);
    if (positions) cache = emitter_gather(emitter, cache, 0, positions);
    cache = emitter_slice(emitter, cache, 2, 0, half_size);
    return emitter_unsqueeze(emitter, emitter_widen(emitter, cache), INTS(1));
}

static Value *emit_rotary_embedding(Emitter *emitter) {
    REQUIRE(emitter, emitter->rank == 3 || emitter->rank == 4, "the rank of its operand is unknown");
    Value *x = emitter_widen(emitter, emitter->input);
    if (emitter->rank == 3)
        x = emitter_split_heads(emitter, x, op_get_int_attr(&emitter->context, "num_heads"));
    int64_t head_size = emitter_get_static_size(x, 3),
            size = op_get_int_attr(&emitter->context, "rotary_embedding_dim");
    if (!size && head_size < 0) head_size = 2 * emitter_get_static_size(emitter_get_operand(emitter, 1), -1);
    if (!size) size = head_size;
    REQUIRE(emitter, size > 0 && size % 2 == 0, "the size of the rotated part is unknown or odd");
    Value *cos = emit_angles(emitter, 1, size / 2), *sin = emit_angles(emitter, 2, size / 2);
    Value *result = emit_rotation(emitter, size == head_size ? x : emitter_slice(emitter, x, 3, 0, size), cos,
                                  sin, size / 2);
    if (size != head_size)
        result = emitter_concat(emitter, 3, VALUES(result, emitter_slice(emitter, x, 3, size, INT64_MAX)));
    return emitter_cast_to_result(emitter,
                                  emitter->rank == 3 ? emitter_merge_heads(emitter, result) : result);
}

// Its positions are [batch, sequence], or one offset.
static Value *emit_contrib_rotary_embedding(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    REQUIRE(emitter,
            !op_get_int_attr(context, "is_packed_batching") &&
                attrs_get_float(context->attrs, "scale", 1) == 1,
            "it has packed batching or a scale");
    Value *x = emitter->input, *positions = emitter_get_operand(emitter, 1),
          *cos = emitter_get_operand(emitter, 2);
    int position_rank = abstract_value_get(positions)->rank;
    REQUIRE(emitter, emitter->rank >= 3 && position_rank >= 0, "the rank of an operand is unknown");
    if (position_rank < 2) {
        positions = EMIT(emitter, Add, emitter_add_indices(emitter, x, -2), positions);
        Value *shape = emitter_concat(
            emitter, 0, VALUES(emitter_add_size(emitter, x, 0), emitter_add_size(emitter, x, -2)));
        positions = EMIT(emitter, Expand, positions, shape);
    }
    int64_t size = op_get_int_attr(context, "rotary_embedding_dim"),
            head_count = op_get_int_attr(context, "num_heads");
    int64_t cache_size = 2 * emitter_get_static_size(cos, 1), last_size = emitter_get_static_size(x, -1);
    if (emitter->rank == 3 && !head_count && cache_size > 0) head_count = last_size / cache_size;
    int64_t head_size = emitter->rank == 4 ? last_size : head_count > 0 ? last_size / head_count : -1;
    REQUIRE(emitter, cache_size > 0 && cache_size == (size ? size : head_size),
            "its caches do not have half the size of the rotated part");
    const Attrs *attrs =
        emitter_set_int(emitter, nullptr, "interleaved", op_get_int_attr(context, "interleaved"));
    attrs = emitter_set_int(emitter, attrs, "rotary_embedding_dim", size);
    if (emitter->rank == 3) attrs = emitter_set_int(emitter, attrs, "num_heads", head_count);
    return emitter_add_node(emitter, OP_RotaryEmbedding, attrs,
                            VALUES(x, cos, emitter_get_operand(emitter, 3), positions));
}

const Decomposition decompose_rotary[] = {
    {OP_RotaryEmbedding, emit_rotary_embedding},
    {MS_RotaryEmbedding, emit_contrib_rotary_embedding},
    {},
};
