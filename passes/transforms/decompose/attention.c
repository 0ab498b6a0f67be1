// Decompositions of Attention, and of Attention, MultiHeadAttention and GroupQueryAttention of com.microsoft.
// Each reads its operands into an AttentionSpec, which emit_attention_core() computes. Scores of 16-bit
// floats are computed in float32.
#include "transforms/decompose/emitter.h"

#include <math.h>

typedef struct {
    Value *query, *key, *value; // [batch, heads, sequence, size], including the past
    Value *bias;                // added to the scores; may be nullptr
    Value *mask;                // bool, false where the score is excluded; may be nullptr
    double scale;               // 0 for 1 / sqrt(size)
    double softcap;             // 0 for none
    bool zeroes_masked_rows;    // a row may be fully masked, and then gives zeros instead of NaN
    Value *stages[4];           // set by emit_attention_core(): the scores, by "qk_matmul_output_mode"
} AttentionSpec;

// Repeats each head of `value` to match the heads of `query`.
static Value *emit_repeated_heads(Emitter *emitter, Value *value, Value *query) {
    const Expr *head_count = abstract_value_get_dim(abstract_value_get(value), 1);
    if (head_count && head_count == abstract_value_get_dim(abstract_value_get(query), 1)) return value;
    int64_t kv_count = emitter_get_static_size(value, 1), query_count = emitter_get_static_size(query, 1);
    if (kv_count == 1) return value; // MatMul broadcasts it
    Value *indices = emitter_add_indices(emitter, query, 1);
    REQUIRE(emitter, kv_count < 0 || query_count < 0 || (kv_count && query_count % kv_count == 0),
            "its number of KV heads does not divide its number of query heads");
    if (kv_count > 0 && query_count > 0 && query_count <= UINT16_MAX) {
        int64_t *heads = NEW_ARRAY(emitter->arena, int64_t, query_count);
        for (int64_t i = 0; i < query_count; i++) heads[i] = i / (query_count / kv_count);
        return emitter_gather(emitter, value, 1, emitter_add_ints(emitter, heads, (size_t)query_count));
    }
    Value *group_size =
        EMIT(emitter, Div, emitter_add_size(emitter, query, 1), emitter_add_size(emitter, value, 1));
    return emitter_gather(emitter, value, 1, EMIT(emitter, Div, indices, group_size));
}

static Value *emit_scores(Emitter *emitter, const AttentionSpec *spec) {
    Value *query = emitter_widen(emitter, spec->query);
    int64_t size = emitter_get_static_size(query, 3);
    if (spec->scale != 0 || size > 0) {
        query = emitter_apply_scalar(emitter, OP_Mul, query,
                                     spec->scale != 0 ? spec->scale : 1 / sqrt((double)size));
    } else {
        Value *float_size =
            emitter_cast(emitter, emitter_add_size(emitter, query, 3), abstract_value_get(query)->dtype);
        query = EMIT(emitter, Div, query, EMIT(emitter, Sqrt, float_size));
    }
    Value *key = emit_repeated_heads(emitter, emitter_widen(emitter, spec->key), spec->query);
    return EMIT(emitter, MatMul, query, emitter_transpose(emitter, key, INTS(0, 1, 3, 2)));
}

// Returns the output as [batch, heads, sequence, size], in the dtype of the node's result.
static Value *emit_attention_core(Emitter *emitter, AttentionSpec *spec) {
    Value *scores = spec->stages[0] = emit_scores(emitter, spec);
    if (spec->softcap > 0) {
        scores = EMIT(emitter, Tanh, emitter_apply_scalar(emitter, OP_Div, scores, spec->softcap));
        scores = emitter_apply_scalar(emitter, OP_Mul, scores, spec->softcap);
    }
    spec->stages[1] = scores;
    DType dtype = abstract_value_get(scores)->dtype;
    Value *bias = emitter_cast(emitter, spec->bias, dtype), *zero = emitter_add_scalar(emitter, scores, 0);
    Value *excluded = emitter_add_scalar(emitter, scores, -INFINITY), *is_row_masked = nullptr;
    if (spec->mask) bias = EMIT(emitter, Where, spec->mask, bias ? bias : zero, excluded);
    if (bias && spec->zeroes_masked_rows)
        is_row_masked =
            EMIT(emitter, Equal, emitter_reduce(emitter, OP_ReduceMax, bias, true, INTS(-1)), excluded);
    scores = spec->stages[2] = emitter_apply_optional(emitter, OP_Add, scores, bias);
    Value *weights =
        emitter_add_node(emitter, OP_Softmax, emitter_set_int(emitter, nullptr, "axis", 3), &scores, 1);
    if (is_row_masked) weights = EMIT(emitter, Where, is_row_masked, zero, weights);
    spec->stages[3] = weights;
    Value *value = emit_repeated_heads(emitter, emitter_cast(emitter, spec->value, dtype), spec->query);
    return emitter_cast_to_result(emitter, EMIT(emitter, MatMul, weights, value));
}

