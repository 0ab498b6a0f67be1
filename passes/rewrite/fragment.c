#include "rewrite/fragment.h"

#include "base/suggest.h"
#include "codec/json/decode_graph.h"
#include "ir/order.h"
#include "ir/unresolved_inputs.h"
#include "ir/verify.h"
#include "manager/operator_names.h"
#include "manager/selection.h"

static void declare_free_input(Fragment *fragment, Name *name, Arena *arena) {
    Node *input = scope_add_input(fragment->owner_graph->root, fragment->owner_graph->empty_name,
                                  fragment->free_inputs.count);
    value_set_name(input->outputs, name);
    PUSH(arena, fragment->free_inputs, input);
}

static void declare_free_names(Fragment *fragment, Arena *arena) {
    Graph *owner_graph = fragment->owner_graph;
    for (size_t id = 1, end = owner_graph->nodes.count; id < end; id++) {
        const Node *node = owner_graph->nodes.items[id];
        const UnresolvedInputs *unresolved = node->pass_data;
        for (uint32_t i = 0; unresolved && i < node->operand_count; i++)
            if (unresolved->operands[i]->size && !unresolved->operands[i]->tensor_count)
                declare_free_input(fragment, unresolved->operands[i], arena);
        for (size_t i = 0;
             unresolved && i < unresolved->control_source_count && node->scope == owner_graph->root; i++)
            if (unresolved->control_sources[i]->size && !unresolved->control_sources[i]->tensor_count &&
                !unresolved->control_sources[i]->node_count)
                declare_free_input(fragment, unresolved->control_sources[i], arena);
    }
}

// An operator name that ONNX lacks is a typo, unless the graph already uses it or has an opset newer than
// Passbook knows.
static bool check_operator_name(const Graph *graph, const Op *op, Error *error) {
    Suggestion suggestion = {.input = op->name};
    if (op->opcode != OP_Unknown || !graph->root) return true;
    if (*domain_normalize(op->domain) || scope_get_opset(graph->root, "") > NEWEST_KNOWN_OPSET)
        return operator_name_check_spelling(graph, op->domain, op->name, error);
    EACH (node, graph->nodes)
        if (*node && string_equal((*node)->op->name, op->name) && !*domain_normalize((*node)->op->domain))
            return true;
    for (OpCode code = OP_Const; code < OP_COUNT; code++)
        if (!*schema_get_signature(code)->domain)
            suggestion_add_candidate(&suggestion, schema_get_signature(code)->name);
    suggestion_set_error(&suggestion, "operator", error);
    return fail_with_context(error, "\"op\" without a \"domain\"");
}

bool fragment_read(PassRun *run, const json_t *nodes, Fragment *fragment) {
    static const ScopeInfo empty_info;
    Error *error = run->error;
    Graph *owner_graph = graph_new(run->graph->arena, nullptr);
    Scope *root = scope_create(owner_graph, 0, nullptr, &empty_info);
    GraphDecoder decoder = graph_decoder_new(owner_graph, run->arena, error);
    *fragment = (Fragment){.owner_graph = owner_graph};
    if (!json_count_items(nodes)) return fail(error, ERROR_INVALID, "the list of nodes must not be empty");
    for (size_t i = 0; i < json_count_items(nodes); i++) {
        TRY(graph_decoder_read_node(&decoder, json_get_item(nodes, i), i, root));
        fragment->last = LAST(root->members);
        if (node_get_opcode(fragment->last) == OP_Data)
            return fail(error, ERROR_INVALID,
                        "node %zu has the operator Data, but an input cannot be written as a node", i);
    }
    arena_clear(decoder.json.scratch);
    declare_free_names(fragment, run->arena);
    node_create(root, 0, graph_get_known_op(owner_graph, OP_NetOutput), 0, FILE_SECTION_OUTPUT);
    TRY(scope_resolve_inputs(root, run->arena, error) && graph_verify(owner_graph, run->arena, error));
    EACH (node, owner_graph->nodes) {
        if (!*node) continue;
        (*node)->pass_data = nullptr;
        TRY(check_operator_name(run->graph, (*node)->op, error) || fail_at_node(*node, error));
    }
    Nodes sorted = scope_get_sorted_nodes(root, run->arena);
    EACH (node, sorted)
        if (node_get_opcode(*node) != OP_Data && *node != root->output)
            PUSH(run->arena, fragment->nodes, *node);
    return true;
}

