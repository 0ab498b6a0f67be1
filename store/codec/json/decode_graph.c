#include "codec/json/decode_graph.h"

#include "ir/loops/loops.h"
#include "ir/unresolved_inputs.h"
#include "ir/verify.h"

#define COMMON_NODE_KEYS "name", "attrs", "marks", "after", PASSTHROUGH_KEYS

GraphDecoder graph_decoder_new(Graph *graph, Arena *scratch, Error *error) {
    return (GraphDecoder){
        .json = {.graph = graph, .scratch = arena_new_child(scratch), .from_store = false, .error = error},
        .link_arena = scratch,
        .node_names = hash_map_new(scratch),
        .depth = 0};
}

static Name *intern_name(const GraphDecoder *decoder, const char *string) {
    return graph_intern_name(decoder->json.graph, bytes_from_string(string ? string : ""));
}

bool graph_decoder_read_port(GraphDecoder *decoder, const json_t *port, const char *const *keys, Name **name,
                             ValueInfo *info) {
    const char *string = json_get_string(port);
    Error *error = decoder->json.error;
    if (json_is_object(port)) {
        TRY(json_check_keys(port, keys, error) && json_read_string_field(port, "name", &string, error));
        TRY(json_decode_value_info(&decoder->json, port, info) ||
            fail_with_context(error, "tensor \"%.200s\"", string ? string : ""));
    } else if (!string && !json_is_null(port)) {
        return fail(error, ERROR_INVALID, "a tensor must be a name or an object with a \"name\", not %s",
                    json_format_excerpt(port).text);
    }
    *name = intern_name(decoder, string);
    return true;
}

static bool read_unresolved_inputs(GraphDecoder *decoder, const json_t *object, const json_t *operands,
                                   Node *node) {
    json_t *after = nullptr, *entry;
    size_t i;
    TRY(json_read_array_field(object, "after", &after, decoder->json.error));
    UnresolvedInputs *unresolved = NEW(decoder->link_arena, UnresolvedInputs);
    *unresolved =
        (UnresolvedInputs){.operands = NEW_ARRAY(decoder->link_arena, Name *, json_array_size(operands)),
                           .control_sources = NEW_ARRAY(decoder->link_arena, Name *, json_array_size(after)),
                           .control_source_count = json_array_size(after)};
    node_set_unresolved_inputs(node, unresolved, json_array_size(operands));
    json_array_foreach(operands, i, entry) {
        ValueInfo info = {};
        TRY(graph_decoder_read_port(decoder, entry, STRINGS("name", VALUE_INFO_KEYS),
                                    &unresolved->operands[i], &info));
        if (json_is_object(entry)) node->inputs[i].info = CLONE(decoder->json.graph->arena, &info, 1);
    }
    json_array_foreach(after, i, entry) {
        if (!json_get_string(entry))
            return fail(decoder->json.error, ERROR_INVALID, "after[%zu] must be a node name, not %s", i,
                        json_format_excerpt(entry).text);
        unresolved->control_sources[i] = intern_name(decoder, json_get_string(entry));
    }
    return true;
}

static bool read_outputs(GraphDecoder *decoder, const json_t *outputs, Node *node) {
    if (!outputs) {
        if (!node->name->size)
            return fail(decoder->json.error, ERROR_INVALID, "a node requires \"name\" or \"outputs\"");
        node_set_output_count(node, 1);
        value_set_name(node->outputs, node->name);
        return true;
    }
    node_set_output_count(node, json_array_size(outputs));
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const json_t *port = json_array_get(outputs, i);
        ValueInfo *info = &node->outputs[i].info;
        Name *name;
        TRY(graph_decoder_read_port(decoder, port, STRINGS("name", "listed", VALUE_INFO_KEYS), &name, info));
        info->in_value_info = info->type != nullptr;
        TRY(json_read_bool_field(port, "listed", &info->in_value_info, decoder->json.error));
        value_set_name(&node->outputs[i], name);
    }
    return true;
}

static bool read_body(GraphDecoder *decoder, const json_t *object, Node *owner, const char *attribute_name,
                      size_t position) {
    Graph *graph = decoder->json.graph;
    ScopeInfo *info = NEW(graph->arena, ScopeInfo);
    *info = (ScopeInfo){.attribute_name = graph_intern_string(graph, bytes_from_string(attribute_name)),
                        .position = (int64_t)position};
    TRY(scope_check_nesting(++decoder->depth, decoder->json.error));
    bool was_in_kernel = decoder->json.in_kernel;
    decoder->json.in_kernel = node_get_opcode(owner) == PB_Kernel;
    bool is_valid = json_check_keys(object, STRINGS(BODY_KEYS), decoder->json.error) &&
                    graph_decoder_read_scope(decoder, object, scope_create(graph, 0, owner, info));
    decoder->json.in_kernel = was_in_kernel;
    decoder->depth--;
    return is_valid ||
           (decoder->depth < 3 && fail_with_context(decoder->json.error, "graph \"%.60s\"", attribute_name));
}

