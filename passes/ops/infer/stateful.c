// Shape rules of the operators that carry a state from one run to the next.
#include "ops/infer/rules.h"

// The inputs are [batch, length, heads * size], and the state is [batch, kv heads, key size, value size].
void infer_linear_attention(OpContext *context) {
    const AbstractValue *query = op_get_input(context, 0), *key = op_get_input(context, 1),
                        *value = op_get_input(context, 2);
    int64_t query_heads = attrs_get_int(context->attrs, "q_num_heads", 0),
            kv_heads = attrs_get_int(context->attrs, "kv_num_heads", 0);
    if (query_heads < 1 || kv_heads < 1) return;
    const Expr *kv_head_count = op_make_constant_dim(context, kv_heads),
               *key_size = sym_divide(context->symbols, abstract_value_get_dim(key, 2), kv_head_count),
               *value_size = sym_divide(context->symbols, abstract_value_get_dim(value, 2), kv_head_count);
    OP_SET_OUTPUT_DIMS(context, 0, query->dtype, abstract_value_get_dim(query, 0),
                       abstract_value_get_dim(query, 1),
                       sym_scale(context->symbols, value_size, query_heads, 0));
    // Without past_state, the state has the dtype of the query.
    OP_SET_OUTPUT_DIMS(context, 1, op_get_input(context, op_has_input(context, 3) ? 3 : 0)->dtype,
                       abstract_value_get_dim(query, 0), kv_head_count, key_size, value_size);
}

// The input is [batch, channels, length], the weight [channels, 1, k] and the state [batch, channels, k - 1].
void infer_causal_conv(OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0);
    OP_SET_OUTPUT_DIMS(context, 0, input->dtype, abstract_value_get_dim(input, 0),
                       abstract_value_get_dim(input, 1), abstract_value_get_dim(input, 2));
    OP_SET_OUTPUT_DIMS(
        context, 1, input->dtype, abstract_value_get_dim(input, 0), abstract_value_get_dim(input, 1),
        sym_scale(context->symbols, abstract_value_get_dim(op_get_input(context, 1), 2), 1, -1));
}
