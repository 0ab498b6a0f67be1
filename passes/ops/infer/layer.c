// Shape rules of normalizations, recurrent layers and attention.
#include "ops/infer/rules.h"

void infer_batch_norm(OpContext *context) {
    infer_unary(context);
    op_require_equal(context, "the channel counts of the input and the scale",
                     abstract_value_get_dim(op_get_input(context, 0), 1),
                     abstract_value_get_dim(op_get_input(context, 1), 0));
    for (size_t port = 1; port < 5; port++)
        op_set_output_like(context, port, op_get_input(context, 3)->dtype, op_get_input(context, 3));
}

void infer_layer_norm(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    bool has_scale_dtype = context->code != OP_LayerNormalization;
    int axis;
    op_set_output_like(
        context, 0, has_scale_dtype ? op_get_input(context, 1)->dtype : op_get_common_dtype(context, 2), x);
    // Older runtimes compare only the element counts, so a scale for several axes may be flat.
    if (op_read_axis(context, x->rank, &axis) && axis == x->rank - 1)
        op_require_broadcast_to(context, "the sizes of the scale and the normalized axis",
                                abstract_value_get_dim(op_get_input(context, 1), -1), x->dims[axis]);
    for (size_t port = 1; port < 3 && op_read_axis(context, x->rank, &axis); port++) {
        AbstractValue *statistics =
            op_set_output_like(context, port, op_get_dtype_attr(context, "stash_type"), x);
        for (int i = axis; i < x->rank; i++) statistics->dims[i] = op_make_constant_dim(context, 1);
    }
}

void infer_skip_norm(OpContext *context) {
    infer_unary(context);
    context->outputs[3] = context->outputs[0];
}

void infer_embed_norm(OpContext *context) {
    const AbstractValue *ids = op_get_input(context, 0), *word_embeddings = op_get_input(context, 2);
    context->outputs[2] =
        *OP_SET_OUTPUT_DIMS(context, 0, word_embeddings->dtype, abstract_value_get_dim(ids, 0),
                            abstract_value_get_dim(ids, 1), abstract_value_get_dim(word_embeddings, 1));
    OP_SET_OUTPUT_DIMS(context, 1, DT_INT32, abstract_value_get_dim(ids, 0));
}

void infer_recurrent(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    bool is_batch_first = attrs_get_int(context->attrs, "layout", 0);
    const Expr *step_count = abstract_value_get_dim(x, is_batch_first),
               *batch = abstract_value_get_dim(x, !is_batch_first),
               *hidden_size = abstract_value_get_dim(op_get_input(context, 2), 2);
    op_require_equal(context, "the feature counts of the input and the weights", abstract_value_get_dim(x, 2),
                     abstract_value_get_dim(op_get_input(context, 1), 2));
    op_require_equal(context, "the batch sizes", batch, abstract_value_get_dim(op_get_input(context, 4), 0));
    for (size_t state = 5; state < 7; state++)
        op_require_equal(context, "the batch sizes", batch,
                         abstract_value_get_dim(op_get_input(context, state), !is_batch_first));
    if (!batch) batch = abstract_value_get_dim(op_get_input(context, 5), !is_batch_first);
    if (!batch) batch = sym_make_symbol(context->symbols, nullptr, ESTIMATED_BATCH_SIZE);
    const Expr *direction_count = op_make_constant_dim(
        context, string_equal(op_get_string_attr(context, "direction"), "bidirectional") ? 2 : 1);
    if (is_batch_first)
        OP_SET_OUTPUT_DIMS(context, 0, x->dtype, batch, step_count, direction_count, hidden_size);
    else
        OP_SET_OUTPUT_DIMS(context, 0, x->dtype, step_count, direction_count, batch, hidden_size);
    for (size_t port = 1; port < 3; port++)
        OP_SET_OUTPUT_DIMS(context, port, x->dtype, is_batch_first ? batch : direction_count,
                           is_batch_first ? direction_count : batch, hidden_size);
}

