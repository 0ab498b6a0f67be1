// Factors of the attention and rotary operators, which are divided by head. Dimension 0 is the query heads.
#include "ops/sharding/factor_builder.h"

// Returns the dimension of `head_count` key and value heads, each of which serves a group of query heads.
static int add_kv_heads(FactorBuilder *builder, int64_t head_count) {
    int64_t query_head_count = builder->factor->sizes.items[0];
    if (head_count == query_head_count) return 0;
    int kv_heads = factor_add_dimension(builder, head_count);
    int64_t group_size = query_head_count / LAST(builder->factor->sizes);
    builder->is_valid &= group_size * LAST(builder->factor->sizes) == query_head_count;
    factor_add_link(builder,
                    (FactorLink){.minor = kv_heads, .outer = 1, .inner = group_size, .is_repeat = true});
    return kv_heads;
}

// Shards an operand of shape [batch, heads, length, size] or [batch, length, heads * size]. Returns the size.
static int64_t set_head_input(FactorBuilder *builder, size_t operand, int heads) {
    int rank = op_get_input(builder->context, operand)->rank;
    int64_t last_size = factor_get_input_size(builder, operand, -1);
    builder->is_valid &= rank == 3 || rank == 4;
    if (rank != 3) {
        factor_set_input(builder, operand, 1, heads);
        return last_size;
    }
    int64_t head_size = last_size / builder->factor->sizes.items[heads];
    factor_set_input(builder, operand, 2, factor_add_multiple(builder, heads, head_size));
    return head_size;
}

// Returns a dimension that holds the queries, keys and values in turn.
static int add_packed_heads(FactorBuilder *builder, int kv_heads, const int64_t head_sizes[static 3]) {
    int64_t offsets[4] = {};
    for (int i = 0; i < 3 && builder->is_valid; i++) {
        builder->is_valid = head_sizes[i] > 0 && head_sizes[i] <= INT16_MAX;
        if (builder->is_valid)
            offsets[i + 1] = offsets[i] + builder->factor->sizes.items[i ? kv_heads : 0] * head_sizes[i];
    }
    int packed = factor_add_dimension(builder, offsets[3]);
    for (int i = 0; i < 3; i++)
        factor_add_link(builder, (FactorLink){.major = packed,
                                              .minor = i ? kv_heads : 0,
                                              .offset = offsets[i],
                                              .outer = 1,
                                              .inner = head_sizes[i]});
    return packed;
}

// Shards the caches, whose operands start at `past_key`, and the attention scores.
static void set_cache_ports(FactorBuilder *builder, size_t past_key, int kv_heads) {
    for (size_t i = 0; i < 2; i++) {
        factor_set_input(builder, past_key + i, 1, kv_heads);
        factor_set_output(builder, 1 + i, 1, kv_heads);
    }
    factor_set_output(builder, 3, 1, 0);
}

static void describe_attention(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    bool is_flat = op_get_input(context, 0)->rank == 3;
    factor_begin(builder,
                 is_flat ? op_get_int_attr(context, "q_num_heads") : factor_get_input_size(builder, 0, 1));
    int kv_heads = add_kv_heads(builder, is_flat ? op_get_int_attr(context, "kv_num_heads")
                                                 : factor_get_input_size(builder, 1, 1));
    set_head_input(builder, 0, 0);
    set_head_input(builder, 1, kv_heads);
    int64_t value_size = set_head_input(builder, 2, kv_heads);
    factor_set_broadcast_input(builder, 3, -3, 0);
    factor_set_output(builder, 0, is_flat ? 2 : 1, is_flat ? factor_add_multiple(builder, 0, value_size) : 0);
    set_cache_ports(builder, 4, kv_heads);
    if (op_get_int_attr(context, "q_num_heads")) factor_patch_attribute(builder, "q_num_heads", 0, 0);
    if (op_get_int_attr(context, "kv_num_heads"))
        factor_patch_attribute(builder, "kv_num_heads", 0, kv_heads);
}

static void describe_projecting_attention(FactorBuilder *builder) {
    factor_begin(builder, op_get_int_attr(builder->context, "num_heads"));
    const Attr *hidden_sizes = attrs_find_list(builder->context->attrs, "qkv_hidden_sizes", ATTR_INT);
    int64_t head_sizes[3];
    for (int i = 0; i < 3; i++) {
        int64_t hidden_size = hidden_sizes && hidden_sizes->count == 3
                                  ? hidden_sizes->ints[i]
                                  : factor_get_input_size(builder, 1, 1) / 3;
        head_sizes[i] = hidden_size / builder->factor->sizes.items[0];
        if (hidden_sizes)
            factor_patch_attribute(builder, "qkv_hidden_sizes", i,
                                   factor_add_multiple(builder, 0, head_sizes[i]));
    }
    int packed = add_packed_heads(builder, 0, head_sizes);
    factor_set_input(builder, 1, 1, packed);
    factor_set_input(builder, 2, 0, packed);
    factor_set_input(builder, 4, 2, 0);
    factor_set_broadcast_input(builder, 5, 1, 0);
    factor_set_output(builder, 0, 2, factor_add_multiple(builder, 0, head_sizes[2]));
    factor_set_output(builder, 1, 2, 0);
    factor_patch_attribute(builder, "num_heads", 0, 0);
}