static bool read_bodies(GraphDecoder *decoder, const json_t *graphs, Node *owner) {
    if (graphs && !json_is_object(graphs))
        return fail(decoder->json.error, ERROR_INVALID,
                    "\"graphs\" must be an object that maps attribute names to graphs, not %s",
                    json_format_excerpt(graphs).text);
    for (const char **attribute_name = json_get_sorted_keys(decoder->json.scratch, graphs); *attribute_name;
         attribute_name++) {
        const json_t *value = json_object_get(graphs, *attribute_name);
        if (!json_is_array(value)) TRY(read_body(decoder, value, owner, *attribute_name, 0));
        for (size_t i = json_array_size(value); i--;)
            TRY(read_body(decoder, json_array_get(value, i), owner, *attribute_name, i + 1));
    }
    return true;
}

static bool read_common_fields(GraphDecoder *decoder, const json_t *object, Node *node) {
    const char *name = nullptr;
    TRY(json_read_string_field(object, "name", &name, decoder->json.error));
    node_set_name(node, intern_name(decoder, name));
    TRY(json_decode_attrs(&decoder->json, json_get_field(object, "attrs"), node_get_opcode(node),
                          &node->attrs));
    TRY(json_decode_attrs(&decoder->json, json_get_field(object, "marks"), OP_Unknown, &node->annotations));
    return json_decode_passthrough(&decoder->json, object, NODE_PASSTHROUGH, &node->passthrough_fields);
}

// ONNX allows duplicate node names, which an export flags with "shared_name". Any other duplicate is an
// error.
static bool check_unique_name(GraphDecoder *decoder, const json_t *object, Node *node) {
    bool is_shared = false;
    TRY(json_read_bool_field(object, "shared_name", &is_shared, decoder->json.error));
    const void *key[] = {node->scope, node->name};
    HashMapEntry *entry = hash_map_get_or_add(&decoder->node_names, HASH_KEY(key));
    if (entry->value && node->name->size && !is_shared)
        return fail(decoder->json.error, ERROR_INVALID, "the node name is defined twice in one graph");
    entry->value = node;
    return true;
}

// Interns an operator. In a kernel or fused graph, loop-level operators may omit their domain.
static const Op *intern_op(Scope *scope, const char *domain, const char *name) {
    bool is_loop_level =
        !*domain && scope_is_fused(scope) && opcode_find(PASSBOOK_DOMAIN, name) && !opcode_find("", name);
    return graph_intern_op(scope->graph, is_loop_level ? PASSBOOK_DOMAIN : domain, name);
}

// A tensor with "extents" but no "axes" inherits the axes of its kernel.
static void inherit_kernel_axes(Node *node) {
    const Attr *axes = scope_is_kernel(node->scope) ? attrs_find(node->scope->info->attrs, "axes") : nullptr;
    ValueInfo *info = node->output_count ? &node->outputs->info : nullptr;
    if (axes && info && attrs_find(info->attrs, "extents") && !attrs_find(info->attrs, "axes"))
        info->attrs = attrs_set(node->scope->graph->arena, info->attrs, *axes);
}

static bool read_node_fields(GraphDecoder *decoder, const json_t *object, Scope *scope) {
    Error *error = decoder->json.error;
    const char *op = "", *domain = "";
    json_t *inputs = nullptr, *outputs = nullptr;
    TRY(json_check_keys(
        object, STRINGS(COMMON_NODE_KEYS, "op", "domain", "inputs", "outputs", "graphs", "shared_name"),
        error));
    TRY(json_require_field(object, "op", error) && json_read_string_field(object, "op", &op, error) &&
        json_read_string_field(object, "domain", &domain, error));
    TRY(json_read_array_field(object, "inputs", &inputs, error) &&
        json_read_array_field(object, "outputs", &outputs, error));
    Node *node = node_create(scope, 0, intern_op(scope, domain, op), 0, FILE_SECTION_NODE);
    if (node_get_opcode(node) == OP_NetOutput)
        return fail(error, ERROR_INVALID,
                    "op \"NetOutput\" is not allowed in \"nodes\"; list the graph's outputs in \"outputs\"");
    TRY(read_common_fields(decoder, object, node) && check_unique_name(decoder, object, node));
    TRY(read_unresolved_inputs(decoder, object, inputs, node) && read_outputs(decoder, outputs, node));
    constant_canonicalize(node);
    inherit_kernel_axes(node);
    return read_bodies(decoder, json_get_field(object, "graphs"), node);
}

