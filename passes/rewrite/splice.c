#include "rewrite/splice.h"

#include "ir/constant.h"
#include "ir/delta.h"
#include "ir/order.h"
#include "ir/schema/schema.h"

#include <inttypes.h>
#include <math.h>

// Different bodies may use the same names. Tensor names are made unique after the pass, but runtimes also
// reject duplicate node names.
void splice_hoist_node(Node *node, Scope *scope, int64_t order) {
    const Node *owner = node->scope->owner;
    node_set_annotations(node, attrs_remove(scope->graph->arena, node->annotations,
                                            attrs_find(owner->annotations, ANNOTATION_PARTITION)
                                                ? ANNOTATION_SCOPE_ID
                                                : ANNOTATION_INPUT));
    const Attr *membership =
        node_is_fused(owner) ? attrs_find(owner->annotations, ANNOTATION_SCOPE_ID) : nullptr;
    if (membership) node_set_annotation(node, *membership);
    node_move(node, scope, order);
    if (node->name->size && node->name->node_count > 1 && !node_is_input_or_initializer(node))
        node_set_name(node, graph_make_unique_name(node->scope->graph, node->name->string, node->id));
}

static void redirect_input_uses(Value *input, Scope *target) {
    Value *outer = value_get_outer(input);
    if (target != outer->node->scope) outer = scope_add_capture(target, outer);
    value_replace_uses(input, outer);
    if (input->node->control)
        value_replace_uses(input->node->control, node_ensure_control_output(outer->node));
    node_remove(input->node);
}

// `target` is the scope around the body's owner, or another body in that scope.
static Splice move_body(Scope *body, Scope *target, int64_t order, Arena *arena) {
    Nodes sorted = scope_get_sorted_nodes(body, arena);
    Splice splice = {.results = NEW_ARRAY(arena, Value *, body->output->operand_count)};
    // The members of a partition return to their original positions in the node order.
    bool keeps_order = attrs_find(body->owner->annotations, ANNOTATION_PARTITION);
    EACH (entry, sorted) {
        Node *node = *entry;
        if (node_get_opcode(node) == OP_Data) {
            redirect_input_uses(node->outputs, target);
        } else if (node != body->output) {
            splice_hoist_node(node, target, keeps_order ? node->order : order);
            PUSH(arena, splice.nodes, node);
        }
    }
    const Node *output = body->output;
    for (uint32_t i = 0; i < output->operand_count; i++) splice.results[i] = node_get_operand(output, i);
    for (uint32_t i = output->operand_count; i < output->input_count; i++)
        node_add_control_edge(output->inputs[i].value->node, target->output);
    return splice;
}

Splice splice_body(Scope *body, Arena *arena) {
    Splice splice = move_body(body, body->owner->scope, body->owner->order, arena);
    node_set_operands(body->output, nullptr, 0);
    return splice;
}

void splice_append_body(Scope *target, Scope *body, Arena *arena) {
    Splice splice = move_body(body, target, target->output->order, arena);
    for (uint32_t i = 0; i < body->output->operand_count; i++) {
        node_set_operand(target->output, target->output->operand_count, splice.results[i]);
        input_set_info(&target->output->inputs[target->output->operand_count - 1],
                       body->output->inputs[i].info);
    }
    node_set_operands(body->output, nullptr, 0);
}

static double count_inlined_nodes(Scope *top, HashMap *memo, int depth) {
    HashMapEntry *entry = hash_map_get_or_add(memo, HASH_KEY(top));
    if (entry->value || depth > MAX_SCOPE_NESTING) return entry->value ? *(double *)entry->value : INFINITY;
    double *node_count = entry->value = NEW(memo->arena, double), total = 0;
    *node_count = INFINITY;
    Scopes tree = scope_list_subtree(top, memo->arena);
    EACH (scope, tree)
        EACH (node, (*scope)->members)
            total +=
                node_get_callee(*node) ? count_inlined_nodes(node_get_callee(*node), memo, depth + 1) : 1;
    return *node_count = total;
}