// Returns the position of each query as [..., sequence, 1]. `offset` may be nullptr.
static Value *emit_query_positions(Emitter *emitter, const AttentionSpec *spec, Value *offset) {
    Value *positions = emitter_unsqueeze(emitter, emitter_add_indices(emitter, spec->query, 2), INTS(1));
    return emitter_apply_optional(emitter, OP_Add, positions, offset);
}

// Excludes the keys whose index does not satisfy `comparison` with `bound`.
static void restrict_keys(Emitter *emitter, AttentionSpec *spec, OpCode comparison, Value *bound) {
    Value *mask = emitter_add_node(emitter, comparison, nullptr,
                                   VALUES(emitter_add_indices(emitter, spec->key, 2), bound));
    spec->mask = emitter_apply_optional(emitter, OP_And, mask, spec->mask);
}

static void add_causal_mask(Emitter *emitter, AttentionSpec *spec, Value *offset) {
    restrict_keys(emitter, spec, OP_LessOrEqual, emit_query_positions(emitter, spec, offset));
}

// Prepends the caches that are the operands `first_index` and the next, and sets the outputs 1 and 2. Returns
// the length of the past, or nullptr if there is none.
static Value *append_to_caches(Emitter *emitter, AttentionSpec *spec, size_t first_index) {
    Value *past_key = emitter_get_operand(emitter, first_index),
          *past_value = emitter_get_operand(emitter, first_index + 1);
    if (past_key) spec->key = emitter_concat(emitter, 2, VALUES(past_key, spec->key));
    if (past_value) spec->value = emitter_concat(emitter, 2, VALUES(past_value, spec->value));
    if (emitter_is_output_used(emitter, 1)) emitter->results[1] = spec->key;
    if (emitter_is_output_used(emitter, 2)) emitter->results[2] = spec->value;
    return past_key ? emitter_add_size(emitter, past_key, 2) : nullptr;
}

// From opset 24 on, a mask may be shorter than the keys. Runtimes accept that only with "nonpad_kv_seqlen".
static Value *emit_padded_mask(Emitter *emitter, Value *mask, Value *key) {
    const AbstractValue *tensor = abstract_value_get(mask);
    const Expr *mask_size = abstract_value_get_dim(tensor, -1),
               *key_size = abstract_value_get_dim(abstract_value_get(key), 2);
    if (!mask || emitter->context.opset < 24 || mask_size == key_size ||
        (!emitter_get_operand(emitter, 6) &&
         !sym_provably_differ(emitter->context.symbols, mask_size, key_size)))
        return mask;
    REQUIRE(emitter, tensor->dtype == DT_BOOL || dtype_is_float(tensor->dtype),
            "its integer mask may be shorter than the keys");
    Value *missing =
        EMIT(emitter, Sub, emitter_add_size(emitter, key, 2), emitter_add_size(emitter, mask, -1));
    Value *shape = emitter_concat(
        emitter, 0, VALUES(emitter_slice(emitter, EMIT(emitter, Shape, mask), 0, 0, -1), missing));
    Value *padding = EMIT(emitter, Expand,
                          emitter_add_scalar(emitter, mask, tensor->dtype == DT_BOOL ? 0 : -INFINITY), shape);
    return emitter_concat(emitter, -1, VALUES(mask, padding));
}

