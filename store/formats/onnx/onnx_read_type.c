// Reads TypeProto and ValueInfoProto.
#include "codec/protobuf/wire_write.h"
#include "formats/onnx/onnx_reader.h"

static Dim read_dim(OnnxReader *reader, int64_t end) {
    Dim dim = {};
    size_t passthrough_start = reader->passthrough->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        switch (field.tag) {
        case VARINT_FIELD(DIM_SIZE): dim = (Dim){.has_size = true, .size = (int64_t)field.value}; break;
        case BYTES_FIELD(DIM_SYMBOL): dim = (Dim){.symbol = onnx_read_name(reader, &field)->string}; break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    dim.passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    return dim;
}

// Protobuf merges repeated occurrences of a message. The unknown fields of an inner message are therefore
// kept in the outer message's passthrough fields, as a second occurrence of field `number`.
static void wrap_passthrough_fields(OnnxReader *reader, size_t start, uint32_t number) {
    if (reader->passthrough->size > start)
        wire_write_bytes(reader->passthrough, number, onnx_pop_passthrough(reader, start));
}

static void read_shape(OnnxReader *reader, int64_t end, Type *type) {
    Dim dims[MAX_RANK];
    size_t passthrough_start = reader->passthrough->size;
    int rank = 0;
    for (; rank < type->rank; rank++) dims[rank] = type->dims[rank];
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        if (field.tag != BYTES_FIELD(SHAPE_DIM))
            wire_copy_field(&reader->wire, &field, reader->passthrough);
        else if (rank < MAX_RANK)
            dims[rank++] = read_dim(reader, field.end);
        else
            wire_set_error(&reader->wire, ERROR_TOO_LARGE,
                           "the shape at byte %lld has more than the limit of %d axes",
                           (long long)reader->wire.offset, MAX_RANK);
    }
    type->rank = rank;
    type->dims = CLONE(reader->graph->arena, dims, rank);
    wrap_passthrough_fields(reader, passthrough_start, TYPE_SECOND);
}

static void read_type_variant(OnnxReader *reader, int64_t end, Type *type, int depth) {
    size_t passthrough_start = reader->passthrough->size;
    bool is_tensor = type->kind <= TYPE_SPARSE, has_dtype = is_tensor || type->kind == TYPE_MAP;
    uint32_t inner_tag = BYTES_FIELD(has_dtype ? TYPE_SECOND : TYPE_FIRST);
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        if (has_dtype && field.tag == VARINT_FIELD(TYPE_FIRST) && field.value < DT_COUNT)
            type->dtype = (DType)field.value;
        else if (field.tag != inner_tag)
            wire_copy_field(&reader->wire, &field, reader->passthrough);
        else if (is_tensor)
            read_shape(reader, field.end, type);
        else
            type->element = onnx_read_type(reader, field.end, depth + 1);
    }
    wrap_passthrough_fields(reader, passthrough_start, onnx_type_fields[type->kind]);
}

const Type *onnx_read_type(OnnxReader *reader, int64_t end, int depth) {
    if (depth > MAX_TYPE_NESTING)
        wire_set_error(&reader->wire, ERROR_TOO_LARGE, "types are nested deeper than the limit of %d",
                       MAX_TYPE_NESTING);
    Type type = {.kind = TYPE_OTHER, .rank = -1};
    size_t passthrough_start = reader->passthrough->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        TypeKind kind = TYPE_TENSOR;
        while (kind < TYPE_OTHER && field.tag != BYTES_FIELD(onnx_type_fields[kind])) kind++;
        if (kind == TYPE_OTHER) {
            wire_copy_field(&reader->wire, &field, reader->passthrough);
            continue;
        }
        if (kind != type.kind) type = (Type){.kind = kind, .rank = -1};
        read_type_variant(reader, field.end, &type, depth);
    }
    type.passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    return CLONE(reader->graph->arena, &type, 1);
}

Declaration onnx_read_declaration(OnnxReader *reader, const WireField *message) {
    Declaration declaration = {.name = reader->graph->empty_name};
    declaration.encoded = bytes_copy(reader->scratch, wire_read_bytes(&reader->wire, message));
    if (reader->wire.failed) return declaration;
    WireReader outer = reader->wire;
    reader->wire = wire_open_bytes(declaration.encoded, outer.error);
    reader->wire.offset = message->end - (int64_t)message->value;
    size_t passthrough_start = reader->passthrough->size;
    for (WireField field; wire_read_field(&reader->wire, message->end, &field);) {
        switch (field.tag) {
        case BYTES_FIELD(VALUE_NAME): declaration.name = onnx_read_name(reader, &field); break;
        case BYTES_FIELD(VALUE_TYPE): declaration.info.type = onnx_read_type(reader, field.end, 1); break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    declaration.info.passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    outer.failed = reader->wire.failed;
    reader->wire = outer;
    return declaration;
}
