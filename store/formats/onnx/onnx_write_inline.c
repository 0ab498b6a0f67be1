// Writes a partition, fused graph or kernel that cannot be a function as nodes of the enclosing graph.
//
// The exported graph is shared and must not change, so the new names of inlined tensors are kept in
// OnnxWriter.value_names.
#include "codec/json/passthrough.h"
#include "codec/protobuf/wire_read.h"
#include "formats/onnx/onnx_writer.h"
#include "ir/loops/loops.h"
#include "ir/order.h"

static const struct {
    OpCode opcode;
    const char *key;
} group_keys[] = {{OP_PartitionedCall, PASSBOOK_DOMAIN ".partition"},
                  {PB_FusedGraph, PASSBOOK_DOMAIN ".fused_graph"},
                  {PB_Kernel, PASSBOOK_DOMAIN ".kernel"}};

bool onnx_is_inlined(const OnnxWriter *writer, const Node *node) {
    return writer->has_inlined_bodies && node_is_wrapper(node) && writer->is_inlined[node->bodies->id];
}

// A decomposed kernel is a scope of another graph, whose `pass_data` is the kernel if that is inlined.
static const Node *get_scope_owner(const OnnxWriter *writer, const Scope *scope) {
    return scope->graph == writer->graph ? scope->owner : scope->pass_data;
}

// Returns the innermost inlined wrapper around `scope` in the same function or model, or nullptr.
static const Node *find_inlined_wrapper(const OnnxWriter *writer, const Scope *scope) {
    const Node *owner = get_scope_owner(writer, scope);
    while (owner && !node_is_wrapper(owner)) owner = owner->scope->owner;
    return owner && onnx_is_inlined(writer, owner) ? owner : nullptr;
}

const Name *onnx_make_unique_name(OnnxWriter *writer, const char *prefix, const char *name) {
    const char *stem = arena_printf(writer->scratch, "%s/%s", prefix, name), *candidate = stem;
    while (graph_find_name(writer->graph, candidate) ||
           hash_map_get(&writer->introduced_names, bytes_from_string(candidate)))
        candidate = arena_printf(writer->scratch, "%s_%zu", stem, ++writer->name_suffix);
    Name *unique = NEW(writer->scratch, Name);
    *unique = (Name){.string = candidate, .size = (uint32_t)strlen(candidate)};
    hash_map_get_or_add(&writer->introduced_names, bytes_from_string(candidate))->value = unique;
    return unique;
}

static void set_value_name(OnnxWriter *writer, const Value *value, const Name *name) {
    HashMapEntry *entry = hash_map_get_or_add(&writer->value_names, HASH_KEY(value));
    if (entry->value) return;
    entry->value = (void *)name;
    if (name != value->name)
        hash_map_get_or_add(&writer->introduced_names, bytes_from_string(name->string))->value = (void *)name;
}

// A subgraph keeps its names, on which operators such as BeamSearch depend, unless one would shadow a name
// that inlining introduces.
static bool can_name_collide(const OnnxWriter *writer, const Value *value) {
    if (value->node->scope->graph != writer->graph) return true;
    if (onnx_get_inlined_owner(writer, value->node)) return value->name->tensor_count > 1;
    return hash_map_get(&writer->introduced_names, bytes_from_string(value->name->string));
}

const Name *onnx_get_value_name(OnnxWriter *writer, const Value *value) {
    if (!writer->has_inlined_bodies || !value->name->size) return value->name;
    const Name *name = hash_map_get(&writer->value_names, HASH_KEY(value));
    if (name) return name;
    const Node *node = value->node, *wrapper = find_inlined_wrapper(writer, node->scope);
    if (!wrapper) return value->name;
    if (node->outer)
        name = onnx_get_value_name(writer, node->outer->value);
    else if (can_name_collide(writer, value))
        name = onnx_make_unique_name(writer, node_get_label(wrapper), value->name->string);
    else
        name = value->name;
    set_value_name(writer, value, name);
    return name;
}

const char *onnx_get_node_name(OnnxWriter *writer, const Node *node) {
    bool is_unique = !node->name->size || (node->scope->graph == writer->graph && node->name->node_count < 2);
    const Node *wrapper = is_unique ? nullptr : onnx_get_inlined_owner(writer, node);
    return (wrapper ? onnx_make_unique_name(writer, node_get_label(wrapper), node->name->string) : node->name)
        ->string;
}

