// Parses a ModelDef in the protobuf wire format.
#include "codec/protobuf/wire_read.h"
#include "formats/graphengine/ge_schema.h"

typedef struct {
    Arena *arena;
    WireReader wire;
    const GeFile *file;
    Buffer *unknown;
} Parser;

static bool read_fields(Parser *parser, GeValue *message, int64_t end, int depth);

static bool read_packed_field(Parser *parser, GeMessageBuilder *builder, const GeField *schema,
                              const WireField *field) {
    WireReader *wire = &parser->wire;
    size_t offset = (size_t)wire->offset;
    for (uint64_t number; schema->type != GE_FLOAT && wire_read_packed_varint(wire, field->end, &number);)
        ge_append_field(parser->arena, builder, schema, offset, wire->error)->integer = (int64_t)number;
    Bytes floats = wire_read_bytes(wire, field);
    for (size_t position = 0; position + sizeof(float) <= floats.size; position += sizeof(float))
        memcpy(&ge_append_field(parser->arena, builder, schema, offset, wire->error)->float_value,
               floats.data + position, sizeof(float));
    if (floats.size % sizeof(float))
        wire_set_error(wire, ERROR_INVALID,
                       "the packed floats at byte %zu have %zu bytes, which is not a multiple of 4", offset,
                       floats.size);
    return !wire->failed;
}

static bool read_field(Parser *parser, GeMessageBuilder *builder, const GeField *schema,
                       const WireField *field, int depth) {
    WireReader *wire = &parser->wire;
    size_t offset = (size_t)wire->offset;
    pb_wire_type_t actual_type = field->tag & 7,
                   expected_type = schema->type == GE_FLOAT ? PB_WT_32BIT : PB_WT_STRING;
    if (schema->type == GE_INTEGER || schema->type == GE_DTYPE) expected_type = PB_WT_VARINT;
    if (actual_type != expected_type && actual_type == PB_WT_STRING && schema->traits & GE_REPEATED)
        return read_packed_field(parser, builder, schema, field);
    GeValue *value = ge_append_field(parser->arena, builder, schema, offset, wire->error);
    TRY(value || fail_in_file(parser->file, offset, wire->error));
    if (schema == &ge_unknown_field) {
        parser->unknown->size = 0;
        wire_copy_field(wire, field, parser->unknown);
        value->bytes = bytes_copy(parser->arena, buffer_get_bytes(parser->unknown));
    } else if (actual_type != expected_type) {
        wire_set_error(wire, ERROR_INVALID, "byte %zu: field \"%s\" has wire type %d, expected %d", offset,
                       schema->name, (int)actual_type, (int)expected_type);
    } else if (schema->type >= GE_UNKNOWN) {
        return read_fields(parser, value, field->end, depth + 1);
    } else if (schema->type == GE_BYTES) {
        value->bytes = wire_read_bytes(wire, field);
    } else {
        value->integer = (int64_t)field->value; // `float_value` aliases the low 32 bits
    }
    return !wire->failed;
}

static bool read_fields(Parser *parser, GeValue *message, int64_t end, int depth) {
    GeMessageBuilder builder = {.end = &message->first};
    TRY(ge_check_nesting(depth, parser->wire.error));
    for (WireField field; wire_read_field(&parser->wire, end, &field);)
        TRY(read_field(parser, &builder, ge_find_field_by_number(message->field->type, field.tag >> 3),
                       &field, depth));
    return !parser->wire.failed;
}

bool ge_parse_binary(Arena *arena, Bytes contents, int64_t offset, GeFile *file, Error *error) {
    *file = (GeFile){.model = ge_new_model(arena), .contents = contents, .is_binary = true};
    Parser parser = {
        .arena = arena, .wire = wire_open_bytes(contents, error), .file = file, .unknown = buffer_new(arena)};
    parser.wire.offset = offset;
    return read_fields(&parser, file->model, WIRE_TO_END, 0);
}
