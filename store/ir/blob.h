// The content-addressed payloads of tensors. Create one with blob_from_*, and read it with blob_read or
// blob_load.
//
// A payload is split into chunks, each stored under its SHA-256. The digest of a payload of one chunk is that
// of the chunk; otherwise it is the digest of the list of chunk digests, which is stored like a chunk. A
// graph keeps its first RESIDENT_BYTES of payload in memory and writes the rest to its store, so memory use
// does not grow with the weights.
#pragma once

#include "base/digest.h"
#include "base/stream.h"

constexpr int CHUNK_BYTES = 1 << 20;
constexpr int RESIDENT_BYTES = 24 << 20;

// The interface of the storage for chunks. Its functions throw on failure.
typedef struct ChunkStore ChunkStore;
struct ChunkStore {
    // Returns a buffer of CHUNK_BYTES, valid until the next `put`.
    char *(*acquire_buffer)(ChunkStore *store);
    // Stores the first `size` bytes of the acquired buffer under `digest`.
    void (*put)(ChunkStore *store, const Digest *digest, size_t size);
    // Reads `size` bytes at `offset` of the chunk `digest`.
    void (*get)(ChunkStore *store, const Digest *digest, size_t offset, void *destination, size_t size);
};

typedef struct {
    Arena *arena;     // owns the blob
    size_t size;      // in bytes
    const char *data; // nullptr if the payload is only in the store
    bool is_hashed;   // whether `digest` has been computed
    bool is_stored;   // whether the store has the payload
    Digest digest;    // valid if `is_hashed`
    Digest *chunks;   // the digest of each chunk; nullptr until needed
} Blob;

// The storage of one graph's payloads.
typedef struct {
    Arena *arena;          // owns the blobs
    ChunkStore *store;     // if nullptr, all payloads stay in memory
    size_t resident_bytes; // the total size of the payloads in memory
} Weights;

// Returns a blob with a copy of `bytes`.
Blob *blob_from_bytes(Weights *weights, Bytes bytes);
// Returns a blob of the next `size` bytes of `stream`, or nullptr if the stream ends earlier.
Blob *blob_from_stream(Weights *weights, InputStream *stream, size_t size);
// Returns a blob for a payload that is in the store already.
Blob *blob_from_digest(Weights *weights, const Digest *digest, size_t size);

// Returns the digest, which is computed on the first call.
const Digest *blob_get_digest(Blob *blob);
// Returns whether the payloads are equal.
bool blob_equal(Blob *a, Blob *b);
// Copies `size` bytes at `offset` to `destination`. The range must be within the payload.
void blob_read(Weights *weights, Blob *blob, size_t offset, void *destination, size_t size);
// Returns the whole payload, which is read into `scratch` unless it is in memory already.
const void *blob_load(Weights *weights, Blob *blob, Arena *scratch);

typedef void ChunkVisitor(void *context, const Digest *digest, Bytes chunk);
// Calls `visit` for each chunk and chunk list of `blobs`, which must be distinct and in memory. A second
// thread hashes ahead of the calls, and is joined when `scratch` is cleared.
void blob_visit_chunks(Blob *const *blobs, size_t count, ChunkVisitor *visit, void *context, Arena *scratch);
