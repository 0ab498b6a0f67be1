// Parses users' JSON with jansson. Call json_parse, then json_check_keys and the json_read_*_field functions,
// whose errors name the field. A field that is absent or null leaves the output parameter unchanged.
#pragma once

#include "base/bytes.h"

#include <jansson.h>

// The flags of jansson's parser for all input.
constexpr int STRICT_JSON = JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL | JSON_DECODE_ANY;

// Must be called before any other use of jansson, and before threads start.
void json_init_library();
// Transfers a reference to `tree` to `arena`, and returns `tree`. Throws if it is nullptr.
json_t *json_own(Arena *arena, json_t *tree);
// Returns `text` without its UTF-8 byte order mark, if it has one.
Bytes json_skip_bom(Bytes text);
// Parses `text` into a tree that `arena` owns.
[[nodiscard]] bool json_parse(Arena *arena, Bytes text, json_t **tree, Error *error);

// Fails unless `object` is an object whose keys are all in `keys`, a nullptr-terminated array.
[[nodiscard]] bool json_check_keys(const json_t *object, const char *const *keys, Error *error);
// A nullptr-terminated array of strings.
#define STRINGS(...) ((const char *const[]){__VA_ARGS__, nullptr})

// Returns the keys of `object` in strcmp order, so that no result depends on their order in a file. The array
// is nullptr-terminated.
const char **json_get_sorted_keys(Arena *arena, const json_t *object);

// Returns nullptr unless `value` is a string without a zero byte.
const char *json_get_string(const json_t *value);
// Returns the contents of `string`; their `data` is nullptr if it is not a string.
Bytes json_get_bytes(const json_t *string);
// Returns false unless `value` is an integer. Also accepts 2.0, which some writers print for 2.
bool json_to_integer(const json_t *value, int64_t *integer);
// Decodes `value` into `arena`. Fails unless it is a base64 string.
[[nodiscard]] bool json_decode_base64(Arena *arena, const json_t *value, Bytes *bytes, Error *error);

// Returns nullptr if the field is absent or null.
json_t *json_get_field(const json_t *object, const char *key);
// Each of these four reads an optional field, and fails if the field has another type.
[[nodiscard]] bool json_read_string_field(const json_t *object, const char *key, const char **string,
                                          Error *error);
[[nodiscard]] bool json_read_integer_field(const json_t *object, const char *key, int64_t *integer,
                                           Error *error);
[[nodiscard]] bool json_read_bool_field(const json_t *object, const char *key, bool *boolean, Error *error);
[[nodiscard]] bool json_read_array_field(const json_t *object, const char *key, json_t **array, Error *error);
// Fails if the field is absent or null.
[[nodiscard]] bool json_require_field(const json_t *object, const char *key, Error *error);

// Add `value` to a tree, which takes the reference. They throw if `value` is nullptr or allocation fails.
void json_set_field(json_t *object, const char *key, json_t *value);
void json_append_item(json_t *array, json_t *value);

// Returns the length of `items`, which is an array, a single item, or nullptr.
static inline size_t json_count_items(const json_t *items) {
    return json_is_array(items) ? json_array_size(items) : items != nullptr;
}

// Returns item `index` of `items`, which is an array or a single item.
static inline json_t *json_get_item(const json_t *items, size_t index) {
    return json_is_array(items) ? json_array_get(items, index) : (json_t *)items;
}
