// Byte strings. Bytes is a view that does not own its data; Buffer is a growable array that an arena owns.
// Build text with the buffer_append functions, and read it with buffer_get_bytes or buffer_get_string.
#pragma once

#include "base/arena.h"

#include <string.h>

typedef struct {
    const char *data; // need not end with a zero byte
    size_t size;      // in bytes
} Bytes;

// Returns a view of `string`, without its terminator.
static inline Bytes bytes_from_string(const char *string) {
    return (Bytes){string, strlen(string)};
}

// Returns whether the contents are equal.
static inline bool bytes_equal(Bytes a, Bytes b) {
    return a.size == b.size && (a.size == 0 || a.data == b.data || memcmp(a.data, b.data, a.size) == 0);
}

// Returns whether the strings are equal. nullptr equals only nullptr.
static inline bool string_equal(const char *a, const char *b) {
    return a == b || (a && b && strcmp(a, b) == 0);
}

// Returns whether `prefix` is a prefix of `bytes`.
bool bytes_start_with(Bytes bytes, const char *prefix);
// Returns whether `suffix` is a suffix of `string`.
bool string_ends_with(const char *string, const char *suffix);
// Returns whether `bytes` are UTF-8 without a zero byte.
bool bytes_are_valid_utf8(Bytes bytes);
// Returns a copy in `arena`, followed by a zero byte.
Bytes bytes_copy(Arena *arena, Bytes bytes);
// Parses all of `string` as a decimal integer. Returns false if it is malformed or out of range.
[[nodiscard]] bool string_parse_integer(const char *string, int64_t *value);

typedef struct {
    char *data;            // moves when the buffer grows
    size_t size, capacity; // bytes used and allocated; `size` may be reduced to truncate the contents
} Buffer;

// Returns an empty buffer that is freed with `owner`.
Buffer *buffer_new(Arena *owner);
// Reallocates the buffer so that `extra` more bytes and a terminator fit.
void buffer_grow(Buffer *buffer, size_t extra);

// Appends `size` uninitialised bytes and returns their address.
static inline char *buffer_extend(Buffer *buffer, size_t size) {
    if (size >= buffer->capacity - buffer->size) buffer_grow(buffer, size);
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

// Appends `size` bytes. `data` may be nullptr if `size` is 0.
static inline void buffer_append(Buffer *buffer, const void *data, size_t size) {
    if (size) memcpy(buffer_extend(buffer, size), data, size);
}

// Appends one byte.
static inline void buffer_append_char(Buffer *buffer, char character) {
    *buffer_extend(buffer, 1) = character;
}

// Appends `string` without its terminator.
static inline void buffer_append_string(Buffer *buffer, const char *string) {
    buffer_append(buffer, string, strlen(string));
}

// Returns a view of the contents, valid until the next change.
static inline Bytes buffer_get_bytes(const Buffer *buffer) {
    return (Bytes){buffer->data, buffer->size};
}

// Appends `value` in decimal.
void buffer_append_integer(Buffer *buffer, int64_t value);
// Appends the shortest decimal form that parses as the same float32 or float64. A finite value always has a
// point or an exponent, to distinguish it from an integer.
void buffer_append_double(Buffer *buffer, double value, bool is_float32);
// Appends the formatted string.
void buffer_printf(Buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
// Appends untrusted `text` with its control characters escaped, so that it cannot control a terminal or forge
// a log line.
void buffer_append_escaped(Buffer *buffer, Bytes text);
// Returns the contents as a C string, valid until the next change.
const char *buffer_get_string(Buffer *buffer);
