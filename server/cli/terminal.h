// Writes JSON values as text for a terminal, with control characters escaped. The ResponseFormatters use
// these functions. `arena` is for temporary allocations.
#pragma once

#include "base/json_read.h"

// Writes a string without quotes, nothing for null or an empty object, and any other value as JSON.
void terminal_write_value(Buffer *out, const json_t *value, Arena *arena);
// Writes aligned columns under their headings. A row is an array, or an object whose keys are `columns`.
void terminal_write_table(Buffer *out, const json_t *columns, const json_t *rows, Arena *arena);
// Writes the array `key` of `response` as a table with the nullptr-terminated column `names`, and the --after
// value of the next page if there is one.
void terminal_write_list(Buffer *out, const json_t *response, const char *key, const char *const *names,
                         Arena *arena);
// Writes `template` with each {key} replaced by that field of `object`.
void terminal_write_template(Buffer *out, const char *template, const json_t *object, Arena *arena);
// Writes `object` as "key value, key value", with nested objects in parentheses.
void terminal_write_pairs(Buffer *out, json_t *object, Arena *arena);
