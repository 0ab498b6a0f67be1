#include "transforms/fuse/graphengine.h"

#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ops/graphengine/equivalent.h"
#include "rewrite/graphengine.h"

static bool has_kernel_form(Rewriter *rewriter, Node *node) {
    GeEquivalent equivalent;
    arena_clear(rewriter->scratch);
    MATCH(ge_equivalent_find(node, rewriter->scratch, &equivalent) && equivalent.is_exact &&
          loops_supports_operator(equivalent.opcode));
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(graphengine_compare_operand(&node->inputs[i]) != GE_OPERAND_INCOMPATIBLE);
    return !rewriter_is_protected(rewriter, node);
}

static void convert_node(Node *node) {
    GeEquivalent equivalent;
    ASSERT_SUCCEEDS(ge_equivalent_find(node, node->scope->graph->arena, &equivalent));
    graphengine_insert_reshapes(node);
    graphengine_replace_operator(node, equivalent.opcode, equivalent.attrs);
}

bool fuse_convert_graphengine_nodes(Rewriter *rewriter) {
    Graph *graph = rewriter->graph;
    TRY(graphengine_canonicalize(rewriter->run));
    if (!scope_get_opset(graph->root, GRAPHENGINE_DOMAIN)) return true;
    Nodes nodes = {};
    Scopes scopes = scope_list_subtree(graph->root, rewriter->arena);
    EACH (scope, scopes) scope_append_nodes(rewriter->arena, &nodes, *scope);
    bool *has_form = NEW_ARRAY(rewriter->arena, bool, graph->nodes.count),
         *has_neighbour = NEW_ARRAY(rewriter->arena, bool, graph->nodes.count);
    EACH (node, nodes) {
        cancellation_check();
        has_form[(*node)->id] = has_kernel_form(rewriter, *node);
        if (ge_schema_get_family(*node) == GE_FAMILY_BUFFER_FUSION)
            pass_emit_remark(rewriter->run, *node,
                             "the node is not fused: buffer fusion made it, so its computation is unknown");
    }
    EACH (entry, nodes) {
        Node *node = *entry;
        for (uint32_t i = 0; has_form[node->id] && i < node->operand_count; i++) {
            const Node *producer = node_get_operand(node, i)->node;
            if (has_form[producer->id] && graphengine_get_stream(producer) == graphengine_get_stream(node) &&
                graphengine_compare_operand(&node->inputs[i]) == GE_OPERAND_EQUAL)
                has_neighbour[producer->id] = has_neighbour[node->id] = true;
        }
    }
    EACH (node, nodes)
        if (has_neighbour[(*node)->id]) convert_node(*node);
    return true;
}
