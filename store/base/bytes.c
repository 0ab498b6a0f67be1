#include "base/bytes.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unictype.h>
#include <unistr.h>

bool bytes_start_with(Bytes bytes, const char *prefix) {
    size_t size = strlen(prefix);
    return bytes.size >= size && bytes_equal((Bytes){bytes.data, size}, bytes_from_string(prefix));
}

bool string_ends_with(const char *string, const char *suffix) {
    size_t size = strlen(string), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(string + size - suffix_size, suffix) == 0;
}

bool bytes_are_valid_utf8(Bytes bytes) {
    if (!bytes.size) return true;
    return !memchr(bytes.data, 0, bytes.size) && !u8_check((const uint8_t *)bytes.data, bytes.size);
}

Bytes bytes_copy(Arena *arena, Bytes bytes) {
    return (Bytes){bytes.size ? arena_copy(arena, bytes.data, bytes.size) : "", bytes.size};
}

bool string_parse_integer(const char *string, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(string, &end, 10);
    return end != string && !*end && !errno;
}

static void release_buffer(void *buffer) {
    free(((Buffer *)buffer)->data);
}

Buffer *buffer_new(Arena *owner) {
    Buffer *buffer = arena_defer(owner, release_buffer, NEW(owner, Buffer));
    buffer_grow(buffer, 0);
    return buffer;
}

void buffer_grow(Buffer *buffer, size_t extra) {
    if (extra > ARENA_LIMIT - buffer->size)
        error_throw(ERROR_TOO_LARGE, "a buffer needs more than the limit of %zu GiB of memory",
                    ARENA_LIMIT >> 30);
    size_t capacity = MAX(2 * buffer->capacity, buffer->size + extra + 256);
    buffer->data = arena_check_allocation(realloc(buffer->data, capacity));
    buffer->capacity = capacity;
}

// Database rows consist largely of integers, and printf would take a tenth of the time of a commit.
void buffer_append_integer(Buffer *buffer, int64_t value) {
    char digits[20], *end = digits + sizeof digits, *first = end;
    uint64_t magnitude = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    do *--first = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (value < 0) buffer_append_char(buffer, '-');
    buffer_append(buffer, first, (size_t)(end - first));
}

void buffer_append_double(Buffer *buffer, double value, bool is_float32) {
    char string[32];
    for (int digit_count = is_float32 ? 6 : 15; digit_count <= 17; digit_count++) {
        snprintf(string, sizeof string, "%.*g", digit_count, value);
        double parsed = strtod(string, nullptr);
        if (is_float32 ? (float)parsed == (float)value : parsed == value) break;
    }
    buffer_append_string(buffer, string);
    if (isfinite(value) && !strpbrk(string, ".e")) buffer_append_string(buffer, ".0");
}

void buffer_printf(Buffer *buffer, const char *format, ...) {
    va_list arguments, arguments_copy;
    va_start(arguments, format);
    va_copy(arguments_copy, arguments);
    size_t size = (size_t)vsnprintf(nullptr, 0, format, arguments);
    vsnprintf(buffer_extend(buffer, size), size + 1, format, arguments_copy);
    va_end(arguments_copy);
    va_end(arguments);
}

static bool is_printable(ucs4_t character) {
    if (character < 0x80) return character >= ' ' && character != 0x7f;
    return uc_is_print(character) && !uc_is_property_bidi_control(character);
}

void buffer_append_escaped(Buffer *buffer, Bytes text) {
    for (size_t offset = 0; offset < text.size;) {
        ucs4_t character;
        int size = u8_mbtoucr(&character, (const uint8_t *)text.data + offset, text.size - offset);
        if (size < 0)
            buffer_printf(buffer, "\\x%02x", (uint8_t)text.data[offset]);
        else if (character == '\n')
            buffer_append_string(buffer, "\\n");
        else if (!is_printable(character))
            buffer_printf(buffer, "\\u%04x", (unsigned)character);
        else
            buffer_append(buffer, text.data + offset, (size_t)size);
        offset += size < 0 ? 1 : (size_t)size;
    }
}

const char *buffer_get_string(Buffer *buffer) {
    buffer->data[buffer->size] = 0;
    return buffer->data;
}
