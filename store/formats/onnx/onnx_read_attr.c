// Reads AttributeProto.

#include "formats/onnx/onnx_reader.h"
#include "ir/edit.h"

#include <inttypes.h>

// Sets the kind and is_list of `found` from an AttributeProto field number or, if `by_type`, an
// AttributeType.
static bool find_attr_kind(uint64_t code, bool by_type, Attr *found) {
    for (found->kind = ATTR_FLOAT; found->kind <= ATTR_TYPE; found->kind++) {
        for (int is_list = 0; is_list < 2; is_list++) {
            found->is_list = is_list;
            if (code == (by_type ? onnx_attribute_codes[found->kind][is_list].type
                                 : onnx_attribute_codes[found->kind][is_list].field))
                return true;
        }
    }
    return false;
}

// Some serializers write the default value of every scalar field, regardless of the attribute's type.
static bool is_redundant_default(const WireField *field, const Attr *field_type) {
    return !field->value && !field_type->is_list && field_type->kind <= ATTR_STRING;
}

static void read_body(OnnxReader *reader, const WireField *field, Node *owner, Scopes *bodies) {
    if (!owner) {
        wire_set_error(&reader->wire, ERROR_INVALID,
                       "the function attribute at byte %" PRId64
                       " has a graph as its default, which is not supported",
                       reader->wire.offset);
        return;
    }
    // The attribute name may follow the graph, so attach_bodies() sets the owner later.
    Scope *body = scope_create(reader->graph, 0, nullptr, NEW(reader->graph->arena, ScopeInfo));
    onnx_read_graph(reader, field->end, body);
    PUSH(reader->scratch, *bodies, body);
}

static void read_items(OnnxReader *reader, const WireField *field, AttrKind kind) {
    WireReader *wire = &reader->wire;
    const void *pointer;
    Bytes bytes;
    if (kind == ATTR_INT) {
        if ((field->tag & 7) == PB_WT_VARINT) buffer_append(reader->items, &field->value, 8);
        for (uint64_t value; wire_read_packed_varint(wire, field->end, &value);)
            buffer_append(reader->items, &value, 8);
    } else if (kind == ATTR_FLOAT) {
        bytes = (field->tag & 7) == PB_WT_STRING ? wire_read_bytes(wire, field)
                                                 : (Bytes){(const char *)&field->value, 4};
        buffer_append(reader->items, bytes.data, bytes.size);
    } else if (kind == ATTR_STRING) {
        bytes = bytes_copy(reader->graph->arena, wire_read_bytes(wire, field));
        buffer_append(reader->items, &bytes, sizeof bytes);
    } else {
        if (kind == ATTR_TENSOR)
            pointer = onnx_read_tensor(reader, field->end);
        else if (kind == ATTR_SPARSE)
            pointer = onnx_read_sparse_tensor(reader, field->end);
        else
            pointer = onnx_read_type(reader, field->end, 1);
        buffer_append(reader->items, &pointer, sizeof pointer);
    }
}

static bool is_value_field(const WireField *field, Attr *field_type) {
    pb_wire_type_t type = field->tag & 7;
    MATCH(find_attr_kind(field->tag >> 3, false, field_type));
    if (field_type->kind > ATTR_INT) return type == PB_WT_STRING;
    return type == (field_type->kind == ATTR_INT ? PB_WT_VARINT : PB_WT_32BIT) ||
           (field_type->is_list && type == PB_WT_STRING);
}

static void set_attr_type(OnnxReader *reader, Attr *attr, const Attr *field_type) {
    if (attr->kind && (attr->kind != field_type->kind || attr->is_list != field_type->is_list))
        wire_set_error(&reader->wire, ERROR_INVALID,
                       "the attribute \"%.100s\" before byte %" PRId64
                       " has values that do not match its declared type",
                       attr->name, reader->wire.offset);
    attr->kind = field_type->kind;
    attr->is_list = field_type->is_list;
}

static void pop_items(OnnxReader *reader, size_t start, Attr *attr) {
    static const Bytes empty = {"", 0};
    size_t size = attr_get_item_size(attr->kind);
    attr->count = (reader->items->size - start) / size;
    if (!attr->is_list) attr->count = MIN(attr->count, 1);
    attr->items =
        arena_copy(reader->graph->arena, reader->items->data + reader->items->size - attr->count * size,
                   attr->count * size);
    reader->items->size = start;
    if (attr->count || attr->is_list || attr->reference || !attr->kind || attr->kind > ATTR_STRING) return;
    attr->count = 1;
    attr->items = attr->kind == ATTR_STRING ? (const void *)&empty : NEW(reader->graph->arena, int64_t);
}

static void attach_bodies(const Scopes *bodies, Node *owner, const Attr *attr) {
    // In reverse, since scope_set_owner() inserts a body before the others of its attribute.
    for (size_t i = bodies->count; i--;) {
        ScopeInfo *info = (ScopeInfo *)bodies->items[i]->info;
        info->attribute_name = attr->name;
        info->position = attr->is_list ? (int64_t)i + 1 : 0;
        scope_set_owner(bodies->items[i], owner);
    }
}

bool onnx_read_attribute(OnnxReader *reader, int64_t end, Node *owner, Attr *attr) {
    *attr = (Attr){.name = ""};
    Attr field_type;
    Scopes bodies = {};
    size_t passthrough_start = reader->passthrough->size, items_start = reader->items->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        if (field.tag == BYTES_FIELD(ATTRIBUTE_NAME))
            attr->name = onnx_read_name(reader, &field)->string;
        else if (field.tag == BYTES_FIELD(ATTRIBUTE_REFERENCE))
            attr->reference = onnx_read_optional_string(reader, &field);
        else if (field.tag == VARINT_FIELD(ATTRIBUTE_KIND) && find_attr_kind(field.value, true, &field_type))
            set_attr_type(reader, attr, &field_type);
        else if (!is_value_field(&field, &field_type))
            wire_copy_field(&reader->wire, &field, reader->passthrough);
        else if (!is_redundant_default(&field, &field_type)) {
            set_attr_type(reader, attr, &field_type);
            if (field_type.kind == ATTR_GRAPH)
                read_body(reader, &field, owner, &bodies);
            else
                read_items(reader, &field, field_type.kind);
        }
    }
    attr->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    pop_items(reader, items_start, attr);
    attach_bodies(&bodies, owner, attr);
    return !bodies.count || attr->passthrough_fields.size;
}
