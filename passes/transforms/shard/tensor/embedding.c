// Separates the word lookup from EmbedLayerNormalization, so that its table can be sharded like any other.
#include "ir/order.h"
#include "transforms/shard/tensor/plan.h"

constexpr int MIN_RANGE_OPSET = 11;
enum { EMBED_TOKENS = 0, EMBED_WORD_TABLE = 2 };

// The node keeps its operator. Its table becomes the rows of the tokens, and its tokens their row numbers.
static void separate_lookup(NodeBuilder *builder, Node *node) {
    Value *tokens = node_get_operand(node, EMBED_TOKENS), *table = node_get_operand(node, EMBED_WORD_TABLE);
    builder->anchor = node;
    Value *flat_tokens = BUILD(builder, OP_Reshape, nullptr, tokens, builder_emit_int(builder, -1));
    builder_set_input(builder, &node->inputs[EMBED_WORD_TABLE],
                      BUILD(builder, OP_Gather, nullptr, table, flat_tokens));
    Value *start = builder_emit_scalar(builder, DT_INT64, 0),
          *step = builder_emit_scalar(builder, DT_INT64, 1);
    Value *numbers = BUILD(builder, OP_Range, nullptr, start, BUILD(builder, OP_Size, nullptr, tokens), step);
    numbers = BUILD(builder, OP_Reshape, nullptr, numbers, BUILD(builder, OP_Shape, nullptr, tokens));
    builder_set_input(
        builder, &node->inputs[EMBED_TOKENS],
        BUILD(builder, OP_Cast, builder_add_int_attr(builder, nullptr, "to", DT_INT32), numbers));
    if (node->inputs[EMBED_WORD_TABLE].info) input_set_info(&node->inputs[EMBED_WORD_TABLE], nullptr);
}

void tensor_plan_separate_lookups(Graph *graph, Arena *arena) {
    if (scope_get_opset(graph->root, "") < MIN_RANGE_OPSET) return;
    NodeBuilder builder = builder_new(graph, arena);
    Nodes nodes = scope_get_sorted_nodes(graph->root, arena);
    EACH (node, nodes) {
        Value *table = node_get_operand(*node, EMBED_WORD_TABLE);
        if (node_get_opcode(*node) == MS_EmbedLayerNormalization && node_get_operand(*node, EMBED_TOKENS) &&
            table && value_get_literal(table) && !attrs_find((*node)->annotations, ANNOTATION_PINNED))
            separate_lookup(&builder, *node);
    }
}
