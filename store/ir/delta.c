#include "ir/delta.h"

#include <stdlib.h>

typedef struct Edit {
    Node *node;
    const NodeRecord *before; // nullptr if the node is new
    const char *rule;
    Nodes origins;
} Edit;

typedef struct ScopeEdit {
    Scope *scope;
    const ScopeRecord *before;
} ScopeEdit;

// The id is duplicated here, so that sorting does not dereference `edit`.
typedef struct {
    uint32_t id;
    Edit *edit;
} LogEntry;

typedef struct Log {
    Arena *arena;
    VEC(LogEntry) edits;
    VEC(ScopeEdit *) scope_edits;
    const char *rule;
    bool is_minor_rule;
} Log;

const char *change_get_kind_name(const void *before, const void *after) {
    if (!before) return "added";
    return after ? "changed" : "removed";
}

static int compare_id_with_change(const void *id, const void *change) {
    return COMPARE(*(const uint32_t *)id, change_get_latest_record(change)->id);
}

const NodeChange *delta_find_node(const Delta *delta, uint32_t id) {
    if (!delta->nodes.count) return nullptr;
    return bsearch(&id, delta->nodes.items, delta->nodes.count, sizeof(NodeChange), compare_id_with_change);
}

NodeChange *delta_add_node(Arena *arena, Delta *delta, const NodeRecord *before, const NodeRecord *after) {
    if (before == after || (before && after && node_records_equal(before, after))) return nullptr;
    PUSH(arena, delta->nodes, (NodeChange){.before = before, .after = after});
    return &LAST(delta->nodes);
}

void delta_add_scope(Arena *arena, Delta *delta, const ScopeRecord *before, const ScopeRecord *after) {
    if (before == after || (before && after && scope_records_equal(before, after))) return;
    PUSH(arena, delta->scopes, (ScopeChange){.before = before, .after = after});
}

static const NodeRecord *make_node_record(Arena *arena, const Graph *graph, size_t id) {
    const Node *node = graph ? graph_find_node(graph, (int64_t)id) : nullptr;
    return node ? record_from_node(arena, node) : nullptr;
}

static const ScopeRecord *make_scope_record(Arena *arena, const Graph *graph, size_t id) {
    const Scope *scope = graph && id < graph->scopes.count ? graph->scopes.items[id] : nullptr;
    return scope ? record_from_scope(arena, scope) : nullptr;
}

Delta delta_compute(Arena *arena, const Graph *before, Graph *after) {
    Delta delta = {};
    for (size_t id = 1; id < after->nodes.count || (before && id < before->nodes.count); id++)
        delta_add_node(arena, &delta, make_node_record(arena, before, id),
                       make_node_record(arena, after, id));
    for (size_t id = 1; id < after->scopes.count || (before && id < before->scopes.count); id++)
        delta_add_scope(arena, &delta, make_scope_record(arena, before, id),
                        make_scope_record(arena, after, id));
    return delta;
}

void edit_log_open(Graph *graph, Arena *arena) {
    graph->log = NEW(arena, Log);
    graph->log->arena = arena;
}

void edit_log_set_rule(Graph *graph, const char *rule, bool is_minor) {
    if (!graph->log) return;
    graph->log->rule = rule;
    graph->log->is_minor_rule = is_minor;
}

static void start_edit(Log *log, Node *node, const NodeRecord *before) {
    node->edit = NEW(log->arena, Edit);
    *node->edit = (Edit){.node = node, .before = before, .rule = log->rule};
    PUSH(log->arena, log->edits, (LogEntry){.id = node->id, .edit = node->edit});
}

void edit_log_record_node(Node *node) {
    Log *log = node->scope->graph->log;
    if (!log) return;
    if (!node->edit)
        start_edit(log, node, record_from_node(log->arena, node));
    else if (!node->edit->rule || (node->edit->before && !log->is_minor_rule))
        node->edit->rule = log->rule;
}

