#include "codec/json/passthrough.h"

#include "base/json_write.h"
#include "codec/protobuf/wire_read.h"
#include "codec/protobuf/wire_write.h"

bool passthrough_parse_entry(Bytes entry, Bytes *key, Bytes *value) {
    Error ignored;
    WireReader wire = wire_open_bytes(entry, &ignored);
    *key = *value = bytes_from_string("");
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) {
        if (field.tag == BYTES_FIELD(ENTRY_KEY))
            *key = wire_read_bytes(&wire, &field);
        else if (field.tag == BYTES_FIELD(ENTRY_VALUE))
            *value = wire_read_bytes(&wire, &field);
        else
            return false;
    }
    return !wire.failed;
}

void passthrough_write_entry(Buffer *out, uint32_t number, Bytes key, Bytes value) {
    Rope rope = {.buffer = out};
    WireMessage entry = wire_begin_message(&rope, number);
    wire_write_bytes(out, ENTRY_KEY, key);
    wire_write_bytes(out, ENTRY_VALUE, value);
    wire_end_message(&rope, entry);
}

typedef struct {
    Bytes doc, denotation;
    Buffer *metadata, *unknown;
} ClassifiedFields;

// Stores one length-delimited field in `classified`. Returns false if JSON strings cannot represent it
// exactly.
static bool classify_field(ClassifiedFields *classified, PassthroughLayout layout, uint32_t number,
                           Bytes contents) {
    Bytes key, value;
    if (number == layout.metadata) {
        MATCH(passthrough_parse_entry(contents, &key, &value) && bytes_are_valid_utf8(key) &&
              bytes_are_valid_utf8(value));
        json_write_open(classified->metadata, '[');
        json_write_bytes(classified->metadata, key);
        json_write_bytes(classified->metadata, value);
        json_write_close(classified->metadata, ']');
        return true;
    }
    MATCH((number == layout.doc || number == layout.denotation) && bytes_are_valid_utf8(contents));
    *(number == layout.doc ? &classified->doc : &classified->denotation) = contents;
    return true;
}

void passthrough_write_json(Buffer *out, Bytes passthrough_fields, PassthroughLayout layout, Arena *scratch) {
    if (!passthrough_fields.size) return;
    ClassifiedFields classified = {.metadata = buffer_new(scratch), .unknown = buffer_new(scratch)};
    Error ignored;
    WireReader wire = wire_open_bytes(passthrough_fields, &ignored);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) {
        if ((field.tag & 7) != PB_WT_STRING) {
            wire_copy_field(&wire, &field, classified.unknown);
            continue;
        }
        Bytes contents = wire_read_bytes(&wire, &field);
        if (!classify_field(&classified, layout, field.tag >> 3, contents))
            wire_write_bytes(classified.unknown, field.tag >> 3, contents);
    }
    if (classified.doc.data) json_write_string_field(out, "doc", bytes_copy(scratch, classified.doc).data);
    if (classified.denotation.data)
        json_write_string_field(out, "denotation", bytes_copy(scratch, classified.denotation).data);
    if (classified.metadata->size) {
        json_write_open_field(out, "metadata", '[');
        json_write_raw(out, buffer_get_string(classified.metadata));
        json_write_close(out, ']');
    }
    if (!classified.unknown->size) return;
    json_write_key(out, "unknown_fields");
    json_write_base64(out, buffer_get_bytes(classified.unknown));
}

static bool read_string_field(const json_t *object, const char *key, uint32_t number, Buffer *out,
                              Error *error) {
    const char *string = nullptr;
    TRY(json_read_string_field(object, key, &string, error));
    if (string && !number)
        return fail(error, ERROR_INVALID, "field \"%s\" is not allowed in this kind of object", key);
    if (string) wire_write_bytes(out, number, bytes_from_string(string));
    return true;
}

static bool read_metadata(const json_t *metadata, uint32_t number, Buffer *out, Arena *scratch,
                          Error *error) {
    if (!metadata) return true;
    if (!number)
        return fail(error, ERROR_INVALID, "field \"metadata\" is not allowed in this kind of object");
    // Object keys are unordered, so they are sorted. An array of pairs keeps its order.
    const char **keys = json_get_sorted_keys(scratch, metadata);
    size_t count = json_is_array(metadata) ? json_array_size(metadata) : json_object_size(metadata);
    bool is_valid = json_is_array(metadata) || json_is_object(metadata);
    for (size_t i = 0; is_valid && i < count; i++) {
        const json_t *pair = json_array_get(metadata, i);
        const char *key = pair ? json_get_string(json_array_get(pair, 0)) : keys[i];
        const char *value = json_get_string(pair ? json_array_get(pair, 1) : json_object_get(metadata, key));
        is_valid = key && value;
        if (is_valid) passthrough_write_entry(out, number, bytes_from_string(key), bytes_from_string(value));
    }
    return is_valid ||
           fail(error, ERROR_INVALID,
                "\"metadata\" must be an object of strings or an array of [key, value] string pairs");
}

static bool read_unknown_fields(const json_t *encoded, Buffer *out, Arena *scratch, Error *error) {
    Bytes fields;
    if (!encoded) return true;
    TRY(json_decode_base64(scratch, encoded, &fields, error));
    WireReader wire = wire_open_bytes(fields, error);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) wire_copy_field(&wire, &field, out);
    return !wire.failed;
}

bool passthrough_read_json(const json_t *object, PassthroughLayout layout, Arena *scratch,
                           Bytes *passthrough_fields, Error *error) {
    bool has_fields = false;
    for (const char *const *key = STRINGS(PASSTHROUGH_KEYS); *key; key++)
        has_fields |= json_get_field(object, *key) != nullptr;
    *passthrough_fields = (Bytes){};
    if (!has_fields) return true;
    Buffer *out = buffer_new(scratch);
    TRY(read_string_field(object, "doc", layout.doc, out, error));
    TRY(read_string_field(object, "denotation", layout.denotation, out, error));
    TRY(read_metadata(json_get_field(object, "metadata"), layout.metadata, out, scratch, error));
    TRY(read_unknown_fields(json_get_field(object, "unknown_fields"), out, scratch, error) ||
        fail_with_context(error, "\"unknown_fields\""));
    *passthrough_fields = buffer_get_bytes(out);
    return true;
}
