#include "ir/unresolved_inputs.h"

#include "ir/names.h"
#include "ir/verify.h"

void node_set_unresolved_inputs(Node *node, const UnresolvedInputs *unresolved, size_t operand_count) {
    node_set_operands(node, nullptr, operand_count);
    node->pass_data = (void *)unresolved;
}

// The `pass_data` of a scope while its names are resolved.
typedef struct {
    Arena *arena;
    NameBindings bindings;
    HashMap nodes; // by name; filled when the first control edge needs it
} Resolver;

static Value *capture_value(Scope *scope, Value *value) {
    if (value->node->scope == scope) return value;
    Resolver *resolver = scope->pass_data;
    Value *capture = scope_add_capture(scope, capture_value(scope->owner->scope, value));
    names_bind_value(resolver->arena, &resolver->bindings, capture);
    return capture;
}

static Node *find_control_source(Scope *scope, const Name *name) {
    Resolver *resolver = scope->pass_data;
    if (!resolver->nodes.count)
        EACH (member, scope->members)
            hash_map_get_or_add(&resolver->nodes, HASH_KEY((*member)->name))->value = *member;
    Node *named = name->size ? hash_map_get(&resolver->nodes, HASH_KEY(name)) : nullptr;
    if (named) return named;
    return name->bound && name->bound->node->scope == scope ? name->bound->node : nullptr;
}

static bool resolve_node_inputs(Node *node, Error *error) {
    const UnresolvedInputs *unresolved = node->pass_data;
    for (uint32_t i = 0; unresolved && i < node->operand_count; i++) {
        const Name *name = unresolved->operands[i];
        if (!name->size) continue;
        if (!name->bound && node_get_opcode(node) == OP_NetOutput)
            return fail(error, ERROR_INVALID, "the output \"%.200s\" is not defined", name->string);
        if (!name->bound)
            return fail(error, ERROR_INVALID, "the input \"%.200s\" is not defined", name->string);
        Value *value = capture_value(node->scope, name->bound);
        input_set_value(&node->inputs[i], value);
    }
    for (size_t i = 0; unresolved && i < unresolved->control_source_count; i++) {
        Node *before = find_control_source(node->scope, unresolved->control_sources[i]);
        if (!before)
            return fail(error, ERROR_INVALID,
                        "\"after\" names \"%.200s\", which is not defined in the node's graph",
                        unresolved->control_sources[i]->string);
        node_add_control_edge(before, node);
    }
    return true;
}

// Gives a type to constants and to outputs of the scope, which value_info need not list.
static void set_implied_types(Node *node) {
    if (node_get_opcode(node) == OP_Const && node->output_count && !node->outputs->info.type)
        node->outputs->info.type = constant_get_type(node->scope->graph->arena, node);
    for (uint32_t i = 0; i < node->operand_count && node_get_opcode(node) == OP_NetOutput; i++) {
        const Input *port = &node->inputs[i];
        if (!port->value || !port->info || !node_is_operation(port->value->node)) continue;
        ValueInfo *info = &port->value->info;
        if (!info->type && !info->in_value_info) info->type = port->info->type;
    }
}

bool scope_resolve_inputs(Scope *scope, Arena *scratch, Error *error) {
    Resolver resolver = {.arena = scratch, .nodes = hash_map_new(scratch)};
    scope->pass_data = &resolver;
    names_bind_scope(scratch, &resolver.bindings, scope);
    bool is_resolved = true;
    EACH (binding, resolver.bindings)
        if (is_resolved && binding->shadowed && binding->shadowed->node->scope == scope)
            is_resolved =
                fail(error, ERROR_INVALID, "the name \"%.200s\" is defined twice", binding->name->string);
    // The loop appends captures to the members.
    for (size_t i = 0; is_resolved && i < scope->members.count; i++) {
        Node *node = scope->members.items[i];
        is_resolved = resolve_node_inputs(node, error) ||
                      (node_get_opcode(node) != OP_NetOutput && fail_at_node(node, error));
        for (Scope *body = node->bodies; is_resolved && body; body = body->next_body)
            is_resolved = scope_resolve_inputs(body, scratch, error);
        set_implied_types(node);
    }
    names_unbind_all(&resolver.bindings);
    scope->pass_data = nullptr;
    return is_resolved;
}