// The inputs of `body` take the names of the wrapper's operands, and its results those of the wrapper's
// outputs.
static void bind_ports(OnnxWriter *writer, const Node *wrapper, Scope *body) {
    Nodes inputs = scope_list_inputs(body, writer->scratch);
    EACH (input, inputs) {
        const Value *operand = node_get_operand(wrapper, (size_t)attrs_get_int((*input)->attrs, "index", 0));
        if (operand) set_value_name(writer, (*input)->outputs, onnx_get_value_name(writer, operand));
    }
    for (uint32_t i = 0; i < wrapper->output_count; i++) {
        const Value *result = node_get_operand(body->output, i);
        if (wrapper->outputs[i].name->size && !result->node->outer)
            set_value_name(writer, result, onnx_get_value_name(writer, &wrapper->outputs[i]));
    }
}

static void append_expanded_nodes(OnnxWriter *writer, Nodes nodes, Nodes *expanded);

static void append_body(OnnxWriter *writer, Node *wrapper, Nodes *expanded) {
    Scope *body = wrapper->bodies;
    if (scope_is_kernel(body)) {
        writer->has_failed =
            writer->has_failed || !onnx_decompose_kernel(writer, wrapper, &body, writer->error);
        if (writer->has_failed) return;
        body->pass_data = wrapper;
    }
    bind_ports(writer, wrapper, body);
    Nodes sorted = scope_get_sorted_nodes(body, writer->scratch), members = {};
    EACH (node, sorted)
        if (node_get_opcode(*node) != OP_Data) PUSH(writer->scratch, members, *node);
    append_expanded_nodes(writer, members, expanded);
}

static void append_expanded_nodes(OnnxWriter *writer, Nodes nodes, Nodes *expanded) {
    EACH (node, nodes) {
        if (onnx_is_inlined(writer, *node)) append_body(writer, *node, expanded);
        PUSH(writer->scratch, *expanded, *node);
    }
}

Nodes onnx_expand_inlined_bodies(OnnxWriter *writer, Nodes nodes) {
    if (!writer->has_inlined_bodies) return nodes;
    Nodes expanded = {};
    append_expanded_nodes(writer, nodes, &expanded);
    return expanded;
}

const Node *onnx_get_inlined_owner(const OnnxWriter *writer, const Node *node) {
    const Node *owner = writer->has_inlined_bodies ? get_scope_owner(writer, node->scope) : nullptr;
    return owner && onnx_is_inlined(writer, owner) ? owner : nullptr;
}

static bool is_group_entry(Bytes entry) {
    Bytes key, value;
    MATCH(passthrough_parse_entry(entry, &key, &value));
    for (size_t i = 0; i < COUNT_OF(group_keys); i++)
        if (bytes_equal(key, bytes_from_string(group_keys[i].key))) return true;
    return false;
}

// A node that was submitted from an earlier export has group entries already.
static void write_passthrough_without_groups(OnnxWriter *writer, Bytes passthrough_fields) {
    Error ignored;
    WireReader wire = wire_open_bytes(passthrough_fields, &ignored);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) {
        if (field.tag != BYTES_FIELD(NODE_METADATA)) {
            wire_copy_field(&wire, &field, writer->buffer);
            continue;
        }
        Bytes entry = wire_read_bytes(&wire, &field);
        if (!is_group_entry(entry)) wire_write_bytes(writer->buffer, NODE_METADATA, entry);
    }
}

void onnx_write_node_metadata(OnnxWriter *writer, const Node *node) {
    const Node *innermost = onnx_get_inlined_owner(writer, node);
    if (!innermost) {
        buffer_append(writer->buffer, node->passthrough_fields.data, node->passthrough_fields.size);
        return;
    }
    if (node->passthrough_fields.size) write_passthrough_without_groups(writer, node->passthrough_fields);
    for (size_t i = 0; i < COUNT_OF(group_keys); i++) {
        const Node *wrapper = innermost;
        while (wrapper && node_get_opcode(wrapper) != group_keys[i].opcode)
            wrapper = onnx_get_inlined_owner(writer, wrapper);
        if (wrapper)
            passthrough_write_entry(writer->buffer, NODE_METADATA, bytes_from_string(group_keys[i].key),
                                    bytes_from_string(node_get_label(wrapper)));
    }
}
