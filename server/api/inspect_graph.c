// The handlers that describe one version or one node.
#include "analysis/totals.h"
#include "api/preconditions.h"
#include "api/routes.h"
#include "codec/json/encode.h"
#include "formats/diff/diff.h"
#include "formats/export.h"
#include "ir/order.h"

#include <inttypes.h>

static void open_tensor_object(const JsonEncoder *encoder, const char *name, const ValueInfo *info) {
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "name", name);
    if (info) json_encode_value_info_fields(encoder, info);
}

static void write_interface(const JsonEncoder *encoder, Scope *root) {
    Nodes inputs = scope_list_inputs(root, encoder->scratch);
    json_write_open_field(encoder->out, "inputs", '[');
    EACH (input, inputs) {
        open_tensor_object(encoder, (*input)->outputs->name->string, &(*input)->outputs->info);
        if (attrs_find((*input)->attrs, "default")) json_write_bool_field(encoder->out, "has_default", true);
        json_write_close(encoder->out, '}');
    }
    json_write_close(encoder->out, ']');
    json_write_open_field(encoder->out, "outputs", '[');
    for (uint32_t i = 0; i < root->output->operand_count; i++) {
        const Input *port = &root->output->inputs[i];
        open_tensor_object(encoder, port->value->name->string, port->info ? port->info : &port->value->info);
        json_write_close(encoder->out, '}');
    }
    json_write_close(encoder->out, ']');
}

bool api_handle_summary(HandlerContext *handler) {
    GraphHead head;
    int64_t version;
    Lease *lease;
    Export export;
    TRY(handler_find_graph(handler, handler->name, &head) &&
        handler_read_query_version(handler, &head, "version", head.version, &version));
    // The ETag of the head would not validate what a client read from an earlier version.
    TRY(version != head.version ||
        preconditions_check_read(handler, preconditions_get_graph_etag(handler, &head)));
    TRY(lease_acquire_version(handler->session, &head, version, &lease, handler->error));
    Graph *graph = lease->graph;
    TRY(export_graph(graph, (ExportOptions){.format = "json"}, handler->arena, &export, handler->error));
    json_write_string_field(handler->out, "graph", handler->name);
    json_write_integer_field(handler->out, "head", head.version);
    listing_write_version(handler->session, &head, version, handler->out);
    json_write_string_field(handler->out, "content_hash", digest_to_hex(&export.digest).string);
    json_write_integer_field(handler->out, "opset", scope_get_opset(graph->root, ""));
    write_interface(
        &(JsonEncoder){
            .out = handler->out, .weights = &graph->weights, .scratch = handler->arena, .payloads = nullptr},
        graph->root);
    totals_write_json(graph, handler->out, handler->arena);
    lease_release(lease);
    return true;
}

