// The handler of `outline`: the structure of a version, with ids and without weights, from which the browser
// page draws it. Linear in the size of the graph.
#include "analysis/analysis.h"
#include "api/routes.h"
#include "codec/json/encode.h"
#include "ir/order.h"

static constexpr int MAX_OUTLINE_NODE_COUNT = 1000000;

// Exporters declare few types, so the analysis infers the others. They are printed from the abstract values,
// since abstract_value_to_type would make the cached graph grow with every request.
static void print_tensor_type(Buffer *string, const Value *value) {
    const Type *stored = value->info.type;
    const AbstractValue *inferred = abstract_value_get(value);
    if ((stored && stored->rank >= 0) || inferred->kind != TYPE_TENSOR || !inferred->dtype ||
        inferred->rank < 0) {
        if (stored) type_print(string, stored);
        return;
    }
    buffer_append_string(string, dtype_get_name(inferred->dtype));
    buffer_append_char(string, '[');
    for (int i = 0; i < inferred->rank; i++) {
        if (i) buffer_append_char(string, ',');
        if (inferred->dims[i]->has_anonymous_symbol)
            buffer_append_char(string, '?');
        else
            sym_print(string, inferred->dims[i]);
    }
    buffer_append_char(string, ']');
}

static void write_edges(Buffer *out, const Node *node) {
    json_write_open_field(out, "inputs", '[');
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        json_write_open(out, '[');
        if (input->value) {
            json_write_integer(out, input->value->node->id);
            json_write_integer(out, input->value->port);
        }
        if (input->capture) json_write_integer(out, input->capture->id);
        json_write_close(out, ']');
    }
    json_write_close(out, ']');
}

static void write_node(const JsonEncoder *encoder, const Node *node, Buffer *type) {
    Buffer *out = encoder->out;
    const Scope *callee = node_get_callee(node);
    json_write_open(out, '{');
    json_write_integer_field(out, "id", node->id);
    json_write_string_field(out, "name", node->name->string);
    json_write_string_field(out, "op", node->op->name);
    if (callee) json_write_integer_field(out, "calls", callee->id);
    json_encode_attrs_field(encoder, "attrs", node->attrs);
    json_encode_attrs_field(encoder, "marks", node->annotations);
    write_edges(out, node);
    json_write_open_field(out, "outputs", '[');
    for (uint32_t i = 0; i < node->output_count; i++) {
        const Value *value = &node->outputs[i];
        type->size = 0;
        print_tensor_type(type, value);
        json_write_open(out, '{');
        json_write_string_field(out, "name", value->name->string);
        json_write_optional_field(out, "type", buffer_get_string(type));
        json_encode_attrs_field(encoder, "attrs", value->info.attrs);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
    json_write_close(out, '}');
}

static void write_scope(const JsonEncoder *encoder, Scope *scope, Buffer *type) {
    Buffer *out = encoder->out;
    Nodes sorted = scope_get_sorted_nodes(scope, encoder->scratch);
    json_write_open(out, '{');
    json_write_integer_field(out, "id", scope->id);
    json_write_optional_field(out, "name", scope->info->name);
    if (scope->owner) json_write_integer_field(out, "owner", scope->owner->id);
    json_write_optional_field(out, "slot", scope->info->attribute_name);
    json_encode_attrs_field(encoder, "attrs", scope->info->attrs);
    json_write_open_field(out, "nodes", '[');
    EACH (node, sorted) write_node(encoder, *node, type);
    json_write_close(out, ']');
    json_write_close(out, '}');
    arena_clear(encoder->scratch);
}

bool api_handle_outline(HandlerContext *handler) {
    GraphHead head;
    int64_t version;
    Lease *lease;
    TRY(handler_find_graph(handler, handler->name, &head) &&
        handler_read_query_version(handler, &head, "version", head.version, &version));
    TRY(lease_acquire_version(handler->session, &head, version, &lease, handler->error));
    Graph *graph = lease->graph;
    if (graph->node_count > MAX_OUTLINE_NODE_COUNT)
        return fail(handler->error, ERROR_UNPROCESSABLE,
                    "version %lld has %zu nodes, and an outline is limited to %d; the pass `extract` selects "
                    "a subgraph",
                    (long long)version, graph->node_count, MAX_OUTLINE_NODE_COUNT);
    analysis_infer_scope(analysis_begin(graph, handler->arena), graph->root);
    JsonEncoder encoder = {.out = handler->out,
                           .weights = &graph->weights,
                           .scratch = arena_new_child(handler->arena),
                           .payloads = nullptr};
    Buffer *type = buffer_new(handler->arena);
    Scopes scopes = graph_list_scopes(graph, handler->arena);
    json_write_string_field(handler->out, "graph", handler->name);
    json_write_integer_field(handler->out, "version", version);
    json_write_open_field(handler->out, "scopes", '[');
    EACH (scope, scopes) write_scope(&encoder, *scope, type);
    json_write_close(handler->out, ']');
    lease_release(lease);
    return true;
}