static Value *emit_attention(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    REQUIRE(emitter, emitter->rank == 3 || emitter->rank == 4, "the rank of its query is unknown");
    REQUIRE(emitter, attrs_get_float(context->attrs, "scale", 1) != 0, "its scale is 0");
    AttentionSpec spec = {.query = emitter->input,
                          .key = emitter_get_operand(emitter, 1),
                          .value = emitter_get_operand(emitter, 2),
                          .scale = op_get_float_attr(context, "scale"),
                          .softcap = op_get_float_attr(context, "softcap")};
    if (emitter->rank == 3) {
        spec.query = emitter_split_heads(emitter, spec.query, op_get_int_attr(context, "q_num_heads"));
        spec.key = emitter_split_heads(emitter, spec.key, op_get_int_attr(context, "kv_num_heads"));
        spec.value = emitter_split_heads(emitter, spec.value, op_get_int_attr(context, "kv_num_heads"));
    }
    Value *offset = append_to_caches(emitter, &spec, 4), *key_counts = emitter_get_operand(emitter, 6);
    Value *mask = emit_padded_mask(emitter, emitter_get_operand(emitter, 3), spec.key);
    REQUIRE(emitter, !mask || abstract_value_get(mask)->dtype, "the dtype of its mask is unknown");
    *(abstract_value_get(mask)->dtype == DT_BOOL ? &spec.mask : &spec.bias) = mask;
    spec.zeroes_masked_rows = mask || key_counts;
    if (key_counts) {
        key_counts = emitter_unsqueeze(emitter, key_counts, INTS(1, 2, 3));
        restrict_keys(emitter, &spec, OP_Less, key_counts);
        if (!offset) offset = EMIT(emitter, Sub, key_counts, emitter_add_size(emitter, spec.query, 2));
    }
    if (op_get_int_attr(context, "is_causal")) add_causal_mask(emitter, &spec, offset);
    Value *output = emit_attention_core(emitter, &spec);
    uint64_t mode = (uint64_t)op_get_int_attr(context, "qk_matmul_output_mode");
    if (emitter_is_output_used(emitter, 3) && mode < COUNT_OF(spec.stages))
        emitter->results[3] = emitter_cast_to_result(emitter, spec.stages[mode]);
    return emitter->rank == 3 ? emitter_merge_heads(emitter, output) : output;
}

// Adds "mask_filter_value" to the scores of the keys that `padding_mask` excludes. Unlike minus infinity,
// that leaves a fully masked row finite.
static void add_padding_mask(Emitter *emitter, AttentionSpec *spec, Value *padding_mask) {
    if (!padding_mask) return;
    int rank = abstract_value_get(padding_mask)->rank;
    const Expr *batch_size = abstract_value_get_dim(abstract_value_get(spec->query), 0);
    Value *is_included;
    if (rank == 1 && abstract_value_get(padding_mask)->dims[0] == batch_size) {
        Value *lengths =
            emitter_unsqueeze(emitter, emitter_cast(emitter, padding_mask, DT_INT64), INTS(1, 2, 3));
        is_included = EMIT(emitter, Less, emitter_add_indices(emitter, spec->key, 2), lengths);
    } else if (rank == 2 || rank == 3) {
        is_included = emitter_apply_scalar(emitter, OP_Greater, padding_mask, 0);
        is_included = emitter_unsqueeze(emitter, is_included, (int64_t[]){1, 2}, (size_t)(4 - rank));
    } else {
        emitter_fail(emitter, "its mask is neither one length for each sequence nor of rank 2 or 3");
        return;
    }
    double filter_value = attrs_get_float(emitter->node->attrs, "mask_filter_value", -10000);
    Value *bias =
        EMIT(emitter, Where, is_included, emitter_add_splat(emitter, DT_FLOAT32, 0, &(int64_t){}, 0),
             emitter_add_splat(emitter, DT_FLOAT32, 0, &(int64_t){}, filter_value));
    spec->bias = emitter_apply_optional(emitter, OP_Add, bias, emitter_widen(emitter, spec->bias));
}

// The last query attends to all keys, which differs from a causal mask if `new_keys` outnumber the queries.
static void add_unidirectional_mask(Emitter *emitter, AttentionSpec *spec, Value *offset, Value *new_keys) {
    Value *bounds = emit_query_positions(emitter, spec, offset);
    if (abstract_value_get_dim(abstract_value_get(spec->query), 2) !=
        abstract_value_get_dim(abstract_value_get(new_keys), 2)) {
        Value *last = emitter_apply_scalar(emitter, OP_Add, emitter_add_size(emitter, spec->query, 2), -1);
        Value *is_last = EMIT(emitter, Equal, emit_query_positions(emitter, spec, nullptr), last);
        bounds = EMIT(emitter, Where, is_last, emitter_add_size(emitter, spec->key, 2), bounds);
    }
    restrict_keys(emitter, spec, OP_LessOrEqual, bounds);
}

