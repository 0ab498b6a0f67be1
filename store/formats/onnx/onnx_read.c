// Reads ModelProto, GraphProto, FunctionProto and NodeProto directly into the graph, in one streaming pass.
#include "formats/link.h"
#include "formats/onnx/onnx_reader.h"
#include "ir/verify.h"

#include <inttypes.h>

constexpr int MIN_IR_VERSION = 3;

Bytes onnx_pop_passthrough(OnnxReader *reader, size_t start) {
    Bytes fields = {reader->passthrough->data + start, reader->passthrough->size - start};
    reader->passthrough->size = start;
    return bytes_copy(reader->graph->arena, fields);
}

Name *onnx_read_name(OnnxReader *reader, const WireField *field) {
    Bytes bytes = wire_read_bytes(&reader->wire, field);
    size_t previous_count = reader->graph->names.count;
    Name *name = graph_intern_name(reader->graph, bytes);
    if (reader->graph->names.count > previous_count && !bytes_are_valid_utf8(bytes))
        wire_set_error(&reader->wire, ERROR_INVALID, "the name before byte %" PRId64 " is not valid UTF-8",
                       field->end);
    return name;
}

const char *onnx_read_optional_string(OnnxReader *reader, const WireField *field) {
    const Name *name = onnx_read_name(reader, field);
    return name->size ? name->string : nullptr;
}

static void push_attribute(OnnxReader *reader, const WireField *field, Node *owner) {
    Attr attr;
    if (onnx_read_attribute(reader, field->end, owner, &attr))
        buffer_append(reader->attrs, &attr, sizeof attr);
}

static const Attrs *pop_attrs(OnnxReader *reader, size_t start) {
    const Attrs *attrs;
    Error error;
    size_t count = (reader->attrs->size - start) / sizeof(Attr);
    if (!attrs_create(reader->graph->arena, (const Attr *)(reader->attrs->data + start), count, &attrs,
                      &error))
        wire_set_error(&reader->wire, error.kind, "before byte %" PRId64 ": %s", reader->wire.offset,
                       error.message);
    reader->attrs->size = start;
    return attrs;
}

typedef struct {
    Name *name;
    bool is_output;
} Port;

static void pop_ports(OnnxReader *reader, size_t start, Node *node) {
    const Port *ports = (const Port *)(reader->ports->data + start);
    size_t count = (reader->ports->size - start) / sizeof(Port), output_count = 0;
    for (size_t i = 0; i < count; i++) output_count += ports[i].is_output;
    UnresolvedInputs *unresolved = NEW(reader->scratch, UnresolvedInputs);
    unresolved->operands = NEW_ARRAY(reader->scratch, Name *, count - output_count);
    node_set_output_count(node, output_count);
    node_set_unresolved_inputs(node, unresolved, count - output_count);
    for (size_t i = 0, input = 0, output = 0; i < count; i++) {
        if (ports[i].is_output)
            value_set_name(&node->outputs[output++], ports[i].name);
        else
            unresolved->operands[input++] = ports[i].name;
    }
    reader->ports->size = start;
}

