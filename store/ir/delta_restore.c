// Rebuilds the state of a graph before a delta, as a separate graph.
#include "ir/delta.h"

// Names and operators are interned per graph.
static NodeRecord *intern_record(Graph *graph, const NodeRecord *record) {
    NodeRecord *copy = CLONE(graph->arena, record, 1);
    copy->name = graph_intern_name(graph, (Bytes){record->name->string, record->name->size});
    copy->op = graph_intern_op(graph, record->op->domain, record->op->name);
    copy->outputs = CLONE(graph->arena, record->outputs, record->output_count);
    for (uint32_t i = 0; i < record->output_count; i++)
        copy->outputs[i].name =
            graph_intern_name(graph, (Bytes){record->outputs[i].name->string, record->outputs[i].name->size});
    return copy;
}

bool delta_restore_before(const Graph *graph, const Delta *delta, Graph *before, Error *error) {
    Arena *arena = before->arena;
    Records records = {};
    for (uint32_t id = 1, next_change = 0; id < graph->scopes.count; id++) {
        const ScopeChange *change =
            next_change < delta->scopes.count ? &delta->scopes.items[next_change] : nullptr;
        bool is_changed = change && (change->before ? change->before : change->after)->id == id;
        next_change += is_changed;
        if (is_changed && change->before) PUSH(arena, records.scopes, CLONE(arena, change->before, 1));
        if (!is_changed && graph->scopes.items[id])
            PUSH(arena, records.scopes, record_from_scope(arena, graph->scopes.items[id]));
    }
    for (uint32_t id = 1; id < graph->nodes.count; id++) {
        const NodeChange *change = delta_find_node(delta, id);
        const Node *node = graph->nodes.items[id];
        const NodeRecord *record = change ? change->before : node ? record_from_node(arena, node) : nullptr;
        if (record) PUSH(arena, records.nodes, intern_record(before, record));
    }
    return graph_restore(before, &records, error);
}
