// A rope is a byte sequence of inline bytes and references to blobs. Exporters append to `buffer` and call
// rope_add_blob(); the blobs are read only when the rope is streamed, so an export does not hold the weights
// in memory.
#pragma once

#include "base/vec.h"
#include "ir/blob.h"

// A reference to a blob at one position of a rope.
typedef struct {
    size_t offset;  // insertion point in Rope.buffer
    Blob *blob;     // the payload to insert
    bool is_base64; // whether the payload is inserted as base64
} RopeSplice;

typedef struct {
    Arena *arena;            // owns the rope and its streams
    Weights *weights;        // the store from which the blobs are read
    Buffer *buffer;          // the inline bytes
    VEC(RopeSplice) splices; // in order of offset
    size_t spliced_size;     // total size of the splices in bytes, after encoding
} Rope;

// Returns an empty rope in `arena`.
Rope *rope_new(Arena *arena, Weights *weights);
// Appends the contents of `blob`, encoded as base64 if `is_base64`.
void rope_add_blob(Rope *rope, Blob *blob, bool is_base64);
// Returns the total size in bytes, including the blobs.
size_t rope_get_size(const Rope *rope);
// Returns a digest that identifies the contents, without reading the blobs.
Digest rope_compute_digest(const Rope *rope);
// Returns a stream of the contents. Reading it throws if the chunk store fails.
InputStream *rope_open_stream(const Rope *rope);
