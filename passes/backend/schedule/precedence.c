#include "backend/schedule/precedence.h"

#include "ir/order.h"

// The edges into a node with more inputs than this are indexed in a hash map.
constexpr uint32_t MAX_UNINDEXED_INPUTS = 16;

Precedence precedence_new(const Graph *graph, Arena *arena) {
    return (Precedence){.arena = arena,
                        .positions = NEW_ARRAY(arena, uint32_t, graph->nodes.count),
                        .edges = hash_map_new(arena)};
}

static void index_edges(Precedence *precedence, Node *node) {
    for (uint32_t i = 0; i < node->input_count; i++) {
        uint32_t edge[] = {node->inputs[i].value ? node->inputs[i].value->node->id : 0, node->id};
        hash_map_get_or_add(&precedence->edges, HASH_KEY(edge))->value = node;
    }
}

Nodes precedence_sort_scope(Precedence *precedence, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, precedence->arena);
    for (size_t i = 0; i < sorted.count; i++) {
        cancellation_check();
        precedence->positions[sorted.items[i]->id] = (uint32_t)i + 1;
        if (sorted.items[i]->input_count > MAX_UNINDEXED_INPUTS) index_edges(precedence, sorted.items[i]);
    }
    return sorted;
}

// Searches backwards from `after`, and skips nodes that are sorted earlier than `before`.
bool precedence_is_before(Precedence *precedence, const Node *before, Node *after) {
    cancellation_check();
    uint32_t visit_id = graph_allocate_visit_id(after->scope->graph),
             min_position = precedence->positions[before->id];
    precedence->pending.count = 0;
    PUSH(precedence->arena, precedence->pending, after);
    while (precedence->pending.count) {
        const Node *node = POP(precedence->pending);
        uint32_t edge[] = {before->id, node->id};
        if (node->input_count > MAX_UNINDEXED_INPUTS && hash_map_get(&precedence->edges, HASH_KEY(edge)))
            return true;
        for (uint32_t i = 0; i < node->input_count; i++, precedence->visited_edge_count++) {
            Node *producer = node->inputs[i].value ? node->inputs[i].value->node : nullptr;
            if (producer == before) return true;
            if (!producer || producer->visit_id == visit_id ||
                precedence->positions[producer->id] < min_position)
                continue;
            producer->visit_id = visit_id;
            PUSH(precedence->arena, precedence->pending, producer);
        }
    }
    return false;
}