// Inputs are [batch, heads, length, size], or [batch, length, heads * size] with the heads in attributes.
void infer_attention(OpContext *context) {
    const AbstractValue *query = op_get_input(context, 0), *key = op_get_input(context, 1),
                        *value = op_get_input(context, 2);
    Symbols *symbols = context->symbols;
    op_set_output(context, 0, query->dtype, -1);
    if (query->rank != 3 && query->rank != 4) return;
    bool is_flat = query->rank == 3;
    const Expr *batch = abstract_value_get_dim(query, 0), *length = abstract_value_get_dim(query, -2);
    const Expr *head_count =
        is_flat ? op_make_constant_dim(context, attrs_get_int(context->attrs, "q_num_heads", -1))
                : abstract_value_get_dim(query, 1);
    const Expr *kv_head_count =
        is_flat ? op_make_constant_dim(context, attrs_get_int(context->attrs, "kv_num_heads", -1))
                : abstract_value_get_dim(key, 1);
    const Expr *packed_head_count = is_flat ? kv_head_count : op_make_constant_dim(context, 1),
               *value_size = sym_divide(symbols, abstract_value_get_dim(value, -1), packed_head_count);
    const Expr *total_length =
        sym_add(symbols, abstract_value_get_dim(key, -2),
                op_has_input(context, 4) ? abstract_value_get_dim(op_get_input(context, 4), 2)
                                         : op_make_constant_dim(context, 0));
    if (is_flat)
        OP_SET_OUTPUT_DIMS(context, 0, query->dtype, batch, length,
                           sym_multiply(symbols, head_count, value_size));
    else
        OP_SET_OUTPUT_DIMS(context, 0, query->dtype, batch, head_count, length, value_size);
    OP_SET_OUTPUT_DIMS(context, 1, key->dtype, batch, kv_head_count, total_length,
                       sym_divide(symbols, abstract_value_get_dim(key, -1), packed_head_count));
    OP_SET_OUTPUT_DIMS(context, 2, value->dtype, batch, kv_head_count, total_length, value_size);
    OP_SET_OUTPUT_DIMS(context, 3, query->dtype, batch, head_count, length, total_length);
}

static const Expr *get_contrib_hidden_size(const OpContext *context) {
    const Attr *sizes = attrs_find_list(context->attrs, "qkv_hidden_sizes", ATTR_INT);
    if (context->code == MS_Attention)
        return sizes && sizes->count == 3
                   ? op_make_constant_dim(context, sizes->ints[2])
                   : sym_divide(context->symbols, abstract_value_get_dim(op_get_input(context, 1), 1),
                                op_make_constant_dim(context, 3));
    if (op_get_input(context, 2)->rank != 3) return nullptr;
    return abstract_value_get_dim(op_get_input(context, context->code == MS_GroupQueryAttention ? 0 : 2), 2);
}

// The caches may share a buffer with the past ones, so their sizes are left unknown.
void infer_contrib_attention(OpContext *context) {
    const AbstractValue *query = op_get_input(context, 0);
    OP_SET_OUTPUT_DIMS(context, 0, query->dtype, abstract_value_get_dim(query, 0),
                       abstract_value_get_dim(query, 1), get_contrib_hidden_size(context));
    // A quantized cache has a dtype of its own.
    DType past_dtype = op_get_input(context, context->code == MS_Attention             ? 4
                                             : context->code == MS_GroupQueryAttention ? 3
                                                                                       : 6)
                           ->dtype;
    for (size_t port = 1; port < context->node->output_count; port++)
        op_set_output(context, port, port < 3 && past_dtype ? past_dtype : query->dtype, -1);
}

void infer_matmul_nbits(OpContext *context) {
    AbstractValue *output =
        op_set_output_like(context, 0, op_get_input(context, 0)->dtype, op_get_input(context, 0));
    if (output->rank > 0)
        output->dims[output->rank - 1] =
            op_make_constant_dim(context, attrs_get_int(context->attrs, "N", -1));
}