double splice_count_inlined_nodes(Scope *top, HashMap *memo) {
    return count_inlined_nodes(top, memo, 0);
}

static bool has_missing_required_input(const Node *call, Scope *function, Arena *arena) {
    Nodes inputs = scope_list_inputs(function, arena);
    for (size_t i = 0; i < inputs.count; i++) {
        if (node_get_operand(call, i)) continue;
        EACH_USE (use, inputs.items[i]->outputs)
            if (use->capture || node_get_opcode(use->user) == OP_NetOutput ||
                input_get_index(use) < schema_get_widest_limits(node_get_opcode(use->user)).required_inputs)
                return true;
    }
    return false;
}

const char *splice_get_failure_reason(const Node *call, Arena *arena) {
    Scope *function = node_get_callee(call);
    if (node_get_opcode(call) == OP_PartitionedCall) return nullptr;
    if (!function) return arena_printf(arena, "the model has no function \"%.200s\"", call->op->name);
    if (call->bodies)
        return arena_printf(arena, "the call passes a graph to the function \"%.200s\"", call->op->name);
    if (call->output_count > function->output->operand_count)
        return arena_printf(arena, "the call has %u outputs, but the function \"%.200s\" has %u",
                            call->output_count, call->op->name, function->output->operand_count);
    if (has_missing_required_input(call, function, arena))
        return arena_printf(arena, "the call omits an input that the function \"%.200s\" needs",
                            call->op->name);
    EACH (opset, function->info->opsets) {
        int64_t caller_opset = scope_get_opset(call->scope, opset->domain);
        if (caller_opset && caller_opset != opset->version)
            return arena_printf(arena,
                                "the function \"%.200s\" has opset %" PRId64
                                " of the domain \"%.200s\", but the calling graph has opset %" PRId64,
                                call->op->name, opset->version, opset->domain, caller_opset);
    }
    return nullptr;
}

typedef struct {
    Node *call;
    Arena *arena;
    const Attrs *call_attrs; // the call's attributes, merged with the function's defaults
    Value *const
        *arguments; // for the inputs of a body; nullptr for a function, which uses the call's operands
    HashMap copies; // from each node of the function to its copy
} Copier;

static Name *make_prefixed_name(const Copier *copier, const Name *name, uint32_t id) {
    Graph *graph = copier->call->scope->graph;
    if (!name->size) return graph->empty_name;
    const char *prefix = node_get_label(copier->call);
    // Names grow with each level of calls, so a long prefix is replaced. The id keeps the name unique.
    if (strlen(prefix) > 200) prefix = copier->call->op->name;
    return graph_make_unique_name(
        graph, arena_printf(copier->arena, "%s%s%s", prefix, *name->string == '/' ? "" : "/", name->string),
        id);
}

// Returns the counterpart of the function's `value` in the caller, or nullptr for an input that the call
// omits.
static Value *get_copied_value(const Copier *copier, const Value *value) {
    Node *copy = value ? hash_map_get(&copier->copies, HASH_KEY(value->node)) : nullptr;
    if (copy)
        return value->port == CONTROL_PORT ? node_ensure_control_output(copy) : &copy->outputs[value->port];
    if (!value || value->port == CONTROL_PORT) return nullptr;
    if (value->node->outer) return value->node->outer->value;
    size_t index = (size_t)attrs_get_int(value->node->attrs, "index", 0);
    return copier->arguments ? copier->arguments[index] : node_get_operand(copier->call, index);
}

static void copy_scope(Copier *copier, Scope *from, Scope *to, Nodes *created_nodes);

static void copy_inputs(const Copier *copier, const Node *node, Node *copy) {
    node_set_operands(copy, nullptr, node->operand_count);
    for (uint32_t i = 0; i < node->input_count; i++) {
        Value *value = get_copied_value(copier, node->inputs[i].value);
        if (i < node->operand_count) {
            input_set_value(&copy->inputs[i], value);
            input_set_info(&copy->inputs[i], node->inputs[i].info);
        } else if (value && !node->inputs[i].capture) {
            node_append_input(copy, value, nullptr);
        }
    }
}

