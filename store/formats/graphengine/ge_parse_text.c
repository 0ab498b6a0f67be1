// Parses a ModelDef in the protobuf text format. ATC's JSON is the same grammar with quoted keys, null and
// outer braces. Parsing it here preserves line numbers and accepts strings that are not UTF-8, which jansson
// rejects.
#include "base/json_read.h"
#include "formats/graphengine/ge_schema.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <unistr.h>

typedef struct {
    Arena *arena;
    const char *start, *cursor, *end;
    Error *error;
} Parser;

// Skips whitespace and comments, and returns the next character without consuming it.
static char peek_char(Parser *parser) {
    const char *cursor = parser->cursor;
    for (;; cursor++) {
        if (*cursor == '#') cursor += strcspn(cursor, "\n");
        if (*cursor != ' ' && *cursor != '\n' && *cursor != '\r' && *cursor != '\t') break;
    }
    parser->cursor = cursor;
    return *cursor;
}

static bool accept_char(Parser *parser, char punctuation) {
    MATCH(peek_char(parser) == punctuation);
    parser->cursor++;
    return true;
}

static bool fail_expected_token(Parser *parser, const char *expected) {
    if (parser->cursor == parser->end)
        return fail(parser->error, ERROR_INVALID, "the file ends too early; expected %s", expected);
    return fail(parser->error, ERROR_INVALID,
                isgraph((unsigned char)*parser->cursor) ? "expected %s, not '%c'"
                                                        : "expected %s, not the byte %d",
                expected, (unsigned char)*parser->cursor);
}

static bool is_at_quote(Parser *parser) {
    return peek_char(parser) == '"' || *parser->cursor == '\'';
}

static uint32_t read_digits(Parser *parser, uint32_t base, int max_digit_count) {
    uint32_t value = 0;
    for (; max_digit_count && isxdigit((unsigned char)*parser->cursor); max_digit_count--, parser->cursor++) {
        uint32_t digit =
            (uint32_t)(*parser->cursor <= '9' ? *parser->cursor - '0' : (*parser->cursor | ' ') - 'a' + 10);
        if (digit >= base) break;
        value = value * base + digit;
    }
    return value;
}

static bool read_code_point(Parser *parser, int digit_count, char **out) {
    const char *start = parser->cursor;
    uint32_t code_point = read_digits(parser, 16, digit_count);
    MATCH(parser->cursor == start + digit_count);
    if (code_point >> 10 == 0xd800 >> 10 && parser->cursor[0] == '\\' && parser->cursor[1] == 'u') {
        parser->cursor += 2;
        code_point = 0x10000 + (code_point % 1024 << 10) + read_digits(parser, 16, 4) % 1024;
    }
    int size = u8_uctomb((uint8_t *)*out, code_point, 4);
    *out += MAX(size, 0);
    return size > 0;
}

// Decodes an escape sequence into `*out`. The result is never longer than the sequence.
static bool read_escape(Parser *parser, char **out) {
    static const char letters[] = "abfnrtv\\'\"?/", replacements[] = "\a\b\f\n\r\t\v\\'\"?/";
    char character = *parser->cursor;
    if (character >= '0' && character <= '7') {
        uint32_t value = read_digits(parser, 8, 3);
        *(*out)++ = (char)value;
        return value < 256;
    }
    parser->cursor++;
    if (character == 'u' || character == 'U') return read_code_point(parser, character == 'u' ? 4 : 8, out);
    const char *match = strchr(letters, character);
    MATCH(match || (character == 'x' && isxdigit((unsigned char)*parser->cursor)));
    *(*out)++ = (char)(match ? (uint32_t)replacements[match - letters] : read_digits(parser, 16, 2));
    return true;
}

// Skips one quoted string literal.
static bool skip_string_literal(Parser *parser, bool *has_escapes) {
    char quote = *parser->cursor++;
    while (*(parser->cursor += strcspn(parser->cursor, quote == '"' ? "\"\\\n" : "'\\\n")) == '\\') {
        *has_escapes = true;
        parser->cursor += parser->cursor[1] && parser->cursor[1] != '\n' ? 2 : 1;
    }
    TRY(*parser->cursor == quote || fail_expected_token(parser, "the end of the string"));
    parser->cursor++;
    return true;
}

// Adjacent literals are concatenated.
static bool read_string(Parser *parser, Bytes *string) {
    const char *start = parser->cursor;
    bool needs_copy = false;
    TRY(skip_string_literal(parser, &needs_copy));
    *string = (Bytes){start + 1, (size_t)(parser->cursor - start) - 2};
    for (; is_at_quote(parser); needs_copy = true) TRY(skip_string_literal(parser, &needs_copy));
    if (!needs_copy) return true;
    char *out = arena_alloc_raw(parser->arena, (size_t)(parser->cursor - start));
    string->data = out;
    for (parser->cursor = start; is_at_quote(parser); parser->cursor++) {
        for (char quote = *parser->cursor++; *parser->cursor != quote;) {
            if (*parser->cursor++ != '\\')
                *out++ = parser->cursor[-1];
            else if (!read_escape(parser, &out))
                return fail(parser->error, ERROR_INVALID, "a string has an invalid escape sequence");
        }
    }
    string->size = (size_t)(out - string->data);
    return true;
}

static bool is_token_char(char character) {
    return isalnum((unsigned char)character) || character == '_' || character == '-' || character == '.' ||
           character == '+';
}

// Reads an identifier, a number or a string. `expected` describes it in errors.
static bool read_token(Parser *parser, const char *expected, Bytes *token) {
    if (is_at_quote(parser)) return read_string(parser, token);
    token->data = parser->cursor;
    while (is_token_char(*parser->cursor)) parser->cursor++;
    token->size = (size_t)(parser->cursor - token->data);
    return token->size || fail_expected_token(parser, expected);
}