static Value *emit_multi_head_attention(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    Value *parts[] = {emitter->input, emitter_get_operand(emitter, 1), emitter_get_operand(emitter, 2)};
    Value *bias = emitter_get_operand(emitter, 3);
    REQUIRE(emitter, !emitter_get_operand(emitter, 8) && !emitter_get_operand(emitter, 9),
            "its caches share a buffer");
    int64_t start = 0;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        int rank = abstract_value_get(parts[i])->rank;
        if (i && rank == 4 && !bias && !emitter_get_operand(emitter, 6)) continue;
        int64_t size = emitter_get_static_size(parts[i], 2);
        REQUIRE(emitter, rank == 3 && (!bias || size >= 0),
                "its operands are packed, or their shapes are unknown");
        if (bias)
            parts[i] = EMIT(emitter, Add, parts[i], emitter_slice(emitter, bias, 0, start, start + size));
        parts[i] = emitter_split_heads(emitter, parts[i], op_get_int_attr(context, "num_heads"));
        start += size;
    }
    AttentionSpec spec = {.query = parts[0],
                          .key = parts[1],
                          .value = parts[2],
                          .bias = emitter_get_operand(emitter, 5),
                          .scale = op_get_float_attr(context, "scale")};
    Value *offset = append_to_caches(emitter, &spec, 6);
    add_padding_mask(emitter, &spec, emitter_get_operand(emitter, 4));
    if (op_get_int_attr(context, "unidirectional")) add_unidirectional_mask(emitter, &spec, offset, parts[1]);
    return emitter_merge_heads(emitter, emit_attention_core(emitter, &spec));
}

// Attention of com.microsoft, which includes the projections.
static Value *emit_projected_attention(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    REQUIRE(emitter, !emitter_get_operand(emitter, 4) && !op_get_int_attr(context, "do_rotary"),
            "it has a past or a rotation");
    const Attr *sizes = attrs_find_list(context->attrs, "qkv_hidden_sizes", ATTR_INT);
    int64_t total_size = emitter_get_static_size(emitter_get_operand(emitter, 1), 1), start = 0;
    REQUIRE(emitter, total_size > 0 && (!sizes || sizes->count == 3),
            "the sizes of its projections are unknown");
    Value *packed = EMIT(emitter, MatMul, emitter->input, emitter_get_operand(emitter, 1)), *parts[3];
    packed = emitter_apply_optional(emitter, OP_Add, packed, emitter_get_operand(emitter, 2));
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        int64_t size = sizes ? sizes->ints[i] : total_size / 3;
        REQUIRE(emitter, size > 0 && size <= total_size - start,
                "\"qkv_hidden_sizes\" does not match its weights");
        parts[i] = emitter_split_heads(emitter, emitter_slice(emitter, packed, 2, start, start + size),
                                       op_get_int_attr(context, "num_heads"));
        start += size;
    }
    AttentionSpec spec = {.query = parts[0],
                          .key = parts[1],
                          .value = parts[2],
                          .bias = emitter_get_operand(emitter, 5),
                          .scale = op_get_float_attr(context, "scale")};
    add_padding_mask(emitter, &spec, emitter_get_operand(emitter, 3));
    if (op_get_int_attr(context, "unidirectional")) add_causal_mask(emitter, &spec, nullptr);
    return emitter_merge_heads(emitter, emit_attention_core(emitter, &spec));
}

// Sets the query, key and value of a GroupQueryAttention, whose first operand may pack all three.
static void read_grouped_heads(Emitter *emitter, AttentionSpec *spec) {
    int64_t head_count = op_get_int_attr(&emitter->context, "num_heads"),
            kv_count = op_get_int_attr(&emitter->context, "kv_num_heads");
    if (kv_count <= 0 || head_count <= 0 || MAX(head_count, kv_count) > INT32_MAX) {
        emitter_fail(emitter, "its numbers of heads are out of range");
    } else if (emitter_get_operand(emitter, 1)) {
        spec->query = emitter_split_heads(emitter, emitter->input, head_count);
        spec->key = emitter_split_heads(emitter, emitter_get_operand(emitter, 1), kv_count);
        spec->value = emitter_split_heads(emitter, emitter_get_operand(emitter, 2), kv_count);
    } else {
        Value *heads = emitter_split_heads(emitter, emitter->input, head_count + 2 * kv_count);
        spec->query = emitter_slice(emitter, heads, 1, 0, head_count);
        spec->key = emitter_slice(emitter, heads, 1, head_count, head_count + kv_count);
        spec->value = emitter_slice(emitter, heads, 1, head_count + kv_count, INT64_MAX);
    }
}

// `past_lengths` is [batch, 1].
static void rotate_grouped_heads(Emitter *emitter, AttentionSpec *spec, Value *past_lengths) {
    Value *cos = emitter_get_operand(emitter, 7), *sin = emitter_get_operand(emitter, 8);
    int64_t half_size = emitter_get_static_size(cos, 1);
    if (!sin || half_size <= 0) emitter_fail(emitter, "the size of its rotary caches is unknown");
    Value *positions = EMIT(emitter, Add, past_lengths, emitter_add_indices(emitter, spec->query, 2));
    const Attrs *attrs = emitter_set_int(emitter, nullptr, "rotary_embedding_dim", 2 * half_size);
    attrs = emitter_set_int(emitter, attrs, "interleaved",
                            op_get_int_attr(&emitter->context, "rotary_interleaved"));
    spec->query =
        emitter_add_node(emitter, OP_RotaryEmbedding, attrs, VALUES(spec->query, cos, sin, positions));
    spec->key = emitter_add_node(emitter, OP_RotaryEmbedding, attrs, VALUES(spec->key, cos, sin, positions));
}

