#include "ir/graph.h"

#include <stdlib.h>

Graph *graph_new(Arena *arena, ChunkStore *store) {
    Graph *graph = NEW(arena, Graph);
    graph->arena = arena;
    graph->weights = (Weights){.arena = arena, .store = store};
    graph->names = graph->ops = graph->functions = hash_map_new(arena);
    graph->empty_name = graph_intern_name(graph, bytes_from_string(""));
    // No node or scope has the id 0.
    PUSH(arena, graph->nodes, nullptr);
    PUSH(arena, graph->scopes, nullptr);
    return graph;
}

Name *graph_intern_name(Graph *graph, Bytes string) {
    if (!string.size && graph->empty_name) return graph->empty_name;
    HashMapEntry *entry = hash_map_get_or_add(&graph->names, string);
    if (!entry->value) {
        Name *name = entry->value = NEW(graph->arena, Name);
        *name = (Name){.string = entry->key, .size = (uint32_t)string.size};
    }
    return entry->value;
}

Name *graph_find_name(const Graph *graph, const char *string) {
    return hash_map_get(&graph->names, bytes_from_string(string));
}

const char *graph_intern_string(Graph *graph, Bytes string) {
    return graph_intern_name(graph, string)->string;
}

static Op *intern_op(Graph *graph, const char *domain, const char *name) {
    const char *key[] = {graph_intern_string(graph, bytes_from_string(name)),
                         graph_intern_string(graph, bytes_from_string(domain))};
    HashMapEntry *entry = hash_map_get_or_add(&graph->ops, HASH_KEY(key));
    if (!entry->value) {
        Op *op = entry->value = NEW(graph->arena, Op);
        *op = (Op){.name = key[0], .domain = key[1], .opcode = opcode_find(domain, name)};
        graph->may_have_passbook_ops |=
            string_equal(schema_get_signature(op->opcode)->domain, PASSBOOK_DOMAIN);
    }
    return entry->value;
}

const Op *graph_intern_op(Graph *graph, const char *domain, const char *name) {
    return intern_op(graph, domain, name);
}

const Op *graph_get_known_op(Graph *graph, OpCode opcode) {
    if (!graph->known_ops[opcode])
        graph->known_ops[opcode] =
            graph_intern_op(graph, schema_get_signature(opcode)->domain, schema_get_signature(opcode)->name);
    return graph->known_ops[opcode];
}

Node *graph_find_node(const Graph *graph, int64_t id) {
    return id > 0 && (size_t)id < graph->nodes.count ? graph->nodes.items[id] : nullptr;
}

uint32_t graph_allocate_visit_id(Graph *graph) {
    return ++graph->last_visit_id;
}

static HashMapEntry *get_function_entry(Graph *graph, const Op *op, const char *overload) {
    const void *key[] = {op, graph_intern_name(graph, bytes_from_string(overload ? overload : ""))};
    return hash_map_get_or_add(&graph->functions, HASH_KEY(key));
}

void graph_register_function(Scope *function) {
    const ScopeInfo *info = function->info;
    Op *op = intern_op(function->graph, info->domain ? info->domain : "", info->name ? info->name : "");
    if (op->opcode < OP_Data || op->opcode > OP_NetOutput) op->opcode = OP_Call;
    get_function_entry(function->graph, op, info->overload)->value = function;
}

Scope *node_get_callee(const Node *node) {
    if (node_get_opcode(node) != OP_Call) return nullptr;
    Scope *function = get_function_entry(node->scope->graph, node->op,
                                         attrs_get_string(node->annotations, ANNOTATION_OVERLOAD, nullptr))
                          ->value;
    return function && !function->is_removed ? function : nullptr;
}

static int compare_function_positions(const void *left, const void *right) {
    const Scope *a = *(Scope *const *)left, *b = *(Scope *const *)right;
    return a->info->position != b->info->position ? COMPARE(a->info->position, b->info->position)
                                                  : COMPARE(a->id, b->id);
}

Scopes graph_list_functions(const Graph *graph, Arena *arena) {
    Scopes functions = {};
    EACH (scope, graph->scopes)
        if (*scope && scope_is_function(*scope)) PUSH(arena, functions, *scope);
    if (functions.count) qsort(functions.items, functions.count, sizeof(Scope *), compare_function_positions);
    return functions;
}

Scope *scope_get_top_level(const Scope *scope) {
    while (scope->owner) scope = scope->owner->scope;
    return (Scope *)scope;
}

int64_t scope_get_opset(const Scope *scope, const char *domain) {
    const Scope *top = scope_get_top_level(scope);
    EACH (opset, top->info->opsets)
        if (domain_equal(opset->domain, domain)) return opset->version;
    return 0;
}

Scope *node_find_body(const Node *node, const char *attribute_name) {
    Scope *body = node->bodies;
    while (body && !string_equal(body->info->attribute_name, attribute_name)) body = body->next_body;
    return body;
}

bool node_is_operation(const Node *node) {
    return node_get_opcode(node) < OP_Data || node_get_opcode(node) > OP_NetOutput;
}

bool node_has_control_edges(const Node *node) {
    for (uint32_t i = node->operand_count; i < node->input_count; i++)
        if (input_is_control(&node->inputs[i])) return true;
    return node->control && node->control->uses;
}

const char *node_get_label(const Node *node) {
    if (node->name->size) return node->name->string;
    return node->output_count && node->outputs[0].name->size ? node->outputs[0].name->string : node->op->name;
}

Value *value_get_origin(Value *value) {
    while (value->node->outer) value = value->node->outer->value;
    return value;
}

const Literal *value_get_literal(Value *value) {
    const Node *node = value ? value_get_origin(value)->node : nullptr;
    return node && node_get_opcode(node) == OP_Const ? attrs_get_tensor(node->attrs, "value") : nullptr;
}

bool value_is_output(const Value *value) {
    EACH_USE (use, value)
        if (node_get_opcode(use->user) == OP_NetOutput) return true;
    return false;
}

Value *value_get_outer(const Value *value) {
    const Node *node = value->node, *owner = node->scope->owner;
    if (node->outer) return node->outer->value;
    bool is_wrapper_input = node_get_opcode(node) == OP_Data && owner && node_is_wrapper(owner);
    return is_wrapper_input ? node_get_operand(owner, (size_t)attrs_get_int(node->attrs, "index", 0))
                            : nullptr;
}

bool scope_is_within(const Scope *inner, const Scope *outer) {
    while (inner != outer && inner->owner) inner = inner->owner->scope;
    return inner == outer;
}