static void describe_multi_head_attention(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    factor_begin(builder, op_get_int_attr(context, "num_heads"));
    int64_t head_sizes[3];
    for (size_t i = 0; i < 3; i++) {
        // Packed operands have the shape [batch, length, heads, 2 or 3, size].
        bool is_packed = op_get_input(context, i)->rank == 5;
        if (is_packed) factor_set_input(builder, i, 2, 0);
        head_sizes[i] = is_packed                  ? factor_get_input_size(builder, i, -1)
                        : op_has_input(context, i) ? set_head_input(builder, i, 0)
                                                   : head_sizes[i - 1];
    }
    if (op_has_input(context, 3)) factor_set_input(builder, 3, 0, add_packed_heads(builder, 0, head_sizes));
    factor_set_broadcast_input(builder, 5, 1, 0);
    factor_set_output(builder, 0, 2, factor_add_multiple(builder, 0, head_sizes[2]));
    set_cache_ports(builder, 6, 0);
    factor_patch_attribute(builder, "num_heads", 0, 0);
}

static void describe_group_query_attention(FactorBuilder *builder) {
    constexpr size_t KNOWN_OPERAND_COUNT = 12;
    const OpContext *context = builder->context;
    factor_begin(builder, op_get_int_attr(context, "num_heads"));
    builder->is_valid &= context->node->operand_count <= KNOWN_OPERAND_COUNT;
    int kv_heads = add_kv_heads(builder, op_get_int_attr(context, "kv_num_heads"));
    int64_t head_size;
    if (op_has_input(context, 1)) {
        head_size = set_head_input(builder, 0, 0);
        for (size_t i = 1; i < 3; i++) set_head_input(builder, i, kv_heads);
    } else {
        const int64_t *sizes = builder->factor->sizes.items;
        head_size = factor_get_input_size(builder, 0, 2) / (sizes[0] + 2 * sizes[kv_heads]);
        factor_set_input(builder, 0, 2,
                         add_packed_heads(builder, kv_heads, (int64_t[]){head_size, head_size, head_size}));
    }
    factor_set_broadcast_input(builder, 10, 1, 0);
    factor_set_input(builder, 11, 0, 0);
    factor_set_output(builder, 0, 2, factor_add_multiple(builder, 0, head_size));
    set_cache_ports(builder, 3, kv_heads);
    factor_patch_attribute(builder, "num_heads", 0, 0);
    factor_patch_attribute(builder, "kv_num_heads", 0, kv_heads);
}

static int64_t count_rotary_heads(const FactorBuilder *builder) {
    const OpContext *context = builder->context;
    if (op_get_input(context, 0)->rank == 4) return factor_get_input_size(builder, 0, 1);
    if (op_get_int_attr(context, "num_heads") || context->code == OP_RotaryEmbedding ||
        op_get_int_attr(context, "rotary_embedding_dim"))
        return op_get_int_attr(context, "num_heads");
    int64_t head_size = 2 * factor_get_input_size(builder, 2, 1);
    return head_size ? factor_get_input_size(builder, 0, 2) / head_size : 0;
}

static void describe_rotary_embedding(FactorBuilder *builder) {
    factor_begin(builder, count_rotary_heads(builder));
    set_head_input(builder, 0, 0);
    builder->factor->outputs[0] = builder->factor->inputs[0];
    if (op_get_int_attr(builder->context, "num_heads")) factor_patch_attribute(builder, "num_heads", 0, 0);
}

bool factor_add_attention_factors(FactorBuilder *builder) {
    switch (builder->context->code) {
    case OP_Attention: describe_attention(builder); break;
    case MS_Attention: describe_projecting_attention(builder); break;
    case MS_MultiHeadAttention: describe_multi_head_attention(builder); break;
    case MS_GroupQueryAttention: describe_group_query_attention(builder); break;
    case OP_RotaryEmbedding:
    case MS_RotaryEmbedding: describe_rotary_embedding(builder); break;
    default: return false;
    }
    factor_end(builder);
    return true;
}
