#include "transforms/partition/stages.h"

#include "analysis/effects.h"
#include "ir/constant.h"
#include "ir/order.h"
#include "rewrite/constant_copies.h"
#include "rewrite/inline.h"

bool stages_is_stage(const Node *node) {
    MATCH(node_is_partition(node) && node->scope == node->scope->graph->root);
    int64_t index = attrs_get_int(node->annotations, ANNOTATION_STAGE, -1);
    int64_t count = attrs_get_int(node->annotations, ANNOTATION_STAGE_COUNT, 0);
    return index >= 0 && index < count && count <= MAX_STAGES;
}

size_t stages_get_index(const Node *call) {
    return (size_t)attrs_get_int(call->annotations, ANNOTATION_STAGE, 0);
}

size_t stages_count(Graph *graph) {
    int64_t count = 0;
    Nodes members = scope_get_nodes(graph->root);
    EACH (node, members)
        if (stages_is_stage(*node))
            count = MAX(count, attrs_get_int((*node)->annotations, ANNOTATION_STAGE_COUNT, 0));
    return (size_t)count;
}

bool stages_is_shape_query(const Node *node) {
    MATCH(node_get_opcode(node) == OP_Shape || node_get_opcode(node) == OP_Size);
    const Value *operand = node_get_operand(node, 0);
    return node->input_count == 1 && operand && node_get_opcode(operand->node) == OP_Data;
}

bool stages_can_send_dtype(DType dtype) {
    return dtype_is_numeric(dtype);
}

bool *stages_find_constant_nodes(Graph *graph, Arena *arena) {
    bool *is_constant = NEW_ARRAY(arena, bool, graph->nodes.count);
    EffectCache effects = {.scopes = hash_map_new(arena)};
    Nodes sorted = scope_get_sorted_nodes(graph->root, arena);
    EACH (entry, sorted) {
        cancellation_check();
        const Node *node = *entry;
        bool is_derived = node_get_opcode(node) != OP_Data && node != graph->root->output;
        for (uint32_t i = 0; i < node->input_count && is_derived; i++)
            is_derived = !node->inputs[i].value || is_constant[node->inputs[i].value->node->id];
        is_constant[node->id] = is_derived && (constant_is_any_dialect(node) ||
                                               effect_classify_node(&effects, node) == EFFECT_NONE);
    }
    return is_constant;
}

void stages_inline_partitions(Rewriter *rewriter) {
    Scopes scopes = scope_list_subtree(rewriter->graph->root, rewriter->arena);
    Nodes calls = {};
    EACH (scope, scopes)
        if ((*scope)->owner && node_is_partition((*scope)->owner))
            PUSH(rewriter->arena, calls, (*scope)->owner);
    while (calls.count) {
        cancellation_check();
        inline_call(rewriter, POP(calls));
    }
    constant_copies_merge(rewriter);
}