static void read_node(OnnxReader *reader, int64_t end, Scope *scope) {
    cancellation_check();
    Graph *graph = reader->graph;
    Node *node = node_create(scope, 0, graph_get_known_op(graph, OP_Unknown), 0, FILE_SECTION_NODE);
    const char *op = "", *domain = "", *overload = nullptr;
    size_t passthrough_start = reader->passthrough->size, attrs_start = reader->attrs->size,
           ports_start = reader->ports->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        switch (field.tag) {
        case BYTES_FIELD(NODE_INPUT):
        case BYTES_FIELD(NODE_OUTPUT):
            buffer_append(
                reader->ports,
                &(Port){.name = onnx_read_name(reader, &field), .is_output = field.tag >> 3 == NODE_OUTPUT},
                sizeof(Port));
            break;
        case BYTES_FIELD(NODE_NAME): node_set_name(node, onnx_read_name(reader, &field)); break;
        case BYTES_FIELD(NODE_OP): op = onnx_read_name(reader, &field)->string; break;
        case BYTES_FIELD(NODE_DOMAIN): domain = onnx_read_name(reader, &field)->string; break;
        case BYTES_FIELD(NODE_OVERLOAD): overload = onnx_read_optional_string(reader, &field); break;
        case BYTES_FIELD(NODE_ATTRIBUTE): push_attribute(reader, &field, node); break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    node->op = graph_intern_op(graph, domain, op);
    node->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    node->attrs = pop_attrs(reader, attrs_start);
    pop_ports(reader, ports_start, node);
    if (overload) node_set_annotation(node, attr_from_string(graph->arena, ANNOTATION_OVERLOAD, overload));
    if (!node_is_operation(node))
        wire_set_error(&reader->wire, ERROR_INVALID, "node \"%.200s\": %s is not an ONNX operator",
                       node_get_label(node), op);
    if (!reader->wire.failed) constant_canonicalize(node);
}

static ScopeParts *create_scope_parts(OnnxReader *reader, Scope *scope) {
    ScopeParts *parts = NEW(reader->scratch, ScopeParts);
    *parts = (ScopeParts){.scope = scope, .info = (ScopeInfo *)scope->info};
    PUSH(reader->scratch, reader->pending_scopes, parts);
    return parts;
}

// An initializer's name moves from its tensor to its node.
static void read_initializer(OnnxReader *reader, const WireField *field, ScopeParts *parts) {
    Attr attr = {.kind = field->tag >> 3 == GRAPH_INITIALIZER ? ATTR_TENSOR : ATTR_SPARSE, .count = 1};
    SparseLiteral *sparse = attr.kind == ATTR_SPARSE ? onnx_read_sparse_tensor(reader, field->end) : nullptr;
    Literal *literal = sparse ? (Literal *)sparse->values : onnx_read_tensor(reader, field->end);
    if (reader->wire.failed) return;
    const void *item = sparse ? (void *)sparse : literal;
    attr.items = CLONE(reader->graph->arena, &item, 1);
    attr.name = literal->name ? literal->name : "";
    literal->name = nullptr;
    PUSH(reader->scratch, parts->initializers, attr);
}

// Keeps a quantization annotation as a passthrough field, and pins the tensors that it names.
static void read_quantization_annotation(OnnxReader *reader, const WireField *message, ScopeParts *parts) {
    size_t start = reader->passthrough->size;
    wire_copy_field(&reader->wire, message, reader->passthrough);
    if (reader->wire.failed || reader->passthrough->size - start < message->value) return;
    Error ignored;
    WireReader wire = wire_open_bytes(
        (Bytes){reader->passthrough->data + reader->passthrough->size - message->value, message->value},
        &ignored);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) {
        Bytes key, name = wire_read_bytes(&wire, &field);
        if (field.tag == BYTES_FIELD(QUANTIZATION_PARAMETER)) passthrough_parse_entry(name, &key, &name);
        if (bytes_are_valid_utf8(name))
            PUSH(reader->scratch, parts->pinned, graph_intern_name(reader->graph, name));
    }
}

ScopeParts *onnx_read_graph(OnnxReader *reader, int64_t end, Scope *scope) {
    ScopeParts *parts = create_scope_parts(reader, scope);
    Arena *scratch = reader->scratch;
    size_t passthrough_start = reader->passthrough->size;
    if (!reader->wire.failed && !scope_check_nesting(reader->depth, reader->wire.error))
        reader->wire.failed = true;
    reader->depth++;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        switch (field.tag) {
        case BYTES_FIELD(GRAPH_NODE): read_node(reader, field.end, scope); break;
        case BYTES_FIELD(GRAPH_NAME): parts->info->name = onnx_read_optional_string(reader, &field); break;
        case BYTES_FIELD(GRAPH_INITIALIZER):
        case BYTES_FIELD(GRAPH_SPARSE_INITIALIZER): read_initializer(reader, &field, parts); break;
        case BYTES_FIELD(GRAPH_INPUT):
            PUSH(scratch, parts->inputs, onnx_read_declaration(reader, &field));
            break;
        case BYTES_FIELD(GRAPH_OUTPUT):
            PUSH(scratch, parts->outputs, onnx_read_declaration(reader, &field));
            break;
        case BYTES_FIELD(GRAPH_VALUE_INFO):
            PUSH(scratch, parts->value_infos, onnx_read_declaration(reader, &field));
            break;
        case BYTES_FIELD(GRAPH_QUANTIZATION): read_quantization_annotation(reader, &field, parts); break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    reader->depth--;
    parts->info->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    return parts;
}

static void read_opset(OnnxReader *reader, int64_t end, ScopeInfo *info) {
    Opset opset = {.domain = ""};
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        if (field.tag == BYTES_FIELD(OPSET_DOMAIN))
            opset.domain = onnx_read_name(reader, &field)->string;
        else if (field.tag == VARINT_FIELD(OPSET_VERSION))
            opset.version = (int64_t)field.value;
        else
            wire_skip_field(&reader->wire, &field);
    }
    PUSH(reader->graph->arena, info->opsets, opset);
}

