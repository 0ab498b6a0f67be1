#include "codec/json/encode.h"
#include "formats/json/json_graph.h"

#include "ir/constant.h"
#include "ir/order.h"
#include "ir/record.h"

static void open_port(const JsonEncoder *encoder, const Name *name, const ValueInfo *info) {
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "name", name->string);
    json_encode_value_info_fields(encoder, info);
}

static void write_operands(const JsonEncoder *encoder, const char *key, const Node *node) {
    json_write_open_field(encoder->out, key, '[');
    for (const Input *input = node->inputs; input && input < node->inputs + node->operand_count; input++) {
        const Name *name = input->value ? input->value->name : node->scope->graph->empty_name;
        if (!input->info) {
            json_write_string(encoder->out, name->string);
            continue;
        }
        open_port(encoder, name, input->info);
        json_write_close(encoder->out, '}');
    }
    json_write_close(encoder->out, ']');
}

// Returns whether the info of `value` differs from what the decoder would infer.
static bool needs_value_info(const JsonEncoder *encoder, const Value *value) {
    ValueInfo implied = {.type = node_get_opcode(value->node) == OP_Const
                                     ? constant_get_type(encoder->scratch, value->node)
                                     : nullptr};
    return !value_info_equal(&value->info, &implied);
}

static void write_listed_field(Buffer *out, const ValueInfo *info, bool default_value) {
    if (info->in_value_info != default_value) json_write_bool_field(out, "listed", info->in_value_info);
}

static void write_outputs(const JsonEncoder *encoder, const Node *node) {
    if (node->output_count == 1 && node->name->size && node->outputs->name == node->name &&
        !needs_value_info(encoder, node->outputs))
        return;
    json_write_open_field(encoder->out, "outputs", '[');
    for (const Value *value = node->outputs; value && value < node->outputs + node->output_count; value++) {
        if (!needs_value_info(encoder, value)) {
            json_write_string(encoder->out, value->name->string);
            continue;
        }
        open_port(encoder, value->name, &value->info);
        write_listed_field(encoder->out, &value->info, value->info.type != nullptr);
        json_write_close(encoder->out, '}');
    }
    json_write_close(encoder->out, ']');
}

static void write_control_edges(Buffer *out, const Node *node) {
    bool has_control_edges = false;
    for (uint32_t i = node->operand_count; i < node->input_count; i++) {
        if (!input_is_control(&node->inputs[i])) continue;
        if (!has_control_edges) json_write_open_field(out, "after", '[');
        has_control_edges = true;
        const Node *predecessor = node->inputs[i].value->node;
        bool by_output = predecessor->name->node_count > 1 && predecessor->output_count &&
                         predecessor->outputs->name->size;
        json_write_string(out, by_output ? predecessor->outputs->name->string : node_get_label(predecessor));
    }
    if (has_control_edges) json_write_close(out, ']');
}

static void write_common_fields(const JsonEncoder *encoder, const Node *node) {
    json_encode_attrs_field(encoder, "attrs", node->attrs);
    json_encode_attrs_field(encoder, "marks", node->annotations);
    write_control_edges(encoder->out, node);
    passthrough_write_json(encoder->out, node->passthrough_fields, NODE_PASSTHROUGH, encoder->scratch);
}

static void write_bodies(const JsonEncoder *encoder, const Node *node, int indent) {
    json_write_open_field(encoder->out, "graphs", '{');
    for (Scope *body = node->bodies; body;) {
        const ScopeInfo *first = body->info;
        json_write_key(encoder->out, first->attribute_name);
        if (first->position) json_write_open(encoder->out, '[');
        for (; body && string_equal(body->info->attribute_name, first->attribute_name);
             body = body->next_body) {
            json_graph_write_scope(encoder, body, indent + 1);
            json_write_close(encoder->out, '}');
        }
        if (first->position) json_write_close(encoder->out, ']');
    }
    json_write_close(encoder->out, '}');
}

// Adds `name` to `seen`, and returns whether it was there already.
static bool test_and_add_name(HashMap *seen, const Name *name) {
    MATCH(name->size && name->node_count > 1);
    HashMapEntry *entry = hash_map_get_or_add(seen, HASH_KEY(name));
    bool was_seen = entry->value;
    entry->value = entry;
    return was_seen;
}

