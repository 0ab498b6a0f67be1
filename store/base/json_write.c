#include "base/json_write.h"

#include <math.h>
#include <nettle/base64.h>
#include <unistr.h>

static void write_separator(Buffer *out) {
    if (!out->size) return;
    char last = out->data[out->size - 1];
    if (last != '{' && last != '[' && last != ':' && last != ' ' && last != '\n')
        buffer_append_char(out, ',');
}

void json_write_open(Buffer *out, char bracket) {
    write_separator(out);
    buffer_append_char(out, bracket);
}

void json_write_newline(Buffer *out, int indent) {
    write_separator(out);
    buffer_append_char(out, '\n');
    memset(buffer_extend(out, (size_t)indent), ' ', (size_t)indent);
}

// Writes the first character of `text`, which is non-ASCII or needs an escape, and returns its length in
// bytes.
static size_t write_special_character(Buffer *out, Bytes text) {
    ucs4_t character;
    int size = u8_mbtoucr(&character, (const uint8_t *)text.data, text.size);
    if (size < 0)
        buffer_append_string(out, "\\ufffd");
    else if (character == '\n')
        buffer_append_string(out, "\\n");
    else if (character == '"')
        buffer_append_string(out, "\\\"");
    else if (character == '\\')
        buffer_append_string(out, "\\\\");
    else if (character < 0xa0)
        buffer_printf(out, "\\u%04x", (unsigned)character);
    else
        buffer_append(out, text.data, (size_t)size);
    return size < 0 ? 1 : (size_t)size;
}

void json_write_bytes(Buffer *out, Bytes text) {
    json_write_open(out, '"');
    size_t literal_start = 0;
    for (size_t offset = 0; offset < text.size;) {
        uint8_t byte = (uint8_t)text.data[offset];
        if (byte >= ' ' && byte < 0x7f && byte != '"' && byte != '\\') {
            offset++;
            continue;
        }
        buffer_append(out, text.data + literal_start, offset - literal_start);
        literal_start = offset +=
            write_special_character(out, (Bytes){text.data + offset, text.size - offset});
    }
    if (literal_start < text.size) buffer_append(out, text.data + literal_start, text.size - literal_start);
    buffer_append_char(out, '"');
}

void json_write_string(Buffer *out, const char *string) {
    if (string)
        json_write_bytes(out, bytes_from_string(string));
    else
        json_write_raw(out, "null");
}

void json_write_key(Buffer *out, const char *key) {
    json_write_string(out, key);
    buffer_append_char(out, ':');
}

void json_write_integer(Buffer *out, int64_t value) {
    write_separator(out);
    buffer_append_integer(out, value);
}

void json_write_double(Buffer *out, double value, bool is_float32) {
    if (!isfinite(value)) {
        json_write_string(out, isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
        return;
    }
    write_separator(out);
    buffer_append_double(out, value, is_float32);
}

void buffer_append_base64(Buffer *out, Bytes bytes) {
    char *encoded = buffer_extend(out, BASE64_ENCODE_RAW_LENGTH(bytes.size));
    if (bytes.size) base64_encode_raw(encoded, bytes.size, (const uint8_t *)bytes.data);
}

void json_write_base64(Buffer *out, Bytes bytes) {
    json_write_open(out, '"');
    buffer_append_base64(out, bytes);
    buffer_append_char(out, '"');
}

void json_write_raw(Buffer *out, const char *json) {
    write_separator(out);
    buffer_append_string(out, json);
}

static int append_dump(const char *data, size_t size, void *out) {
    buffer_append(out, data, size);
    return 0;
}

void json_write_tree(Buffer *out, const json_t *tree) {
    write_separator(out);
    if (json_dump_callback(tree, append_dump, out, JSON_COMPACT | JSON_ENCODE_ANY))
        arena_throw_out_of_memory();
}

void json_write_string_field(Buffer *out, const char *key, const char *string) {
    json_write_key(out, key);
    json_write_string(out, string);
}

void json_write_optional_field(Buffer *out, const char *key, const char *string) {
    if (string && *string) json_write_string_field(out, key, string);
}

void json_write_integer_field(Buffer *out, const char *key, int64_t value) {
    json_write_key(out, key);
    json_write_integer(out, value);
}

void json_write_double_field(Buffer *out, const char *key, double value, bool is_float32) {
    json_write_key(out, key);
    json_write_double(out, value, is_float32);
}

void json_write_open_field(Buffer *out, const char *key, char bracket) {
    json_write_key(out, key);
    buffer_append_char(out, bracket);
}

const char *json_serialize_compact(Arena *arena, const json_t *tree) {
    Buffer *buffer = buffer_new(arena);
    json_write_tree(buffer, tree);
    return buffer_get_string(buffer);
}

void json_write_bool_field(Buffer *out, const char *key, bool value) {
    json_write_raw_field(out, key, value ? "true" : "false");
}

void json_write_raw_field(Buffer *out, const char *key, const char *json) {
    json_write_key(out, key);
    buffer_append_string(out, json);
}

void json_write_tree_field(Buffer *out, const char *key, const json_t *tree) {
    json_write_key(out, key);
    json_write_tree(out, tree);
}

void json_write_members(Buffer *out, Bytes object) {
    if (object.size <= 2) return;
    write_separator(out);
    buffer_append(out, object.data + 1, object.size - 2);
}