static void write_node(const JsonEncoder *encoder, const NodeRecord *node) {
    Buffer *out = encoder->out;
    json_write_integer_field(out, "id", node->id);
    json_write_integer_field(out, "scope", node->scope);
    json_write_string_field(out, "name", node->name->string);
    json_write_string_field(out, "op", node->op->name);
    json_write_string_field(out, "domain", node->op->domain);
    json_write_key(out, "attrs");
    json_encode_attrs(encoder, node->attrs);
    json_encode_attrs_field(encoder, "marks", node->annotations);
    passthrough_write_json(out, node->passthrough_fields, NODE_PASSTHROUGH, encoder->scratch);
    json_write_open_field(out, "inputs", '[');
    for (const InputRecord *input = node->inputs; input < node->inputs + node->input_count; input++) {
        open_tensor_object(encoder, input->label, input->info);
        if (input->source) {
            json_write_integer_field(out, "node", input->source);
            json_write_integer_field(out, "port", input->port);
        }
        if (input->capture) json_write_integer_field(out, "capture", input->capture);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
    json_write_open_field(out, "outputs", '[');
    for (uint32_t i = 0; i < node->output_count; i++) {
        open_tensor_object(encoder, node->outputs[i].name->string, &node->outputs[i].info);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
}

static bool write_edited_fields(HandlerContext *handler, const BlameEntry *entry, int64_t id,
                                Graph *owner_graph) {
    NodeRecord *before, *after;
    TRY(db_read_node(handler->session, &entry->owner, entry->version - 1, (uint32_t)id, owner_graph, &before,
                     handler->error) &&
        db_read_node(handler->session, &entry->owner, entry->version, (uint32_t)id, owner_graph, &after,
                     handler->error));
    // gc may have removed the weights of a deleted graph.
    Weights *weights = entry->owner.is_deleted ? nullptr : &owner_graph->weights;
    if (before && after)
        diff_write_differences(handler->out, "fields",
                               diff_compare_nodes(handler->arena, weights, before, after));
    return true;
}

static bool write_changes(HandlerContext *handler, const GraphHead *head, int64_t id, Graph *owner_graph) {
    BlameEntries entries = db_get_blame(handler->session, head, id);
    json_write_open_field(handler->out, "changes", '[');
    EACH (entry, entries) {
        json_write_open(handler->out, '{');
        json_write_members(handler->out, entry->json);
        TRY(!entry->is_edit || write_edited_fields(handler, entry, id, owner_graph));
        json_write_close(handler->out, '}');
    }
    json_write_close(handler->out, ']');
    return true;
}

static bool describe_node(HandlerContext *handler, const GraphHead *head, int64_t version, int64_t id) {
    NodeRecord *node = nullptr;
    int64_t last_version = db_find_last_version_with_node(handler->session, head, version, id);
    Graph *owner_graph = lease_acquire_empty(handler->session)->graph;
    TRY(!last_version ||
        db_read_node(handler->session, head, last_version, (uint32_t)id, owner_graph, &node, handler->error));
    if (!node)
        return fail(handler->error, ERROR_NOT_FOUND,
                    "up to version %" PRId64 ", the graph \"%s\" has had no node %" PRId64, version,
                    head->name, id);
    json_write_string_field(handler->out, "graph", handler->name);
    json_write_integer_field(handler->out, "version", last_version);
    json_write_bool_field(handler->out, "live", last_version == version);
    json_write_string_field(handler->out, "label", record_get_label(node));
    write_node(&(JsonEncoder){.out = handler->out,
                              .weights = &owner_graph->weights,
                              .scratch = handler->arena,
                              .payloads = nullptr},
               node);
    listing_write_node_relations(handler->session, head, last_version, id, handler->out);
    return write_changes(handler, head, id, owner_graph);
}

bool api_handle_node(HandlerContext *handler) {
    GraphHead head;
    int64_t id, version;
    return handler_read_path_id(handler, &id) && handler_find_graph(handler, handler->name, &head) &&
           handler_read_query_version(handler, &head, "version", head.version, &version) &&
           describe_node(handler, &head, version, id);
}

bool api_handle_blame(HandlerContext *handler) {
    GraphHead head;
    int64_t id, version;
    const char *name = handler_get_query_string(handler, "node", "");
    if (!*name)
        return fail(handler->error, ERROR_INVALID,
                    "the query parameter \"node\" must be a node's name or id");
    TRY(handler_find_graph(handler, handler->name, &head) &&
        handler_read_query_version(handler, &head, "version", head.version, &version));
    NodeIds ids = db_find_nodes_by_name(handler->session, &head, version, name);
    if (ids.count > 1)
        return fail(handler->error, ERROR_UNPROCESSABLE,
                    "%zu nodes are called \"%.200s\"; give an id, such as #%" PRId64 " or #%" PRId64,
                    ids.count, name, ids.items[0], ids.items[1]);
    if (ids.count) return describe_node(handler, &head, version, ids.items[0]);
    if (string_parse_integer(name + (*name == '#'), &id)) return describe_node(handler, &head, version, id);
    return fail(handler->error, ERROR_NOT_FOUND,
                "up to version %" PRId64 ", the graph \"%s\" has had no node or tensor \"%.200s\"", version,
                head.name, name);
}
