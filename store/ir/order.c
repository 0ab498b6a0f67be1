#include "ir/order.h"

#include "ir/record.h"

#include <stdlib.h>

constexpr int MAX_REPORTED_CYCLE_NODES = 12;

static int compare_order_keys(const void *left, const void *right) {
    const Node *a = *(Node *const *)left, *b = *(Node *const *)right;
    return a->order != b->order ? COMPARE(a->order, b->order) : COMPARE(a->id, b->id);
}

// Merges the nodes that were added since the last call into the sorted prefix of the members.
static void merge_new_members(Scope *scope) {
    Node **items = scope->members.items;
    size_t count = scope->members.count, sorted_count = scope->sorted_member_count;
    while (sorted_count < count &&
           (sorted_count == 0 || compare_order_keys(&items[sorted_count - 1], &items[sorted_count]) < 0))
        sorted_count++;
    if (sorted_count == count) return;
    size_t new_count = count - sorted_count;
    Node **new_members = memcpy(arena_check_allocation(malloc(new_count * sizeof(Node *))),
                                items + sorted_count, new_count * sizeof(Node *));
    qsort(new_members, new_count, sizeof(Node *), compare_order_keys);
    while (new_count) {
        bool takes_sorted =
            sorted_count && compare_order_keys(&items[sorted_count - 1], &new_members[new_count - 1]) > 0;
        items[--count] = takes_sorted ? items[--sorted_count] : new_members[--new_count];
    }
    free(new_members);
}

Nodes scope_get_nodes(Scope *scope) {
    Node **items = scope->members.items;
    size_t kept_count = 0, sorted_count = 0;
    if (!scope->has_stale_members && scope->sorted_member_count == scope->members.count)
        return scope->members;
    scope->has_stale_members = false;
    scope->topological_order.count = 0;
    for (size_t i = 0; i < scope->members.count; i++) {
        // A node that was moved out and back is listed twice, and only its latest entry is valid.
        if (items[i]->scope != scope || items[i]->member_index != i) continue;
        sorted_count += i < scope->sorted_member_count;
        items[kept_count++] = items[i];
    }
    scope->members.count = kept_count;
    scope->sorted_member_count = sorted_count;
    merge_new_members(scope);
    for (size_t i = 0; i < kept_count; i++) items[i]->member_index = (uint32_t)i;
    scope->sorted_member_count = kept_count;
    return scope->members;
}

void scope_append_nodes(Arena *arena, Nodes *list, Scope *scope) {
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) PUSH(arena, *list, *member);
}

typedef struct {
    Node *node;
    uint32_t next_input;
} DfsFrame;
typedef VEC(DfsFrame) DfsStack;

static bool report_cycle(const DfsStack *stack, Node *start, Nodes *cycle, Arena *arena, Error *error) {
    Buffer *names = buffer_new(arena);
    size_t length = 0;
    for (; length < stack->count; length++) {
        Node *node = stack->items[stack->count - 1 - length].node;
        if (node == start) break;
        cycle->items[length] = node;
        if (length < MAX_REPORTED_CYCLE_NODES) buffer_printf(names, " -> \"%.60s\"", node_get_label(node));
    }
    cycle->items[length] = start;
    cycle->count = length + 1;
    if (length > MAX_REPORTED_CYCLE_NODES)
        buffer_printf(names, " -> (%zu more)", length - MAX_REPORTED_CYCLE_NODES);
    return fail(error, ERROR_INVALID, "the graph has a cycle: \"%.60s\"%s -> \"%.60s\"",
                node_get_label(start), buffer_get_string(names), node_get_label(start));
}

static bool compute_topological_order(Scope *scope, Arena *arena, Nodes *sorted, Error *error) {
    Nodes members = scope_get_nodes(scope);
    uint32_t active_id = graph_allocate_visit_id(scope->graph),
             finished_id = graph_allocate_visit_id(scope->graph);
    *sorted =
        (Nodes){.items = arena_alloc_raw(arena, members.count * sizeof(Node *)), .capacity = members.count};
    DfsStack stack = {};
    EACH (member, members) {
        if ((*member)->visit_id != finished_id) PUSH(arena, stack, (DfsFrame){.node = *member});
        while (stack.count) {
            DfsFrame *top = &LAST(stack);
            top->node->visit_id = active_id;
            if (top->next_input == top->node->input_count) {
                top->node->visit_id = finished_id;
                sorted->items[sorted->count++] = POP(stack).node;
                continue;
            }
            const Value *value = top->node->inputs[top->next_input++].value;
            if (!value || value->node->visit_id == finished_id || value->node->scope != scope) continue;
            if (value->node->visit_id == active_id)
                return report_cycle(&stack, value->node, sorted, arena, error);
            PUSH(arena, stack, (DfsFrame){.node = value->node});
        }
    }
    return true;
}