// Parses `token` according to the field type of `value`. Returns false if it is malformed.
static bool parse_scalar(Bytes token, GeValue *value) {
    char string[64] = "", *end;
    MATCH(token.size && token.size < sizeof string);
    memcpy(string, token.data, token.size);
    if (value->field->type == GE_FLOAT) {
        value->float_value = strtof(string, &end);
        return end > string && (!*end || !strcasecmp(end, "f"));
    }
    if (isalpha((unsigned char)*string) && value->field->type == GE_DTYPE) {
        value->integer = ge_find_dtype_number(token);
        if (value->integer < 0) value->bytes = token;
        return true;
    }
    if (isalpha((unsigned char)*string)) {
        value->integer = !strcasecmp(string, "true") || string_equal(string, "t");
        return value->integer || !strcasecmp(string, "false") || string_equal(string, "f");
    }
    errno = 0;
    value->integer = strtoll(string, &end, 0);
    // Some JSON writers print 2.0 for 2.
    if (end > string && *end == '.') end += 1 + strspn(end + 1, "0");
    return !*end && !errno;
}

static bool read_fields(Parser *parser, GeValue *message, GeType type, char closing, int depth);

static bool read_value(Parser *parser, GeValue *value, int depth) {
    const GeField *field = value->field;
    bool is_unknown = field == &ge_unknown_field,
         is_message_start = peek_char(parser) == '{' || *parser->cursor == '<';
    if (field->type >= GE_UNKNOWN || (is_unknown && is_message_start)) {
        TRY(is_message_start || fail_expected_token(parser, "'{'"));
        char closing = *parser->cursor++ == '{' ? '}' : '>';
        return read_fields(parser, value, is_unknown ? GE_UNKNOWN : field->type, closing, depth + 1);
    }
    if (field->type == GE_BYTES && !is_unknown)
        return is_at_quote(parser) ? read_string(parser, &value->bytes)
                                   : fail_expected_token(parser, "a string");
    Bytes token;
    TRY(read_token(parser, "a value", &token));
    if (is_unknown || parse_scalar(token, value)) return true;
    parser->cursor = parser->start + value->offset;
    return fail(parser->error, ERROR_INVALID, "the value of \"%s\" is not %s", field->name,
                field->type == GE_FLOAT ? "a number" : "an integer of at most 64 bits");
}

static bool read_item(Parser *parser, GeMessageBuilder *builder, const GeField *field, int depth) {
    if (peek_char(parser) == 'n' && !strncmp(parser->cursor, "null", 4) &&
        !is_token_char(parser->cursor[4])) {
        parser->cursor += 4;
        // | !(field->traits | In JSON an empty message is null, and it must keep its index in a list.
        if (field->type < GE_UNKNOWN || !(field->traits & GE_INLINE)) return true;
        return ge_append_field(parser->arena, builder, field, (size_t)(parser->cursor - parser->start),
                               parser->error);
    }
    if (!accept_char(parser, '[')) {
        GeValue *value = ge_append_field(parser->arena, builder, field,
                                         (size_t)(parser->cursor - parser->start), parser->error);
        return value && read_value(parser, value, depth);
    }
    TRY(ge_check_nesting(depth, parser->error));
    if (accept_char(parser, ']')) return true;
    do TRY(read_item(parser, builder, field, depth + 1));
    while (accept_char(parser, ','));
    return accept_char(parser, ']') || fail_expected_token(parser, "',' or ']'");
}

static bool read_field(Parser *parser, GeMessageBuilder *builder, GeType type, int depth) {
    const char *start = parser->cursor;
    Bytes key;
    TRY(read_token(parser, "a field or '}'", &key));
    const GeField *field = ge_find_field_by_name(type, key);
    TRY(accept_char(parser, ':') || *parser->cursor == '{' || *parser->cursor == '<' ||
        fail_expected_token(parser, "':' or '{'"));
    if (field != &ge_unknown_field) return read_item(parser, builder, field, depth);
    GeValue *unknown = ge_append_field(parser->arena, builder, field, (size_t)(start - parser->start),
                                       parser->error),
            *ignored;
    TRY(read_item(parser, &(GeMessageBuilder){.end = &ignored}, field, depth));
    unknown->bytes = (Bytes){start, (size_t)(parser->cursor - start)};
    while (isspace((unsigned char)start[unknown->bytes.size - 1])) unknown->bytes.size--;
    return true;
}

static bool read_fields(Parser *parser, GeValue *message, GeType type, char closing, int depth) {
    GeMessageBuilder builder = {.end = &message->first};
    TRY(ge_check_nesting(depth, parser->error));
    while (peek_char(parser) != closing || (!closing && parser->cursor != parser->end)) {
        TRY(read_field(parser, &builder, type, depth));
        if (!accept_char(parser, ',')) accept_char(parser, ';');
    }
    parser->cursor += closing != 0;
    return true;
}

bool ge_parse_text(Arena *arena, Bytes contents, GeFile *file, Error *error) {
    *file = (GeFile){.model = ge_new_model(arena), .contents = contents};
    Parser parser = {.arena = arena,
                     .start = contents.data,
                     .cursor = json_skip_bom(contents).data,
                     .end = contents.data + contents.size,
                     .error = error};
    bool is_parsed = read_fields(&parser, file->model, GE_MODEL, accept_char(&parser, '{') ? '}' : 0, 0) &&
                     ((!peek_char(&parser) && parser.cursor == parser.end) ||
                      fail_expected_token(&parser, "the end of the file"));
    // The end of the file belongs to its last line.
    size_t offset = (size_t)(parser.cursor - parser.start);
    return is_parsed || fail_in_file(file, offset - (offset && parser.cursor == parser.end), error);
}
