#include "formats/json/json_stream.h"

typedef struct {
    Bytes text;
    size_t offset;
    Error *error;
} Cursor;

static bool fail_at_cursor(const Cursor *cursor, const char *message) {
    size_t line = 1, line_start = 0;
    for (size_t i = 0; i < cursor->offset; i++) {
        if (cursor->text.data[i] != '\n') continue;
        line++;
        line_start = i + 1;
    }
    return fail(cursor->error, ERROR_INVALID, "invalid JSON at line %zu, column %zu: %s", line,
                cursor->offset - line_start + 1, message);
}

// Returns the next character, or 0 at the end.
static char peek_char(const Cursor *cursor) {
    return cursor->offset < cursor->text.size ? cursor->text.data[cursor->offset] : (char)0;
}

static void skip_whitespace(Cursor *cursor) {
    while (peek_char(cursor) && strchr(" \t\r\n", peek_char(cursor))) cursor->offset++;
}

static bool accept_char(Cursor *cursor, char punctuation) {
    skip_whitespace(cursor);
    MATCH(peek_char(cursor) == punctuation);
    cursor->offset++;
    return true;
}

static bool expect_char(Cursor *cursor, char punctuation, const char *message) {
    return accept_char(cursor, punctuation) || fail_at_cursor(cursor, message);
}

static bool parse_value(Cursor *cursor, Arena *owner, json_t **value) {
    json_error_t parse_error;
    *value = json_loadb(cursor->text.data + cursor->offset, cursor->text.size - cursor->offset,
                        STRICT_JSON | JSON_DISABLE_EOF_CHECK, &parse_error);
    cursor->offset += (size_t)parse_error.position;
    if (!*value) return fail_at_cursor(cursor, parse_error.text);
    json_own(owner, *value);
    return true;
}

// Parses the next key of `object`, with the comma before it and the colon after it.
static bool parse_key(Cursor *cursor, Arena *arena, const json_t *object, bool is_first, json_t **name) {
    TRY((is_first || expect_char(cursor, ',', "expected ',' or '}'")) && parse_value(cursor, arena, name));
    if (!json_get_string(*name)) return fail_at_cursor(cursor, "an object key must be a string");
    if (json_object_get(object, json_get_string(*name)))
        return fail_at_cursor(cursor,
                              arena_printf(arena, "duplicate object key \"%.200s\"", json_get_string(*name)));
    return expect_char(cursor, ':', "expected ':'");
}

// Returns whether the cursor is at a string without escapes, and then moves past it.
static bool accept_plain_string(Cursor *cursor, Bytes *string) {
    skip_whitespace(cursor);
    MATCH(peek_char(cursor) == '"');
    const char *start = cursor->text.data + cursor->offset + 1,
               *end = memchr(start, '"', cursor->text.size - cursor->offset - 1);
    MATCH(end);
    *string = (Bytes){start, (size_t)(end - start)};
    MATCH(!memchr(start, '\\', string->size) && bytes_are_valid_utf8(*string));
    cursor->offset += string->size + 2;
    return true;
}

// As parse_value(), but itself parses the strings in up to `depth` levels of objects.
static bool parse_payload_value(Cursor *cursor, Arena *owner, int depth, json_t **value) {
    Bytes string;
    if (accept_plain_string(cursor, &string)) {
        *value = json_own(owner, json_stringn_nocheck(string.data, string.size));
        return true;
    }
    if (!depth || !accept_char(cursor, '{')) return parse_value(cursor, owner, value);
    *value = json_own(owner, json_object());
    for (bool is_first = true; !accept_char(cursor, '}'); is_first = false) {
        json_t *name, *member;
        TRY(parse_key(cursor, owner, *value, is_first, &name) &&
            parse_payload_value(cursor, owner, depth - 1, &member));
        json_set_field(*value, json_get_string(name), json_incref(member));
    }
    return true;
}

static bool read_array_items(Cursor *cursor, Arena *arena, const JsonTable *table, void *context) {
    TRY(expect_char(cursor, '[', "expected an array"));
    if (accept_char(cursor, ']')) return true;
    Arena *item_arena = arena_new_child(arena);
    size_t index = 0;
    do {
        json_t *item;
        TRY((table->has_payloads ? parse_payload_value(cursor, item_arena, 2, &item)
                                 : parse_value(cursor, item_arena, &item)) &&
            table->read(context, item, index++));
        arena_clear(item_arena);
    } while (accept_char(cursor, ','));
    return expect_char(cursor, ']', "expected ',' or ']'");
}

bool json_stream_read_tables(Arena *arena, Bytes text, const JsonTable *tables, size_t table_count,
                             void *context, json_t **other_members, Error *error) {
    Cursor cursor = {.text = json_skip_bom(text), .offset = 0, .error = error};
    *other_members = json_own(arena, json_object());
    TRY(expect_char(&cursor, '{', "expected an object"));
    for (bool is_first = true; !accept_char(&cursor, '}'); is_first = false) {
        json_t *name, *value = json_null();
        TRY(parse_key(&cursor, arena, *other_members, is_first, &name));
        const JsonTable *table = tables;
        while (table < tables + table_count && !string_equal(json_get_string(name), table->key)) table++;
        if (table < tables + table_count)
            TRY(read_array_items(&cursor, arena, table, context));
        else
            TRY(parse_value(&cursor, arena, &value));
        json_set_field(*other_members, json_get_string(name), json_incref(value));
    }
    skip_whitespace(&cursor);
    return cursor.offset == cursor.text.size || fail_at_cursor(&cursor, "expected the end of the file");
}

bool json_stream_read_object(Arena *arena, Bytes text, const char *key, JsonItemReader *read, void *context,
                             json_t **other_members, Error *error) {
    return json_stream_read_tables(arena, text, &(JsonTable){.key = key, .read = read}, 1, context,
                                   other_members, error);
}