bool scope_sort_topologically(Scope *scope, Arena *arena, Nodes *sorted, Error *error) {
    size_t count = scope_get_nodes(scope).count;
    Nodes *cached = &scope->topological_order;
    if (cached->count) {
        *sorted = (Nodes){.items = CLONE(arena, cached->items, count), .count = count, .capacity = count};
        return true;
    }
    TRY(compute_topological_order(scope, arena, sorted, error));
    if (cached->capacity < count) {
        cached->capacity = count + count / 4;
        cached->items = arena_alloc_raw(scope->graph->arena, cached->capacity * sizeof(Node *));
    }
    if (count) memcpy(cached->items, sorted->items, count * sizeof(Node *));
    cached->count = count;
    scope->is_in_order = count && !memcmp(sorted->items, scope->members.items, count * sizeof(Node *));
    return true;
}

Nodes scope_get_sorted_nodes(Scope *scope, Arena *arena) {
    Nodes sorted;
    Error error;
    if (!scope_sort_topologically(scope, arena, &sorted, &error))
        error_throw(ERROR_INTERNAL, "%s", error.message);
    return sorted;
}

static int compare_input_indices(const void *left, const void *right) {
    const Node *a = *(Node *const *)left, *b = *(Node *const *)right;
    return COMPARE(attrs_get_int(a->attrs, "index", 0), attrs_get_int(b->attrs, "index", 0));
}

Nodes scope_list_inputs(Scope *scope, Arena *arena) {
    Nodes inputs = {}, members = scope_get_nodes(scope);
    EACH (member, members)
        if (node_get_opcode(*member) == OP_Data && !(*member)->outer) PUSH(arena, inputs, *member);
    if (inputs.count) qsort(inputs.items, inputs.count, sizeof(Node *), compare_input_indices);
    return inputs;
}

static void collect_subtree(Scope *scope, Arena *arena, Scopes *scopes) {
    PUSH(arena, *scopes, scope);
    Nodes members = scope_get_nodes(scope);
    if (scope->graph->scopes.count == ROOT_SCOPE_ID + 1) return; // the graph never had a body
    EACH (member, members)
        for (Scope *body = (*member)->bodies; body; body = body->next_body)
            collect_subtree(body, arena, scopes);
}

Scopes scope_list_subtree(Scope *scope, Arena *arena) {
    Scopes scopes = {};
    collect_subtree(scope, arena, &scopes);
    return scopes;
}

Scopes graph_list_scopes(Graph *graph, Arena *arena) {
    Scopes scopes = scope_list_subtree(graph->root, arena), functions = graph_list_functions(graph, arena);
    EACH (function, functions) collect_subtree(*function, arena, &scopes);
    return scopes;
}

static int compare_node_ids(const void *a, const void *b) {
    return COMPARE((*(Node *const *)a)->id, (*(Node *const *)b)->id);
}

void nodes_sort_by_id(Nodes *nodes) {
    size_t kept_count = 0;
    if (nodes->count) qsort(nodes->items, nodes->count, sizeof(Node *), compare_node_ids);
    EACH (node, *nodes)
        if (!kept_count || *node != nodes->items[kept_count - 1]) nodes->items[kept_count++] = *node;
    nodes->count = kept_count;
}

bool node_is_input_or_initializer(const Node *node) {
    return !node->input_count &&
           (node_get_opcode(node) == OP_Data ||
            (node_get_opcode(node) == OP_Const && !attrs_find(node->annotations, ANNOTATION_FORM)));
}

Nodes scope_list_in_file_order(Scope *scope, Arena *arena) {
    Nodes sorted = scope_get_sorted_nodes(scope, arena), inputs = scope_list_inputs(scope, arena);
    Nodes order = {.items = NEW_ARRAY(arena, Node *, sorted.count), .capacity = sorted.count};
    EACH (node, inputs)
        if (node_is_input_or_initializer(*node)) PUSH(arena, order, *node);
    EACH (node, scope->members)
        if (node_is_input_or_initializer(*node) && node_get_opcode(*node) == OP_Const)
            PUSH(arena, order, *node);
    EACH (node, sorted)
        if (!node_is_input_or_initializer(*node) && *node != scope->output) PUSH(arena, order, *node);
    PUSH(arena, order, scope->output);
    return order;
}