bool graph_decoder_read_node(GraphDecoder *decoder, const json_t *object, size_t index, Scope *scope) {
    cancellation_check();
    if (read_node_fields(decoder, object, scope)) return true;
    const char *name = json_get_string(json_get_field(object, "name"));
    if (decoder->depth > 3) return false; // more prefixes would truncate the message
    return name ? fail_with_context(decoder->json.error, "node \"%.200s\"", name)
                : fail_with_context(decoder->json.error, "nodes[%zu]", index);
}

bool graph_decoder_read_input(GraphDecoder *decoder, const json_t *port, size_t position, Scope *scope) {
    Name *name;
    ValueInfo info = {};
    int64_t index = (int64_t)position;
    const Literal *value;
    TRY(graph_decoder_read_port(decoder, port, STRINGS("name", "index", "default", "listed", VALUE_INFO_KEYS),
                                &name, &info));
    TRY(json_read_integer_field(port, "index", &index, decoder->json.error) &&
        json_read_bool_field(port, "listed", &info.in_value_info, decoder->json.error));
    Node *node = scope_add_input(scope, name, (size_t)index);
    node->outputs->info = info;
    inherit_kernel_axes(node);
    if (!json_get_field(port, "default")) return true;
    TRY(json_decode_literal(&decoder->json, json_get_field(port, "default"), &value) ||
        fail_with_context(decoder->json.error, "\"default\""));
    node_set_attr(node, attr_from_tensor(scope->graph->arena, "default", value));
    return true;
}

// Returns the default "outputs" of a kernel: its Output nodes, ordered by their "index" attribute.
static json_t *infer_kernel_outputs(const GraphDecoder *decoder, const Scope *kernel_body) {
    json_t *names = json_own(decoder->json.scratch, json_array());
    Nodes output_nodes = {};
    EACH (node, kernel_body->members)
        if (node_get_opcode(*node) == PB_Output && (*node)->output_count &&
            attrs_find((*node)->attrs, "index"))
            PUSH(decoder->json.scratch, output_nodes, *node);
    // The verifier reports an index that is out of range or duplicated.
    for (size_t i = 0; i < output_nodes.count; i++)
        json_append_item(names, json_string(output_nodes.items[i]->outputs->name->string));
    EACH (node, output_nodes) {
        size_t index = (size_t)attrs_get_int((*node)->attrs, "index", -1);
        if (index < output_nodes.count)
            json_array_set_new(names, index, json_string((*node)->outputs->name->string));
    }
    return names;
}

static bool read_net_output(GraphDecoder *decoder, const json_t *object, Scope *scope) {
    Error *error = decoder->json.error;
    json_t *outputs = scope_is_kernel(scope) ? infer_kernel_outputs(decoder, scope) : nullptr;
    const json_t *fields = json_get_field(object, "output_node");
    TRY((outputs || json_require_field(object, "outputs", error)) &&
        json_read_array_field(object, "outputs", &outputs, error));
    TRY(!fields || json_check_keys(fields, STRINGS(COMMON_NODE_KEYS), error));
    Node *node =
        node_create(scope, 0, graph_get_known_op(scope->graph, OP_NetOutput), 0, FILE_SECTION_OUTPUT);
    return read_common_fields(decoder, fields, node) &&
           read_unresolved_inputs(decoder, fields, outputs, node);
}

bool graph_decoder_read_scope(GraphDecoder *decoder, const json_t *object, Scope *scope) {
    Error *error = decoder->json.error;
    ScopeInfo *info = (ScopeInfo *)scope->info;
    json_t *inputs = nullptr, *nodes = nullptr, *entry;
    size_t i;
    TRY(json_decode_scope_info(&decoder->json, object, scope_is_function(scope), info));
    // ONNX requires a name for every graph.
    if (!json_get_field(object, "name") && !scope_is_function(scope))
        info->name = scope->owner ? info->attribute_name : "main";
    TRY(json_read_array_field(object, "inputs", &inputs, error) &&
        json_read_array_field(object, "nodes", &nodes, error));
    json_array_foreach(inputs, i, entry)
        TRY(graph_decoder_read_input(decoder, entry, i, scope) || fail_with_context(error, "inputs[%zu]", i));
    json_array_foreach(nodes, i, entry) TRY(graph_decoder_read_node(decoder, entry, i, scope));
    return read_net_output(decoder, object, scope);
}
