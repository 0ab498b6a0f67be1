// Converts the inputs, initializers, outputs and value_info of a GraphProto to nodes and value infos.
#include "codec/protobuf/wire_write.h"

#include "formats/onnx/onnx_reader.h"
#include "ir/names.h"
#include "ir/order.h"
#include "ir/record.h"
#include "ir/unresolved_inputs.h"

// An initializer that is also an input is a default that callers may override, except before IR 4, when
// every initializer had to be an input.
static void add_initializer(OnnxReader *reader, Scope *scope, Attr attr, HashMap *inputs) {
    Graph *graph = reader->graph;
    Name *name = graph_intern_name(graph, bytes_from_string(attr.name));
    HashMapEntry *entry = inputs->count ? hash_map_get_or_add(inputs, HASH_KEY(name)) : nullptr;
    Node *node = entry ? entry->value : nullptr;
    if (entry) entry->value = nullptr;
    if (node && graph->root->info->ir_version >= 4) {
        attr.name = "default";
        node_set_attr(node, attr);
        return;
    }
    if (node) {
        node_set_annotation(
            node, attr_from_int(graph->arena, ANNOTATION_INPUT, attrs_get_int(node->attrs, "index", 0)));
        node_set_op(node, graph_get_known_op(graph, OP_Const));
    } else {
        node = node_create(scope, 0, graph_get_known_op(graph, OP_Const), 1, FILE_SECTION_INITIALIZER);
        node_set_name(node, name);
        value_set_name(node->outputs, name);
    }
    attr.name = "value";
    node_set_attrs(node, attrs_set(graph->arena, nullptr, attr));
}

static void add_inputs(OnnxReader *reader, const ScopeParts *parts) {
    HashMap inputs = hash_map_new(reader->scratch);
    EACH (input, parts->inputs) {
        Node *node = scope_add_input(parts->scope, input->name, (size_t)(input - parts->inputs.items));
        node->outputs->info = input->info;
        hash_map_get_or_add(&inputs, HASH_KEY(input->name))->value = node;
    }
    EACH (initializer, parts->initializers) add_initializer(reader, parts->scope, *initializer, &inputs);
}

static void add_outputs(OnnxReader *reader, const ScopeParts *parts) {
    Graph *graph = reader->graph;
    Node *node =
        node_create(parts->scope, 0, graph_get_known_op(graph, OP_NetOutput), 0, FILE_SECTION_OUTPUT);
    UnresolvedInputs *unresolved = NEW(reader->scratch, UnresolvedInputs);
    unresolved->operands = NEW_ARRAY(reader->scratch, Name *, parts->outputs.count);
    node_set_unresolved_inputs(node, unresolved, parts->outputs.count);
    for (size_t i = 0; i < parts->outputs.count; i++) {
        const Declaration *output = &parts->outputs.items[i];
        unresolved->operands[i] = output->name;
        if (!scope_is_function(parts->scope)) node->inputs[i].info = CLONE(graph->arena, &output->info, 1);
    }
}

// Applies one value_info entry. Returns false if it names no tensor, is a duplicate or contradicts a graph
// input.
static bool apply_value_info(const ScopeParts *parts, const Declaration *declaration) {
    Value *value = declaration->name->bound;
    MATCH(value && !value->info.in_value_info);
    bool is_input =
        node_get_opcode(value->node) == OP_Data || attrs_find(value->node->annotations, ANNOTATION_INPUT);
    if (is_input && !scope_is_function(parts->scope))
        MATCH(value_info_equal(&value->info, &declaration->info));
    value->info = declaration->info;
    value->info.in_value_info = true;
    return true;
}

// Entries that cannot be applied are kept as passthrough fields.
static void apply_value_infos(OnnxReader *reader, const ScopeParts *parts) {
    uint32_t number = scope_is_function(parts->scope) ? FUNCTION_VALUE_INFO : GRAPH_VALUE_INFO;
    buffer_append(reader->passthrough, parts->info->passthrough_fields.data,
                  parts->info->passthrough_fields.size);
    EACH (declaration, parts->value_infos)
        if (!apply_value_info(parts, declaration))
            wire_write_bytes(reader->passthrough, number, declaration->encoded);
    parts->info->passthrough_fields = onnx_pop_passthrough(reader, 0);
}

static void pin_node(Node *node) {
    node_set_annotation(node, attr_from_int(node->scope->graph->arena, ANNOTATION_PINNED, 1));
}

// Returns the value of an initializer or a Constant node, or nullptr for any other node.
static const Attr *get_constant_value(const Node *node) {
    if (node_get_opcode(node) == OP_Data) return attrs_find(node->attrs, "default");
    const Attr *value = node_get_opcode(node) == OP_Const ? attrs_find(node->attrs, "value") : nullptr;
    return value && value->count == 1 && node->output_count == 1 ? value : nullptr;
}

static bool have_equal_values(const Attr *first, const Attr *second) {
    if (first->kind == ATTR_TENSOR && second->kind == ATTR_TENSOR)
        return literal_equal(first->tensors[0], second->tensors[0]);
    Attr renamed = *second;
    renamed.name = first->name;
    return attr_equal(first, &renamed);
}

// ONNX Runtime accepts several initializers or Constant nodes with one name, and takes the last. If they are
// equal the first is kept. If not, the model is ambiguous.
static void remove_duplicate_constants(OnnxReader *reader, Scope *scope) {
    HashMap first_values = hash_map_new(reader->scratch);
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) {
        Node *node = *member;
        const Attr *value = node_shares_tensor_name(node) ? get_constant_value(node) : nullptr;
        if (!value) continue;
        HashMapEntry *entry = hash_map_get_or_add(&first_values, HASH_KEY(node->outputs->name));
        if (!entry->value)
            entry->value = (void *)value;
        else if (!have_equal_values(entry->value, value))
            wire_set_error(&reader->wire, ERROR_INVALID,
                           "the constant \"%.200s\" is defined twice, with different types, shapes or values",
                           node->outputs->name->string);
        else if (node_get_opcode(node) == OP_Const)
            node_remove(node);
    }
}

void onnx_assemble_scope(OnnxReader *reader, ScopeParts *parts, bool has_training) {
    Scope *scope = parts->scope;
    add_inputs(reader, parts);
    remove_duplicate_constants(reader, scope);
    // A training algorithm may read any tensor of the main graph, and overwrite any initializer.
    Nodes members = scope_get_nodes(scope);
    if (has_training && scope == reader->graph->root)
        EACH (member, members) pin_node(*member);
    add_outputs(reader, parts);
    if (!parts->value_infos.count && !parts->pinned.count) return;
    NameBindings bindings = {};
    names_bind_scope(reader->scratch, &bindings, scope);
    apply_value_infos(reader, parts);
    EACH (name, parts->pinned)
        if ((*name)->bound) pin_node((*name)->bound->node);
    names_unbind_all(&bindings);
}