static void write_node(const JsonEncoder *encoder, const Node *node, HashMap *seen, int indent) {
    cancellation_check();
    Buffer *out = encoder->out;
    json_write_newline(out, indent);
    json_write_open(out, '{');
    json_write_optional_field(out, "name", node->name->string);
    if (test_and_add_name(seen, node->name)) json_write_bool_field(out, "shared_name", true);
    json_write_string_field(out, "op", node->op->name);
    json_write_optional_field(out, "domain", node->op->domain);
    if (node->operand_count) write_operands(encoder, "inputs", node);
    write_outputs(encoder, node);
    write_common_fields(encoder, node);
    if (node->bodies) write_bodies(encoder, node, indent);
    json_write_close(out, '}');
}

// Returns whether an entry of "inputs" can represent `node`. Other inputs are written as Data nodes.
static bool is_plain_input(const Node *node) {
    return node_get_opcode(node) == OP_Data && node->name == node->outputs->name && !node->annotations &&
           !node->passthrough_fields.size && !node->input_count &&
           attrs_count(node->attrs) == 1u + (attrs_get_tensor(node->attrs, "default") != nullptr);
}

static void write_inputs(const JsonEncoder *encoder, Scope *scope, int indent) {
    Nodes inputs = scope_list_inputs(scope, encoder->scratch);
    int64_t position = 0;
    json_write_open_field(encoder->out, "inputs", '[');
    EACH (input, inputs) {
        const Node *node = *input;
        if (!is_plain_input(node)) continue;
        json_write_newline(encoder->out, indent);
        open_port(encoder, node->name, &node->outputs->info);
        write_listed_field(encoder->out, &node->outputs->info, false);
        EACH (attr, *node->attrs) {
            if (attr->kind == ATTR_INT && attr->ints[0] == position) continue;
            json_write_key(encoder->out, attr->name);
            json_encode_attr_value(encoder, attr);
        }
        position++;
        json_write_close(encoder->out, '}');
    }
    json_write_close(encoder->out, ']');
}

static void write_net_output(const JsonEncoder *encoder, const Node *node) {
    write_operands(encoder, "outputs", node);
    if (!node->name->size && !node->attrs && !node->annotations && !node->passthrough_fields.size &&
        node->input_count == node->operand_count)
        return;
    json_write_open_field(encoder->out, "output_node", '{');
    json_write_optional_field(encoder->out, "name", node->name->string);
    write_common_fields(encoder, node);
    json_write_close(encoder->out, '}');
}

void json_graph_write_scope(const JsonEncoder *encoder, Scope *scope, int indent) {
    Buffer *out = encoder->out;
    json_write_open(out, '{');
    json_encode_scope_fields(encoder, scope->info, scope_is_function(scope));
    json_write_newline(out, indent);
    write_inputs(encoder, scope, indent + 1);
    json_write_newline(out, indent);
    json_write_open_field(out, "nodes", '[');
    Nodes sorted = scope_list_in_file_order(scope, encoder->scratch);
    HashMap seen = hash_map_new(encoder->scratch);
    EACH (node, sorted)
        if (*node != scope->output && !is_plain_input(*node)) write_node(encoder, *node, &seen, indent + 1);
    json_write_close(out, ']');
    json_write_newline(out, indent);
    write_net_output(encoder, scope->output);
}

void json_graph_write(Graph *graph, Rope *out) {
    JsonEncoder encoder = {
        .out = out->buffer, .weights = &graph->weights, .scratch = out->arena, .payloads = out};
    json_graph_write_scope(&encoder, graph->root, 1);
    Scopes functions = graph_list_functions(graph, out->arena);
    if (functions.count) {
        json_write_newline(out->buffer, 1);
        json_write_open_field(out->buffer, "functions", '[');
        EACH (function, functions) {
            json_write_newline(out->buffer, 2);
            json_graph_write_scope(&encoder, *function, 3);
            json_write_close(out->buffer, '}');
        }
        json_write_close(out->buffer, ']');
    }
    json_write_close(out->buffer, '}');
    buffer_append_char(out->buffer, '\n');
}