static Name *choose_copy_name(Graph *graph, const Name *original, bool is_tensor, uint32_t id) {
    Name *name = graph_intern_name(graph, (Bytes){original->string, original->size});
    return name->size && (is_tensor ? name->tensor_count : name->node_count)
               ? graph_make_unique_name(graph, name->string, id)
               : name;
}

static void assign_copy_names(const InsertionPoint *insertion, const Node *original, Node *copy) {
    Graph *graph = copy->scope->graph;
    if (insertion->anchor)
        node_derive_names(copy, insertion->anchor);
    else
        node_set_name(copy, choose_copy_name(graph, original->name, false, copy->id));
    for (uint32_t i = 0; i < copy->output_count; i++)
        if (!insertion->anchor || !original->outputs[i].name->size)
            value_set_name(&copy->outputs[i],
                           choose_copy_name(graph, original->outputs[i].name, true, copy->id));
}

static void copy_body(const InsertionPoint *outer_insertion, Scope *body, Node *owner) {
    InsertionPoint insertion = *outer_insertion;
    insertion.scope = scope_create(outer_insertion->scope->graph, 0, owner, body->info);
    Nodes sorted = scope_get_sorted_nodes(body, insertion.arena);
    EACH (node, sorted) {
        if (!(*node)->outer) {
            fragment_copy_node(&insertion, *node);
            continue;
        }
        Value *outer = fragment_get_copy((*node)->outer->value);
        (*node)->outputs->pass_data = outer ? scope_ensure_capture(insertion.scope, outer) : nullptr;
    }
}

static void copy_edges(const Node *original, Node *copy) {
    uint32_t count = original->operand_count;
    while (count && original->inputs[count - 1].value &&
           !fragment_get_copy(original->inputs[count - 1].value))
        count--;
    node_set_operands(copy, nullptr, count);
    for (uint32_t i = 0; i < original->input_count; i++) {
        const Input *input = &original->inputs[i];
        if (input_is_control(input)) node_add_control_edge(input->value->node->pass_data, copy);
        if (i >= count) continue;
        input_set_value(&copy->inputs[i], input->value ? fragment_get_copy(input->value) : nullptr);
        input_set_info(&copy->inputs[i], input->info);
    }
}

void fragment_overwrite_node(const InsertionPoint *insertion, Node *original, Node *copy) {
    Graph *graph = copy->scope->graph;
    original->pass_data = copy;
    node_set_op(copy, graph_intern_op(graph, original->op->domain, original->op->name));
    node_set_attrs(copy, original->attrs);
    node_set_annotations(copy, attrs_merge(graph->arena, copy->annotations, original->annotations));
    if (original->passthrough_fields.size) node_set_passthrough_fields(copy, original->passthrough_fields);
    if (*copy->op->domain) {
        scope_import_domain(graph->root, copy->op->domain, 1);
        scope_import_domain(copy->scope, copy->op->domain, scope_get_opset(graph->root, copy->op->domain));
    }
    copy_edges(original, copy);
    while (copy->bodies) scope_remove(copy->bodies);
    for (Scope *body = original->bodies; body; body = body->next_body) copy_body(insertion, body, copy);
}

Node *fragment_copy_node(const InsertionPoint *insertion, Node *original) {
    Scope *scope = insertion->scope;
    Node *copy =
        node_create(scope, 0, graph_intern_op(scope->graph, original->op->domain, original->op->name),
                    original->output_count, insertion->order);
    assign_copy_names(insertion, original, copy);
    for (uint32_t i = 0; i < copy->output_count; i++) {
        value_set_info(&copy->outputs[i], original->outputs[i].info);
        original->outputs[i].pass_data = &copy->outputs[i];
    }
    if (scope->owner && attrs_find(scope->owner->annotations, ANNOTATION_PARTITION))
        node_set_annotation(copy, attr_from_int(scope->graph->arena, ANNOTATION_SCOPE_ID, scope->id));
    if (insertion->anchor) edit_log_add_origin(copy, insertion->anchor);
    fragment_overwrite_node(insertion, original, copy);
    PUSH(insertion->arena, *insertion->created_nodes, copy);
    return copy;
}
