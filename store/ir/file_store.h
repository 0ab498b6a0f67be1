// The ChunkStore of a database that stores nothing. A large payload stays in the input file, and is read or
// hashed only on demand. One that comes from elsewhere goes to an unnamed temporary file.
//
// Such a payload is a file blob: it has no `data`, is never `is_stored`, and reads itself without a store.
// The files stay open, so a rename over the input does not affect it. Not thread-safe.
#pragma once

#include "ir/blob.h"

// Smaller payloads are cheaper to copy than to read with a system call each.
constexpr size_t MIN_FILE_BLOB_BYTES = 64 << 10;

// Creates an empty store, whose files close with `arena`.
ChunkStore *file_store_new(Arena *arena);
// Returns whether `store`, which may be nullptr, comes from file_store_new.
bool file_store_is_instance(const ChunkStore *store);
// Returns a file blob of the next `size` bytes of `stream`, and skips them. Returns nullptr, and skips
// nothing, unless they come from a file that the store can keep open.
Blob *file_store_refer_to_stream(Weights *weights, InputStream *stream, size_t size);
// Returns a file blob of a copy of the next `size` bytes of `stream`, or nullptr if it ends earlier.
Blob *file_store_copy_stream(Weights *weights, InputStream *stream, size_t size);
// Hashes `blob`, which must outlive `store`, so that the store resolves the digests of its chunks.
void file_store_index_blob(ChunkStore *store, Blob *blob);

// Returns whether `blob` is a file blob.
static inline bool blob_is_in_file(const Blob *blob) {
    return !blob->data && !blob->is_stored;
}
// Copies `size` bytes at `offset` of the file blob `blob` to `destination`.
void file_store_read_blob(const Blob *blob, size_t offset, void *destination, size_t size);
