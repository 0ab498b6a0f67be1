// Sharding rules of layers that process each item of a batch independently, and propagate no other axis.
#include "ops/sharding/rules.h"

static bool read_batch_axes(const char *pattern, const Node *node, bool is_output, int *axes) {
    size_t count = is_output ? node->output_count : node->operand_count;
    MATCH(count <= strlen(pattern));
    for (size_t i = 0; i < count; i++) axes[i] = pattern[i] == '-' ? AXIS_REPLICATED : pattern[i] - '0';
    return true;
}

// `input_pattern` and `output_pattern` have a character for each port: its batch axis, or '-' if it has none.
static bool propagate_batch_axes(ShardingQuery *query, const char *input_pattern,
                                 const char *output_pattern) {
    const OpContext *context = query->context;
    MATCH(read_batch_axes(input_pattern, context->node, false, query->input_axes) &&
          read_batch_axes(output_pattern, context->node, true, query->output_axes) &&
          query->input_axes[query->source_operand] == query->spec.axis);
    const Expr *batch = op_get_input(context, query->source_operand)->dims[query->spec.axis];
    // In a contrib operator, a vector whose length is not the batch size may pack several arrays, as some
    // attention masks do.
    for (uint32_t i = 0; i < context->node->operand_count && *domain_normalize(context->node->op->domain);
         i++)
        MATCH(query->input_axes[i] == AXIS_REPLICATED || op_get_input(context, i)->rank != 1 ||
              op_get_input(context, i)->dims[0] == batch ||
              (i != query->source_operand && sym_equals_constant(op_get_input(context, i)->dims[0], 1)));
    return true;
}

bool sharding_propagate_recurrent(ShardingQuery *query) {
    return attrs_get_int(query->context->attrs, "layout", 0) ? propagate_batch_axes(query, "0---000-", "000")
                                                             : propagate_batch_axes(query, "1---011-", "211");
}

bool sharding_propagate_batch(ShardingQuery *query) {
    const OpContext *context = query->context;
    switch (context->code) {
    case OP_Attention:
        return propagate_batch_axes(query, op_get_input(context, 3)->rank == 4 ? "0000000" : "000-000",
                                    "0000") &&
               (!op_has_input(context, 3) || op_get_input(context, 3)->rank >= 0);
    case MS_Attention: return propagate_batch_axes(query, "0--010-", "01");
    case MS_MultiHeadAttention: return propagate_batch_axes(query, "000-0000", "0000");
    case MS_GroupQueryAttention: return propagate_batch_axes(query, "000000---00-", "0000");
    case MS_EmbedLayerNormalization: return propagate_batch_axes(query, "00-----00", "000");
    case OP_RotaryEmbedding:
        return propagate_batch_axes(query, op_has_input(context, 3) ? "0--0" : "000-", "0");
    case MS_RotaryEmbedding: return propagate_batch_axes(query, "00--", "0");
    case OP_GridSample: return propagate_batch_axes(query, "00", "0");
    case OP_DeformConv: return propagate_batch_axes(query, "0-0-0", "0");
    case MS_FusedConv: return propagate_batch_axes(query, "0--0", "0");
    case OP_ReverseSequence:
        return op_get_int_attr(context, "batch_axis") ? propagate_batch_axes(query, "10", "1")
                                                      : propagate_batch_axes(query, "00", "0");
    default: return query->source_operand == 0 && query->spec.axis == 0 && sharding_keep_axis(query);
    }
}

bool sharding_propagate_skip_norm(ShardingQuery *query) {
    return query->source_operand < 2 && query->spec.axis < sharding_get_source_rank(query) - 1 &&
           sharding_propagate_elementwise(query);
}
