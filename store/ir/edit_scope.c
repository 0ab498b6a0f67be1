// The part of edit.h that modifies scopes, their captures and their opset imports.
#include "ir/edit.h"

#include "ir/delta.h"
#include "ir/order.h"

static int compare_bodies(const ScopeInfo *a, const ScopeInfo *b) {
    int name_order = strcmp(a->attribute_name, b->attribute_name);
    return name_order ? name_order : COMPARE(a->position, b->position);
}

static void detach_body(Scope *scope) {
    Scope **link = &scope->owner->bodies;
    while (*link != scope) link = &(*link)->next_body;
    *link = scope->next_body;
}

// Keeps the bodies sorted by attribute name and position, independently of the order of insertion.
static void attach_body(Scope *scope, Node *owner) {
    edit_log_record_node(owner);
    Scope **link = &owner->bodies;
    while (*link && compare_bodies((*link)->info, scope->info) <= 0) link = &(*link)->next_body;
    scope->owner = owner;
    scope->next_body = *link;
    *link = scope;
}

Scope *scope_create(Graph *graph, uint32_t id, Node *owner, const ScopeInfo *info) {
    Scope *scope = NEW(graph->arena, Scope);
    *scope = (Scope){.id = id ? id : (uint32_t)graph->scopes.count, .graph = graph, .info = info};
    while (graph->scopes.count <= scope->id) PUSH(graph->arena, graph->scopes, nullptr);
    graph->scopes.items[scope->id] = scope;
    if (!graph->root) graph->root = scope;
    if (owner) attach_body(scope, owner);
    edit_log_record_scope(scope, true);
    return scope;
}

void scope_set_info(Scope *scope, const ScopeInfo *info) {
    edit_log_record_scope(scope, false);
    scope->info = info;
}

void scope_set_owner(Scope *scope, Node *owner) {
    edit_log_record_scope(scope, false);
    if (scope->owner) detach_body(scope);
    attach_body(scope, owner);
}

void scope_remove(Scope *scope) {
    edit_log_record_scope(scope, false);
    Nodes members = scope_get_nodes(scope);
    for (size_t i = members.count; i--;) node_remove(members.items[i]);
    if (scope->owner) detach_body(scope);
    scope->graph->scopes.items[scope->id] = nullptr;
    scope->is_removed = true;
}

Value *scope_add_capture(Scope *body, Value *outer) {
    Node *data = node_create(body, 0, graph_get_known_op(body->graph, OP_Data), 1, 0);
    node_append_input(body->owner, outer, data);
    edit_log_add_origin(data, outer->node);
    return data->outputs;
}

// The body of a wrapper has no captures: it receives outer values as operands of its owner.
static Value *ensure_wrapper_input(Scope *body, Value *outer) {
    Node *wrapper = body->owner;
    Nodes members = scope_get_nodes(body);
    EACH (member, members)
        if (node_get_opcode(*member) == OP_Data && value_get_outer((*member)->outputs) == outer)
            return (*member)->outputs;
    Value *inner = scope_add_input(body, body->graph->empty_name, wrapper->operand_count)->outputs;
    node_set_operand(wrapper, wrapper->operand_count, outer);
    value_set_name(inner, outer->name);
    value_set_info(inner, outer->info);
    return inner;
}

Value *scope_ensure_capture(Scope *scope, Value *value) {
    if (value->node->scope == scope) return value;
    Value *outer = scope_ensure_capture(scope->owner->scope, value);
    if (node_is_wrapper(scope->owner)) return ensure_wrapper_input(scope, outer);
    EACH_USE (use, outer)
        if (use->capture && use->capture->scope == scope) return use->capture->outputs;
    return scope_add_capture(scope, outer);
}

void scope_import_domain(Scope *scope, const char *domain, int64_t version) {
    if (scope_get_opset(scope, domain)) return;
    Scope *top_level = scope_get_top_level(scope);
    ScopeInfo *info = CLONE(top_level->graph->arena, top_level->info, 1);
    info->opsets.capacity = 0; // forces a copy, since the old info shares the array
    PUSH(top_level->graph->arena, info->opsets, (Opset){.domain = domain, .version = version});
    scope_set_info(top_level, info);
}

void scope_set_opset(Scope *scope, const char *domain, int64_t version) {
    Scope *top_level = scope_get_top_level(scope);
    scope_import_domain(top_level, domain, version);
    ScopeInfo *info = CLONE(top_level->graph->arena, top_level->info, 1);
    info->opsets.capacity = info->opsets.count;
    info->opsets.items = CLONE(top_level->graph->arena, info->opsets.items, info->opsets.count);
    EACH (opset, info->opsets)
        if (domain_equal(opset->domain, domain)) opset->version = version;
    scope_set_info(top_level, info);
}
