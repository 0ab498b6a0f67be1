#include "service/prefer.h"

#include "base/bytes.h"

#include <ctype.h>
#include <strings.h>

static const char *skip_whitespace(const char *string) {
    return string + strspn(string, " \t");
}

// Consumes a token or a quoted-string, and the whitespace around it. Quotes are dropped, and escapes are
// kept.
static Bytes read_token(const char **cursor) {
    const char *start = skip_whitespace(*cursor), *end = start + strcspn(start, " \t,;=\"");
    bool is_quoted = *start == '"';
    if (is_quoted)
        for (end = ++start; *end && *end != '"'; end++) end += *end == '\\' && end[1];
    *cursor = skip_whitespace(end + (is_quoted && *end));
    return (Bytes){start, (size_t)(end - start)};
}

// Returns the start of the next list element. A comma inside a quoted-string is not a separator.
static const char *skip_element(const char *cursor) {
    while (*cursor && *cursor != ',') {
        cursor += strspn(cursor, ";=");
        read_token(&cursor);
    }
    return cursor + (*cursor == ',');
}

static bool has_name(Bytes name, const char *expected) {
    return name.size == strlen(expected) && !strncasecmp(name.data, expected, name.size);
}

// Returns 0 unless `value` is delta-seconds.
static int64_t parse_seconds(Bytes value) {
    int64_t seconds = 0;
    for (size_t i = 0; i < value.size; i++) {
        i += value.data[i] == '\\' && i + 1 < value.size;
        if (!isdigit((unsigned char)value.data[i])) return 0;
        seconds = MIN(10 * seconds + (value.data[i] - '0'), INT32_MAX);
    }
    return seconds;
}

Preferences prefer_parse_header(const char *header) {
    Preferences preferences = {};
    bool has_seen_async = false, has_seen_wait = false;
    for (const char *cursor = header; cursor && *cursor; cursor = skip_element(cursor)) {
        if (*skip_whitespace(cursor) == '"') continue;
        Bytes name = read_token(&cursor), value = {};
        if (*cursor == '=') {
            cursor++;
            value = read_token(&cursor);
        }
        if (*cursor && *cursor != ',' && *cursor != ';') continue;
        if (has_name(name, "respond-async") && !has_seen_async) {
            has_seen_async = true;
            preferences.respond_async = !value.size;
        } else if (has_name(name, "wait") && !has_seen_wait) {
            has_seen_wait = true;
            preferences.wait_seconds = parse_seconds(value);
        }
    }
    return preferences;
}