static void read_function(OnnxReader *reader, int64_t end, int64_t position) {
    Arena *arena = reader->graph->arena, *scratch = reader->scratch;
    ScopeInfo *info = NEW(arena, ScopeInfo);
    info->position = position;
    ScopeParts *parts = create_scope_parts(reader, scope_create(reader->graph, 0, nullptr, info));
    size_t passthrough_start = reader->passthrough->size, attrs_start = reader->attrs->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        switch (field.tag) {
        case BYTES_FIELD(FUNCTION_NAME): info->name = onnx_read_optional_string(reader, &field); break;
        case BYTES_FIELD(FUNCTION_DOMAIN): info->domain = onnx_read_optional_string(reader, &field); break;
        case BYTES_FIELD(FUNCTION_OVERLOAD):
            info->overload = onnx_read_optional_string(reader, &field);
            break;
        case BYTES_FIELD(FUNCTION_INPUT):
            PUSH(scratch, parts->inputs, (Declaration){.name = onnx_read_name(reader, &field)});
            break;
        case BYTES_FIELD(FUNCTION_OUTPUT):
            PUSH(scratch, parts->outputs, (Declaration){.name = onnx_read_name(reader, &field)});
            break;
        case BYTES_FIELD(FUNCTION_PARAMETER):
            PUSH(arena, info->parameters, onnx_read_name(reader, &field)->string);
            break;
        case BYTES_FIELD(FUNCTION_DEFAULT): push_attribute(reader, &field, nullptr); break;
        case BYTES_FIELD(FUNCTION_NODE): read_node(reader, field.end, parts->scope); break;
        case BYTES_FIELD(FUNCTION_OPSET): read_opset(reader, field.end, info); break;
        case BYTES_FIELD(FUNCTION_VALUE_INFO):
            PUSH(scratch, parts->value_infos, onnx_read_declaration(reader, &field));
            break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    info->defaults = pop_attrs(reader, attrs_start);
    info->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
}

static void check_model(OnnxReader *reader, const ScopeInfo *info, int graph_count) {
    if (graph_count != 1 || !info->ir_version)
        wire_set_error(&reader->wire, ERROR_INVALID,
                       "the file is not an ONNX model, or is truncated: expected an IR version and 1 graph, "
                       "found %s IR version and %d graphs",
                       info->ir_version ? "an" : "no", graph_count);
    if (info->ir_version < MIN_IR_VERSION)
        wire_set_error(&reader->wire, ERROR_INVALID, "IR version %" PRId64 " is too old; the minimum is %d",
                       info->ir_version, MIN_IR_VERSION);
    if (!info->opsets.count)
        wire_set_error(&reader->wire, ERROR_INVALID, "the model imports no opset; the file may be truncated");
}

// Returns whether the model has training information.
static bool read_model(OnnxReader *reader) {
    ScopeInfo *info = NEW(reader->graph->arena, ScopeInfo);
    Scope *root = scope_create(reader->graph, 0, nullptr, info);
    int graph_count = 0, function_count = 0;
    bool has_training = false;
    for (WireField field; wire_read_field(&reader->wire, WIRE_TO_END, &field);) {
        has_training |= field.tag == BYTES_FIELD(MODEL_TRAINING);
        graph_count += field.tag == BYTES_FIELD(MODEL_GRAPH);
        switch (field.tag) {
        case VARINT_FIELD(MODEL_IR_VERSION): info->ir_version = (int64_t)field.value; break;
        case BYTES_FIELD(MODEL_PRODUCER_NAME):
            info->producer_name = onnx_read_optional_string(reader, &field);
            break;
        case BYTES_FIELD(MODEL_PRODUCER_VERSION):
            info->producer_version = onnx_read_optional_string(reader, &field);
            break;
        case BYTES_FIELD(MODEL_DOMAIN): info->domain = onnx_read_optional_string(reader, &field); break;
        case VARINT_FIELD(MODEL_VERSION): info->model_version = (int64_t)field.value; break;
        case BYTES_FIELD(MODEL_GRAPH): onnx_read_graph(reader, field.end, root); break;
        case BYTES_FIELD(MODEL_OPSET): read_opset(reader, field.end, info); break;
        case BYTES_FIELD(MODEL_FUNCTION): read_function(reader, field.end, ++function_count); break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    info->model_passthrough_fields = onnx_pop_passthrough(reader, 0);
    check_model(reader, info, graph_count);
    return has_training;
}

static OnnxReader create_reader(Graph *graph, InputStream *stream, Arena *scratch, Error *error) {
    return (OnnxReader){.wire = wire_open_stream(scratch, stream, PROTOBUF_LIMIT, error),
                        .graph = graph,
                        .scratch = scratch,
                        .external_blobs = hash_map_new(scratch),
                        .passthrough = buffer_new(scratch),
                        .items = buffer_new(scratch),
                        .attrs = buffer_new(scratch),
                        .ports = buffer_new(scratch),
                        .payload = buffer_new(scratch)};
}

bool onnx_read_model(Graph *graph, InputStream *stream, ExternalFiles *files, Arena *scratch, Error *error) {
    OnnxReader reader = create_reader(graph, stream, scratch, error);
    reader.files = files;
    bool has_training = read_model(&reader);
    TRY(!reader.wire.failed);
    EACH (parts, reader.pending_scopes) onnx_assemble_scope(&reader, *parts, has_training);
    return !reader.wire.failed && graph_link(graph, scratch, error);
}

bool onnx_list_external_files(InputStream *stream, Arena *arena, Locations *locations, Error *error) {
    OnnxReader reader = create_reader(graph_new(arena, nullptr), stream, arena, error);
    reader.external_locations = locations;
    read_model(&reader);
    return !reader.wire.failed;
}
