// Parses a large JSON object incrementally, so that only one item of its largest array is in memory as a
// tree.
#pragma once

#include "base/json_read.h"

// Receives one array item, which is freed after the call. Returns false, with the Error set, to stop parsing.
typedef bool JsonItemReader(void *context, const json_t *item, size_t index);

// An array member whose items are passed to a reader.
typedef struct {
    const char *key;      // the name of the member
    JsonItemReader *read; // receives its items
    bool has_payloads; // its objects hold long strings, which are then copied instead of scanned by character
} JsonTable;

// As json_stream_read_object(), for several array members.
[[nodiscard]] bool json_stream_read_tables(Arena *arena, Bytes text, const JsonTable *tables,
                                           size_t table_count, void *context, json_t **other_members,
                                           Error *error);
// Passes each item of the array member `key` to `read`, and stores the other members in `*other_members`.
[[nodiscard]] bool json_stream_read_object(Arena *arena, Bytes text, const char *key, JsonItemReader *read,
                                           void *context, json_t **other_members, Error *error);
