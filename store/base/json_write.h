// The streaming JSON writer, through which all JSON text is produced. Open an object or array, write its
// fields or items, and close it. Commas are inserted according to the last byte of `out`, so there is no
// other state.
#pragma once

#include "base/bytes.h"

#include <jansson.h>

// Opens an object or array with `bracket`.
void json_write_open(Buffer *out, char bracket);
// Starts the next item on a new line, after `indent` spaces.
void json_write_newline(Buffer *out, int indent);
// Writes the key of a field, whose value must follow.
void json_write_key(Buffer *out, const char *key);
// Writes a string. Invalid UTF-8 becomes U+FFFD.
void json_write_bytes(Buffer *out, Bytes text);
// Writes a string, or null for nullptr.
void json_write_string(Buffer *out, const char *string);
// Writes an integer.
void json_write_integer(Buffer *out, int64_t value);
// Writes a number as buffer_append_double does. JSON has no infinity or NaN: they become the strings "inf",
// "-inf" and "nan".
void json_write_double(Buffer *out, double value, bool is_float32);
// Writes `bytes` as a base64 string.
void json_write_base64(Buffer *out, Bytes bytes);
// Writes `json`, which is a serialized value.
void json_write_raw(Buffer *out, const char *json);
// Writes a jansson tree, without white space.
void json_write_tree(Buffer *out, const json_t *tree);

// Each json_write_X_field writes `key`, and then the value as json_write_X does.
void json_write_string_field(Buffer *out, const char *key, const char *string);
// Omits the field if `string` is nullptr or empty.
void json_write_optional_field(Buffer *out, const char *key, const char *string);
void json_write_integer_field(Buffer *out, const char *key, int64_t value);
void json_write_double_field(Buffer *out, const char *key, double value, bool is_float32);
// Writes the key and opens its object or array.
void json_write_open_field(Buffer *out, const char *key, char bracket);

// Appends `bytes` in base64, without quotes.
void buffer_append_base64(Buffer *out, Bytes bytes);

// Writes a field whose value is true or false.
void json_write_bool_field(Buffer *out, const char *key, bool value);
// `json` is a serialized value.
void json_write_raw_field(Buffer *out, const char *key, const char *json);
void json_write_tree_field(Buffer *out, const char *key, const json_t *tree);
// Adds the members of `object`, which is the text of a JSON object, to the object that is open.
void json_write_members(Buffer *out, Bytes object);
// Returns `tree` as compact JSON text in `arena`.
const char *json_serialize_compact(Arena *arena, const json_t *tree);

// Closes the innermost object or array with `bracket`.
static inline void json_write_close(Buffer *out, char bracket) {
    buffer_append_char(out, bracket);
}
