#include "formats/graphengine/ge_stages.h"

GeStages *ge_stages_new(Arena *arena, Graph *last, Graph *base, FreeIds ids, Error *error) {
    GeStages *stages = NEW(arena, GeStages);
    *stages = (GeStages){.attrs = ge_attr_converter_new(last, arena, error),
                         .previous = base,
                         .ids = ids,
                         .former_ids = hash_map_new(arena),
                         .graphs = {arena_new_child(arena), arena_new_child(arena)},
                         .scratch = arena_new_child(arena)};
    stages->ids.former_ids = &stages->former_ids;
    return stages;
}

// Copies `record` to `owner_graph`, which already owns its attributes and types but not its names and
// operator.
static const NodeRecord *copy_node_record(Graph *owner_graph, const NodeRecord *record) {
    if (!record) return nullptr;
    NodeRecord *copy = CLONE(owner_graph->arena, record, 1);
    copy->name = graph_intern_name(owner_graph, bytes_from_string(record->name->string));
    copy->op = graph_intern_op(owner_graph, record->op->domain, record->op->name);
    copy->inputs = CLONE(owner_graph->arena, record->inputs, record->input_count);
    copy->outputs = CLONE(owner_graph->arena, record->outputs, record->output_count);
    for (uint32_t i = 0; i < record->input_count; i++) copy->inputs[i].label = "";
    for (uint32_t i = 0; i < record->output_count; i++)
        copy->outputs[i].name =
            graph_intern_name(owner_graph, bytes_from_string(record->outputs[i].name->string));
    return copy;
}

static const ScopeRecord *copy_scope_record(Graph *owner_graph, const ScopeRecord *record) {
    return record ? CLONE(owner_graph->arena, record, 1) : nullptr;
}

static Delta copy_delta(Graph *owner_graph, const Delta *delta) {
    Delta copy = {};
    EACH (change, delta->nodes) {
        NodeChange change_copy = {.before = copy_node_record(owner_graph, change->before),
                                  .after = copy_node_record(owner_graph, change->after)};
        EACH (origin, change->origins) PUSH(owner_graph->arena, change_copy.origins, *origin);
        PUSH(owner_graph->arena, copy.nodes, change_copy);
    }
    EACH (change, delta->scopes)
        PUSH(owner_graph->arena, copy.scopes,
             (ScopeChange){.before = copy_scope_record(owner_graph, change->before),
                           .after = copy_scope_record(owner_graph, change->after)});
    return copy;
}

// Dumps of single partitions alternate with dumps of the whole graph, so removed nodes may reappear.
static void record_removed_ids(GeStages *stages, const Delta *delta) {
    EACH (change, delta->nodes)
        if (!change->after && change->before->name->size)
            hash_map_get_or_add(&stages->former_ids, bytes_from_string(change->before->name->string))->value =
                (void *)&change->before->id;
}

bool ge_stages_read(GeStages *stages, InputStream *file, bool is_last, Delta *delta) {
    Arena *arena = stages->graphs[0];
    stages->graphs[0] = stages->graphs[1];
    stages->graphs[1] = arena;
    arena_clear(arena);
    Graph *graph = is_last ? stages->attrs.owner_graph : graph_new(arena, nullptr);
    TRY(ge_read_graph(graph, file, &stages->attrs, stages->scratch));
    arena_clear(stages->scratch);
    if (stages->previous) matching_assign_ids(graph, stages->previous, stages->ids, stages->scratch);
    Delta changes = delta_compute(stages->scratch, stages->previous, graph);
    if (stages->previous) ge_add_origins(stages->scratch, &changes, stages->previous);
    *delta = copy_delta(stages->attrs.owner_graph, &changes);
    record_removed_ids(stages, delta);
    stages->ids.next_node = (uint32_t)graph->nodes.count;
    stages->ids.next_scope = (uint32_t)graph->scopes.count;
    stages->previous = graph;
    arena_clear(stages->scratch);
    return true;
}
