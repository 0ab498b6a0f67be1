#include "ir/names.h"

#include "ir/edit.h"
#include "ir/order.h"
#include "ir/record.h"

typedef struct {
    Arena *arena;
    bool renames_collisions;
    Error *error;
} NameChecker;

void names_bind_value(Arena *arena, NameBindings *bindings, Value *value) {
    PUSH(arena, *bindings, (NameBinding){.name = value->name, .shadowed = value->name->bound});
    value->name->bound = value;
}

void names_bind_scope(Arena *arena, NameBindings *bindings, Scope *scope) {
    Nodes members = scope_get_nodes(scope);
    EACH (member, members)
        for (uint32_t i = 0; i < (*member)->output_count; i++)
            if ((*member)->outputs[i].name->size) names_bind_value(arena, bindings, &(*member)->outputs[i]);
}

void names_unbind_all(NameBindings *bindings) {
    while (bindings->count) {
        NameBinding binding = POP(*bindings);
        binding.name->bound = binding.shadowed;
    }
}

Nodes names_find_nodes(const Graph *graph, const Name *name, Arena *arena) {
    Nodes found = {};
    if (!name || !name->size || !name->node_count) return found;
    if (name->node_count == 1 && name->last_named_node->scope && name->last_named_node->name == name)
        PUSH(arena, found, name->last_named_node);
    for (size_t id = 0; id < graph->nodes.count && found.count < name->node_count; id++)
        if (graph->nodes.items[id] && graph->nodes.items[id]->name == name)
            PUSH(arena, found, graph->nodes.items[id]);
    return found;
}

static void collect_outputs_with_name(Node *node, const Name *name, Values *found, Arena *arena) {
    for (uint32_t i = 0; node && node->scope && !node->outer && i < node->output_count; i++)
        if (node->outputs[i].name == name) PUSH(arena, *found, &node->outputs[i]);
}

// Updates `last_producer` of every name, so that one scan serves all later lookups.
static void refresh_last_producers(const Graph *graph) {
    EACH (node, graph->nodes)
        for (uint32_t i = 0; *node && !(*node)->outer && i < (*node)->output_count; i++)
            (*node)->outputs[i].name->last_producer = *node;
}

Values names_find_tensors(const Graph *graph, const Name *name, Arena *arena) {
    Values found = {};
    if (!name || !name->size || !name->tensor_count) return found;
    if (name->tensor_count == 1) collect_outputs_with_name(name->last_producer, name, &found, arena);
    if (name->tensor_count == 1 && !found.count) refresh_last_producers(graph);
    for (size_t id = 0; id < graph->nodes.count && found.count < name->tensor_count; id++)
        collect_outputs_with_name(graph->nodes.items[id], name, &found, arena);
    return found;
}

bool node_shares_tensor_name(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].name->size && node->outputs[i].name->tensor_count > 1) return true;
    return false;
}

// ONNX allows a body's inputs and initializers to shadow an outer tensor, but not the outputs of its nodes.
static bool can_shadow(const Node *node) {
    return node_get_opcode(node) == OP_Data ||
           (node_get_opcode(node) == OP_Const && !attrs_find(node->annotations, ANNOTATION_FORM));
}

static bool is_graph_interface(const Value *value) {
    const Node *node = value->node;
    return node->scope == node->scope->graph->root &&
           (node_get_opcode(node) == OP_Data || value_is_output(value));
}

static bool define_name(NameChecker *checker, NameBindings *bindings, Value *value) {
    if (!value->name->size || value->name->tensor_count < 2) return true;
    Node *node = value->node;
    Value *earlier = value->name->bound;
    bool is_same_scope = earlier && earlier->node->scope == node->scope;
    if (earlier && !node->outer && (is_same_scope || !can_shadow(node))) {
        if (!checker->renames_collisions)
            return fail(checker->error, ERROR_INVALID,
                        "the name \"%.200s\" is defined twice, by %.60s and by %.60s", value->name->string,
                        earlier->node->op->name, node->op->name);
        Value *renamed = is_graph_interface(value) ? earlier : value;
        value_set_name(renamed,
                       graph_make_unique_name(node->scope->graph, value->name->string, renamed->node->id));
    }
    names_bind_value(checker->arena, bindings, value);
    return true;
}

static bool check_scope_names(NameChecker *checker, Scope *scope);

// ONNX Runtime turns Constant nodes into initializers before it checks names, so a repair treats them alike.
static bool is_defined_first(const NameChecker *checker, const Node *node) {
    return can_shadow(node) || (checker->renames_collisions && node_get_opcode(node) == OP_Const);
}

// Defines the captures first, since they cannot be renamed, then inputs and initializers, then the other
// nodes.
static bool define_node_outputs(NameChecker *checker, Nodes sorted, NameBindings *bindings) {
    EACH (node, sorted) TRY(!(*node)->outer || define_name(checker, bindings, (*node)->outputs));
    EACH (node, sorted)
        TRY((*node)->outer || !is_defined_first(checker, *node) ||
            define_name(checker, bindings, (*node)->outputs));
    EACH (node, sorted) {
        if (is_defined_first(checker, *node)) continue;
        for (Scope *body = (*node)->bodies; body; body = body->next_body)
            TRY(check_scope_names(checker, body));
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            TRY(define_name(checker, bindings, &(*node)->outputs[i]));
    }
    return true;
}

static bool check_scope_names(NameChecker *checker, Scope *scope) {
    NameBindings bindings = {};
    Nodes sorted;
    bool is_valid = scope_sort_topologically(scope, checker->arena, &sorted, checker->error) &&
                    define_node_outputs(checker, sorted, &bindings);
    names_unbind_all(&bindings);
    return is_valid;
}

static bool has_shared_names(const Graph *graph) {
    EACH (node, graph->nodes)
        if (*node && node_shares_tensor_name(*node)) return true;
    return false;
}

static bool check_graph_names(NameChecker *checker, Graph *graph) {
    if (!has_shared_names(graph)) return true;
    EACH (scope, graph->scopes) TRY(!*scope || (*scope)->owner || check_scope_names(checker, *scope));
    return true;
}

bool names_check_unique(Graph *graph, Arena *scratch, Error *error) {
    return check_graph_names(&(NameChecker){.arena = scratch, .renames_collisions = false, .error = error},
                             graph);
}

void names_resolve_collisions(Graph *graph, Arena *scratch) {
    Error ignored_error;
    // Names can collide only in a graph that has, or had, more than one scope.
    if (graph->scopes.count > ROOT_SCOPE_ID + 1)
        check_graph_names(
            &(NameChecker){.arena = scratch, .renames_collisions = true, .error = &ignored_error}, graph);
}

// Renames `node` if `owners`, which maps a scope and a name to the first node with both, has another node.
static void make_node_name_unique(HashMap *owners, Node *node) {
    if (!node || !node->scope || !node->name->size || node->name->node_count < 2) return;
    if (node_get_opcode(node) == OP_Const ? node_is_input_or_initializer(node) : !node_is_operation(node))
        return;
    const void *key[] = {node->scope, node->name};
    HashMapEntry *entry = hash_map_get_or_add(owners, HASH_KEY(key));
    if (!entry->value) entry->value = node;
    if (entry->value != node)
        node_set_name(node, graph_make_unique_name(node->scope->graph, node->name->string, node->id));
}

void names_make_node_names_unique(Graph *graph, Nodes preferred, Arena *scratch) {
    HashMap owners = hash_map_new(scratch);
    EACH (node, preferred) make_node_name_unique(&owners, *node);
    EACH (node, graph->nodes) make_node_name_unique(&owners, *node);
}