void edit_log_record_new_node(Node *node) {
    Log *log = node->scope->graph->log;
    if (log) start_edit(log, node, nullptr);
}

void edit_log_record_removal(Node *node) {
    edit_log_record_node(node);
    if (node->edit) node->edit->rule = node->scope->graph->log->rule;
}

void edit_log_add_origin(Node *node, Node *origin) {
    Log *log = node->scope->graph->log;
    if (!log || node == origin) return;
    if (!node->edit) {
        edit_log_record_node(node);
        node->edit->rule = nullptr; // no rule has modified the node yet
    }
    PUSH(log->arena, node->edit->origins, origin);
}

void edit_log_record_scope(Scope *scope, bool is_new) {
    Log *log = scope->graph->log;
    if (!log || scope->edit) return;
    scope->edit = NEW(log->arena, ScopeEdit);
    *scope->edit =
        (ScopeEdit){.scope = scope, .before = is_new ? nullptr : record_from_scope(log->arena, scope)};
    PUSH(log->arena, log->scope_edits, scope->edit);
}

static int compare_ids(const void *a, const void *b) {
    return COMPARE(*(const uint32_t *)a, *(const uint32_t *)b);
}

static int compare_scope_edits(const void *a, const void *b) {
    return COMPARE((*(ScopeEdit *const *)a)->scope->id, (*(ScopeEdit *const *)b)->scope->id);
}

// Follows the origins of new and removed nodes transitively, and lists those that exist in the earlier state.
static void resolve_origins(Graph *graph, const Edit *edit, NodeChange *change, Nodes *worklist) {
    Arena *arena = graph->log->arena;
    uint32_t visit_id = edit->node->visit_id = graph_allocate_visit_id(graph);
    EACH (origin, edit->origins) PUSH(arena, *worklist, *origin);
    while (worklist->count) {
        Node *node = POP(*worklist);
        if (node->visit_id == visit_id) continue;
        node->visit_id = visit_id;
        bool is_new = node->edit && !node->edit->before;
        if (!is_new) PUSH(arena, change->origins, node->id);
        if (node->edit && (is_new || !node->scope))
            EACH (origin, node->edit->origins) PUSH(arena, *worklist, *origin);
    }
    if (change->origins.count > 1)
        qsort(change->origins.items, change->origins.count, sizeof(uint32_t), compare_ids);
}

static void collect_node_changes(Graph *graph, Delta *delta) {
    Log *log = graph->log;
    Nodes worklist = {};
    if (log->edits.count) qsort(log->edits.items, log->edits.count, sizeof(LogEntry), compare_ids);
    EACH (entry, log->edits) {
        const Edit *edit = entry->edit;
        const NodeRecord *after = edit->node->scope ? record_from_node(log->arena, edit->node) : nullptr;
        NodeChange *change = delta_add_node(log->arena, delta, edit->before, after);
        if (!change) continue;
        change->node = edit->node;
        change->rule = edit->rule;
        if (after) resolve_origins(graph, edit, change, &worklist);
    }
    EACH (entry, log->edits) entry->edit->node->edit = nullptr;
}

Delta edit_log_close(Graph *graph) {
    Log *log = graph->log;
    Delta delta = {};
    collect_node_changes(graph, &delta);
    if (log->scope_edits.count)
        qsort(log->scope_edits.items, log->scope_edits.count, sizeof(ScopeEdit *), compare_scope_edits);
    EACH (entry, log->scope_edits) {
        Scope *scope = (*entry)->scope;
        const ScopeRecord *after = scope->is_removed ? nullptr : record_from_scope(log->arena, scope);
        delta_add_scope(log->arena, &delta, (*entry)->before, after);
        scope->edit = nullptr;
    }
    graph->log = nullptr;
    return delta;
}

bool edit_log_has_edits(const Graph *graph) {
    return graph->log->edits.count || graph->log->scope_edits.count;
}