// Returns `past`, extended with zeros to `total_length` if it is shorter, with `update` written at
// `past_lengths`. As in ONNX Runtime without a shared buffer, the entries after the update are zero.
static Value *emit_updated_cache(Emitter *emitter, Value *past, Value *update, Value *past_lengths,
                                 Value *total_length) {
    if (!past) return update;
    Value *length = EMIT(emitter, Max, emitter_add_size(emitter, past, 2), total_length);
    Value *cache = emitter_slice_dynamic(emitter, emitter_concat(emitter, 2, VALUES(past, update)), 2,
                                         emitter_add_ints(emitter, INTS(0)), length);
    // A static analysis cannot bound `total_length`, so the cache's length is that of the Slice.
    Value *starts = emitter_reshape(emitter, past_lengths, INTS(-1));
    cache = EMIT(emitter, TensorScatter, cache, update, starts);
    Value *ends = emitter_unsqueeze(emitter, EMIT(emitter, Add, starts, emitter_add_size(emitter, update, 2)),
                                    INTS(1, 2, 3));
    Value *indices = emitter_unsqueeze(emitter, emitter_add_indices(emitter, cache, 2), INTS(1));
    return EMIT(emitter, Where, EMIT(emitter, Less, indices, ends), cache,
                emitter_add_scalar(emitter, cache, 0));
}

static Value *emit_group_query_attention(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    REQUIRE(emitter,
            !emitter_get_operand(emitter, 9) && !emitter_get_operand(emitter, 10) &&
                !emitter_get_operand(emitter, 11) && op_get_int_attr(context, "smooth_softmax") != 1,
            "it has position ids, an attention bias, a head sink or a smooth softmax");
    AttentionSpec spec = {.scale = op_get_float_attr(context, "scale"),
                          .softcap = op_get_float_attr(context, "softcap")};
    read_grouped_heads(emitter, &spec);
    Value *total_length =
        emitter_reshape(emitter, emitter_cast(emitter, emitter_get_operand(emitter, 6), DT_INT64), INTS(1));
    Value *lengths = emitter_reshape(
        emitter, emitter_cast(emitter, emitter_get_operand(emitter, 5), DT_INT64), INTS(-1, 1));
    lengths = emitter_apply_scalar(emitter, OP_Add, lengths, 1);
    // A first prompt may be padded on the right, so that a length is below that of the query.
    Value *past_lengths = emitter_apply_scalar(
        emitter, OP_Max, EMIT(emitter, Sub, lengths, emitter_add_size(emitter, spec.query, 2)), 0);
    if (op_get_int_attr(context, "do_rotary")) rotate_grouped_heads(emitter, &spec, past_lengths);
    spec.key =
        emit_updated_cache(emitter, emitter_get_operand(emitter, 3), spec.key, past_lengths, total_length);
    spec.value =
        emit_updated_cache(emitter, emitter_get_operand(emitter, 4), spec.value, past_lengths, total_length);
    if (emitter_is_output_used(emitter, 1)) emitter->results[1] = spec.key;
    if (emitter_is_output_used(emitter, 2)) emitter->results[2] = spec.value;
    Value *positions =
        emit_query_positions(emitter, &spec, emitter_unsqueeze(emitter, past_lengths, INTS(2, 3)));
    restrict_keys(emitter, &spec, OP_LessOrEqual, positions);
    int64_t window_size = op_get_int_attr(context, "local_window_size");
    REQUIRE(emitter, window_size && window_size <= INT32_MAX, "its \"local_window_size\" is out of range");
    if (window_size > 0)
        restrict_keys(emitter, &spec, OP_Greater,
                      emitter_apply_scalar(emitter, OP_Add, positions, (double)-window_size));
    return emitter_merge_heads(emitter, emit_attention_core(emitter, &spec));
}

const Decomposition decompose_attention[] = {
    {OP_Attention, emit_attention},
    {MS_Attention, emit_projected_attention},
    {MS_MultiHeadAttention, emit_multi_head_attention},
    {MS_GroupQueryAttention, emit_group_query_attention},
    {},
};