static Node *copy_node(Copier *copier, Node *node, Scope *to) {
    Graph *graph = to->graph;
    if (node->outer) return scope_add_capture(to, get_copied_value(copier, node->outer->value))->node;
    Node *copy = node_create(to, 0, node->op, node->output_count, copier->call->order);
    const Attrs *attrs = node->attrs;
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        if (node->attrs->items[i].reference)
            attrs = attrs_resolve_reference(graph->arena, attrs, &node->attrs->items[i], copier->call_attrs);
    node_set_attrs(copy, attrs);
    node_set_annotations(copy, node->annotations);
    node_set_passthrough_fields(copy, node->passthrough_fields);
    node_set_name(copy, make_prefixed_name(copier, node->name, copy->id));
    for (uint32_t i = 0; i < node->output_count; i++) {
        value_set_name(&copy->outputs[i], node->outputs[i].name == node->name
                                              ? copy->name
                                              : make_prefixed_name(copier, node->outputs[i].name, copy->id));
        // A function's value_info may describe a different call.
        bool keeps_type = !node_is_operation(node);
        value_set_info(&copy->outputs[i],
                       (ValueInfo){.type = keeps_type ? node->outputs[i].info.type : nullptr,
                                   .attrs = node->outputs[i].info.attrs});
    }
    copy_inputs(copier, node, copy);
    constant_canonicalize(copy);
    edit_log_add_origin(copy, copier->call);
    edit_log_add_origin(copy, node);
    for (Scope *body = node->bodies; body; body = body->next_body)
        copy_scope(copier, body, scope_create(graph, 0, copy, body->info), nullptr);
    return copy;
}

// If `created_nodes` is not nullptr, `from` is the function itself, whose inputs and outputs are not copied.
static void copy_scope(Copier *copier, Scope *from, Scope *to, Nodes *created_nodes) {
    Nodes sorted = scope_get_sorted_nodes(from, copier->arena);
    EACH (node, sorted) {
        if (created_nodes && (node_get_opcode(*node) == OP_Data || *node == from->output)) continue;
        Node *copy = copy_node(copier, *node, to);
        hash_map_get_or_add(&copier->copies, HASH_KEY(*node))->value = copy;
        if (created_nodes) PUSH(copier->arena, *created_nodes, copy);
    }
}

Splice splice_function(Node *call, Arena *arena) {
    Scope *function = node_get_callee(call);
    Copier copier = {.call = call,
                     .arena = arena,
                     .call_attrs =
                         attrs_merge(call->scope->graph->arena, function->info->defaults, call->attrs),
                     .copies = hash_map_new(arena)};
    Splice splice = {.results = NEW_ARRAY(arena, Value *, function->output->operand_count)};
    EACH (opset, function->info->opsets) scope_import_domain(call->scope, opset->domain, opset->version);
    copy_scope(&copier, function, call->scope, &splice.nodes);
    for (uint32_t i = 0; i < function->output->input_count; i++) {
        Value *result = get_copied_value(&copier, function->output->inputs[i].value);
        if (i < function->output->operand_count)
            splice.results[i] = result;
        else if (result)
            node_add_control_edge(result->node, call->scope->output);
    }
    return splice;
}

Splice splice_copy_body(Scope *body, Value *const *arguments, Arena *arena) {
    Copier copier = {
        .call = body->owner, .arena = arena, .arguments = arguments, .copies = hash_map_new(arena)};
    Splice splice = {.results = NEW_ARRAY(arena, Value *, body->output->operand_count)};
    copy_scope(&copier, body, body->owner->scope, &splice.nodes);
    EACH (node, splice.nodes)
        node_set_annotations(*node, attrs_remove(body->graph->arena, (*node)->annotations, ANNOTATION_INPUT));
    for (uint32_t i = 0; i < body->output->operand_count; i++)
        splice.results[i] = get_copied_value(&copier, node_get_operand(body->output, i));
    return splice;
}
