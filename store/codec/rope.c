#include "codec/rope.h"

#include "base/json_write.h"
#include "ir/file_store.h"

#include <nettle/base64.h>

// A blob up to this size is copied instead of referenced.
constexpr size_t MAX_INLINE_BLOB_SIZE = 512;
// A multiple of 3, so that encoded blocks concatenate without padding.
constexpr size_t BASE64_BLOCK_SIZE = 3 << 14;

Rope *rope_new(Arena *arena, Weights *weights) {
    Rope rope = {.arena = arena, .weights = weights, .buffer = buffer_new(arena)};
    return CLONE(arena, &rope, 1);
}

void rope_add_blob(Rope *rope, Blob *blob, bool is_base64) {
    if (blob->size <= MAX_INLINE_BLOB_SIZE && !is_base64) {
        blob_read(rope->weights, blob, 0, buffer_extend(rope->buffer, blob->size), blob->size);
        return;
    }
    PUSH(rope->arena, rope->splices,
         (RopeSplice){.offset = rope->buffer->size, .blob = blob, .is_base64 = is_base64});
    rope->spliced_size += is_base64 ? BASE64_ENCODE_RAW_LENGTH(blob->size) : blob->size;
}

size_t rope_get_size(const Rope *rope) {
    return rope->buffer->size + rope->spliced_size;
}

Digest rope_compute_digest(const Rope *rope) {
    Hasher hasher = hasher_new();
    hasher_update(&hasher, rope->buffer->data, rope->buffer->size);
    // No client can cache the export of a database in memory, so its weights are not hashed for an ETag. The
    // digest of a JSON export is also the id in a manifest, and always covers them.
    bool hashes_blobs = !file_store_is_instance(rope->weights->store);
    EACH (splice, rope->splices)
        if (hashes_blobs || splice->is_base64)
            hasher_update(&hasher, blob_get_digest(splice->blob), sizeof(Digest));
    return hasher_finish(&hasher);
}

typedef struct {
    InputStream stream;
    const Rope *rope;
    size_t buffer_offset, splice_index, blob_offset;
    Buffer *encoded; // the current block in base64
    size_t encoded_offset;
} RopeStream;

static size_t copy_from_buffer(const Buffer *buffer, size_t *offset, size_t end, void *destination,
                               size_t size) {
    size = MIN(size, end - *offset);
    memcpy(destination, buffer->data + *offset, size);
    *offset += size;
    return size;
}

static size_t read_blob(RopeStream *reader, Blob *blob, void *destination, size_t size) {
    size = MIN(size, blob->size - reader->blob_offset);
    blob_read(reader->rope->weights, blob, reader->blob_offset, destination, size);
    reader->blob_offset += size;
    return size;
}

static void encode_next_block(RopeStream *reader, Blob *blob) {
    char block[BASE64_BLOCK_SIZE];
    reader->encoded->size = reader->encoded_offset = 0;
    buffer_append_base64(reader->encoded, (Bytes){block, read_blob(reader, blob, block, sizeof block)});
}

static size_t read_rope(InputStream *stream, void *destination, size_t size) {
    RopeStream *reader = (RopeStream *)stream;
    const Rope *rope = reader->rope;
    for (;;) {
        if (reader->encoded_offset < reader->encoded->size)
            return copy_from_buffer(reader->encoded, &reader->encoded_offset, reader->encoded->size,
                                    destination, size);
        if (reader->splice_index == rope->splices.count)
            return copy_from_buffer(rope->buffer, &reader->buffer_offset, rope->buffer->size, destination,
                                    size);
        const RopeSplice *splice = &rope->splices.items[reader->splice_index];
        if (reader->buffer_offset < splice->offset)
            return copy_from_buffer(rope->buffer, &reader->buffer_offset, splice->offset, destination, size);
        if (reader->blob_offset == splice->blob->size) {
            reader->splice_index++;
            reader->blob_offset = 0;
        } else if (splice->is_base64)
            encode_next_block(reader, splice->blob);
        else
            return read_blob(reader, splice->blob, destination, size);
    }
}

InputStream *rope_open_stream(const Rope *rope) {
    RopeStream *reader = NEW(rope->arena, RopeStream);
    *reader = (RopeStream){
        .stream = {.read = read_rope, .size = (int64_t)rope_get_size(rope), .failure_reason = nullptr},
        .rope = rope,
        .encoded = buffer_new(rope->arena)};
    return &reader->stream;
}
