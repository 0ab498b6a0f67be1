#include "base/json_read.h"

#include "base/suggest.h"

#include <math.h>
#include <nettle/base64.h>
#include <stdlib.h>

static void release_tree(void *tree) {
    json_decref(tree);
}

// jansson's lexer ignores a failed allocation, and would then misparse its input. Throwing prevents that, at
// the cost of leaking the partial tree.
static void *allocate_or_throw(size_t size) {
    return arena_check_allocation(malloc(size));
}

void json_init_library() {
    json_object_seed(0);
    json_set_alloc_funcs(allocate_or_throw, free);
}

json_t *json_own(Arena *arena, json_t *tree) {
    return arena_defer(arena, release_tree, tree);
}

Bytes json_skip_bom(Bytes text) {
    return bytes_start_with(text, "\xef\xbb\xbf") ? (Bytes){text.data + 3, text.size - 3} : text;
}

bool json_parse(Arena *arena, Bytes text, json_t **tree, Error *error) {
    json_error_t parse_error;
    text = json_skip_bom(text);
    *tree = json_loadb(text.size ? text.data : "", text.size, STRICT_JSON, &parse_error);
    if (!*tree)
        return fail(error, ERROR_INVALID, "invalid JSON at line %d, column %d: %s", parse_error.line,
                    parse_error.column, parse_error.text);
    json_own(arena, *tree);
    return true;
}

bool json_check_keys(const json_t *object, const char *const *keys, Error *error) {
    if (!json_is_object(object)) return fail(error, ERROR_INVALID, "expected a JSON object");
    json_t *fields = (json_t *)object;
    for (void *iterator = json_object_iter(fields); iterator;
         iterator = json_object_iter_next(fields, iterator))
        TRY(suggestion_find_name(json_object_iter_key(iterator), keys, "field", nullptr, error));
    return true;
}

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char **json_get_sorted_keys(Arena *arena, const json_t *object) {
    const char **keys = NEW_ARRAY(arena, const char *, json_object_size(object) + 1);
    json_t *fields = (json_t *)object;
    size_t count = 0;
    for (void *iterator = json_object_iter(fields); iterator;
         iterator = json_object_iter_next(fields, iterator))
        keys[count++] = json_object_iter_key(iterator);
    qsort(keys, count, sizeof *keys, compare_strings);
    return keys;
}

const char *json_get_string(const json_t *value) {
    const char *string = json_string_value(value);
    return string && strlen(string) == json_string_length(value) ? string : nullptr;
}

Bytes json_get_bytes(const json_t *string) {
    return (Bytes){json_string_value(string), json_string_length(string)};
}

bool json_to_integer(const json_t *value, int64_t *integer) {
    double number = json_real_value(value);
    if (json_is_integer(value))
        *integer = json_integer_value(value);
    else if (json_is_real(value) && number == floor(number) && fabs(number) <= 0x1p53)
        *integer = (int64_t)number;
    else
        return false;
    return true;
}

bool json_decode_base64(Arena *arena, const json_t *value, Bytes *bytes, Error *error) {
    Bytes text = json_get_bytes(value);
    uint8_t *data = arena_alloc_raw(arena, BASE64_DECODE_LENGTH(text.size));
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    *bytes = (Bytes){(const char *)data, 0};
    if (text.data && base64_decode_update(&decoder, &bytes->size, data, text.size, text.data) &&
        base64_decode_final(&decoder))
        return true;
    return fail(error, ERROR_INVALID, "expected a base64 string");
}

json_t *json_get_field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? nullptr : value;
}

static bool report_wrong_type(const char *key, const char *expected, Error *error) {
    return fail(error, ERROR_INVALID, "\"%s\" must be %s", key, expected);
}

bool json_read_string_field(const json_t *object, const char *key, const char **string, Error *error) {
    json_t *value = json_get_field(object, key);
    if (!value) return true;
    if (!json_get_string(value)) return report_wrong_type(key, "a string, without \\u0000", error);
    *string = json_string_value(value);
    return true;
}

bool json_read_integer_field(const json_t *object, const char *key, int64_t *integer, Error *error) {
    json_t *value = json_get_field(object, key);
    return !value || json_to_integer(value, integer) || report_wrong_type(key, "an integer", error);
}

bool json_read_bool_field(const json_t *object, const char *key, bool *boolean, Error *error) {
    json_t *value = json_get_field(object, key);
    if (value) *boolean = json_is_true(value);
    return !value || json_is_boolean(value) || report_wrong_type(key, "true or false", error);
}

bool json_read_array_field(const json_t *object, const char *key, json_t **array, Error *error) {
    json_t *value = json_get_field(object, key);
    if (value) *array = value;
    return !value || json_is_array(value) || report_wrong_type(key, "an array", error);
}

bool json_require_field(const json_t *object, const char *key, Error *error) {
    return json_get_field(object, key) || fail(error, ERROR_INVALID, "\"%s\" is missing", key);
}

void json_set_field(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value)) arena_throw_out_of_memory();
}

void json_append_item(json_t *array, json_t *value) {
    if (json_array_append_new(array, value)) arena_throw_out_of_memory();
}
