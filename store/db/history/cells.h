// The binary encoding of row values that is hashed and passed to SQLite (see batch.h). A cell is a type tag,
// then 8 bytes that hold an integer or a size, then that many bytes of text or blob. Stored hashes depend on
// this encoding.
#pragma once

#include "db/integrity/record_hash.h"

// Appends NULL, which is only a tag.
void cell_append_null(Buffer *cells);
// Appends `value`.
void cell_append_integer(Buffer *cells, int64_t value);
// Appends `id`, or NULL if it is 0.
void cell_append_id(Buffer *cells, int64_t id);
// Appends `text`, or NULL if its `data` is nullptr.
void cell_append_text(Buffer *cells, Bytes text);
// Appends `string`, or NULL if it is nullptr.
void cell_append_string(Buffer *cells, const char *string);
// Appends `bytes`, or NULL if they are empty.
void cell_append_blob(Buffer *cells, Bytes bytes);

// Adds a stored `value` to `hasher`, encoded as the cell from which it was written.
void cell_hash_value(Hasher *hasher, sqlite3_value *value);

// Returns the cell after `cell`.
const char *cell_get_next(const char *cell);
// Makes `cell` the result of an SQLite callback, without copying it.
void cell_set_result(sqlite3_context *context, const char *cell);
