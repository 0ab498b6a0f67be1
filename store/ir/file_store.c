#include "ir/file_store.h"

#include "base/file_range.h"
#include "base/hash_map.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// A model may have more data files than a process can keep open. The payloads of the others are copied.
static constexpr size_t MAX_OPEN_FILE_COUNT = 128;

typedef struct {
    Blob blob;
    FilePosition start;
} FileBlob;

// The chunk that starts at `offset` of `blob`.
typedef struct {
    Blob *blob;
    size_t offset;
} IndexedChunk;

typedef struct {
    ChunkStore store;
    Arena *arena;
    HashMap descriptors;    // of the open input files, by device and inode
    HashMap chunks;         // IndexedChunk by digest
    FilePosition spool_end; // of the temporary file; the descriptor is -1 until it is needed
    char *buffer;           // CHUNK_BYTES, allocated with the temporary file
} FileStore;

static void read_chunk(ChunkStore *store, const Digest *digest, size_t offset, void *destination,
                       size_t size) {
    const IndexedChunk *chunk = hash_map_get(&((FileStore *)store)->chunks, HASH_KEY(*digest));
    if (!chunk)
        error_throw(ERROR_INTERNAL, "the database lacks the weights %s", digest_to_hex(digest).string);
    blob_read(&(Weights){.store = store}, chunk->blob, chunk->offset + offset, destination, size);
}

ChunkStore *file_store_new(Arena *arena) {
    FileStore *self = NEW(arena, FileStore);
    *self = (FileStore){.store = {.get = read_chunk},
                        .arena = arena,
                        .descriptors = hash_map_new(arena),
                        .chunks = hash_map_new(arena),
                        .spool_end = {.descriptor = -1}};
    return &self->store;
}

bool file_store_is_instance(const ChunkStore *store) {
    return store && store->get == read_chunk;
}

// Returns the store's own descriptor of the file `descriptor`, or -1 if it cannot open another.
static int retain_file(FileStore *self, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status)) return -1;
    const uint64_t file_id[] = {status.st_dev, status.st_ino};
    const int *retained = hash_map_get(&self->descriptors, HASH_KEY(file_id));
    if (retained) return *retained;
    if (self->descriptors.count == MAX_OPEN_FILE_COUNT) return -1;
    int duplicate = arena_own_file(self->arena, fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    hash_map_get_or_add(&self->descriptors, HASH_KEY(file_id))->value = CLONE(self->arena, &duplicate, 1);
    return duplicate;
}

static Blob *create_file_blob(Weights *weights, FilePosition start, size_t size) {
    FileBlob blob = {.blob = {.arena = weights->arena, .size = size}, .start = start};
    return CLONE(weights->arena, &blob, 1);
}

Blob *file_store_refer_to_stream(Weights *weights, InputStream *stream, size_t size) {
    FilePosition start;
    if (!stream_skip_file_range(stream, 0, &start)) return nullptr;
    int descriptor = retain_file((FileStore *)weights->store, start.descriptor);
    if (descriptor < 0 || !stream_skip_file_range(stream, size, &start)) return nullptr;
    return create_file_blob(weights, (FilePosition){descriptor, start.offset}, size);
}

static void open_spool(FileStore *self) {
    const char *directory = file_get_temp_directory();
    char *path = arena_printf(self->arena, "%s/passbook-XXXXXX", directory);
    self->buffer = arena_alloc_raw(self->arena, CHUNK_BYTES);
    self->spool_end.descriptor = arena_own_file(self->arena, mkostemp(path, O_CLOEXEC));
    if (self->spool_end.descriptor < 0)
        error_throw(ERROR_INTERNAL, "cannot create a temporary file for weights in %s: %s", directory,
                    strerror(errno));
    unlink(path);
}

static void append_to_spool(FileStore *self, size_t size) {
    for (size_t offset = 0; offset < size;) {
        ssize_t written =
            pwrite(self->spool_end.descriptor, self->buffer + offset, size - offset, self->spool_end.offset);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0)
            error_throw(ERROR_INTERNAL, "cannot write weights to a temporary file in %s: %s",
                        file_get_temp_directory(), strerror(errno));
        offset += (size_t)written;
        self->spool_end.offset += written;
    }
}

Blob *file_store_copy_stream(Weights *weights, InputStream *stream, size_t size) {
    FileStore *self = (FileStore *)weights->store;
    if (self->spool_end.descriptor < 0) open_spool(self);
    FilePosition start = self->spool_end;
    for (size_t offset = 0; offset < size; offset += CHUNK_BYTES) {
        cancellation_check();
        size_t chunk_size = MIN((size_t)CHUNK_BYTES, size - offset);
        if (stream_read_fully(stream, self->buffer, chunk_size) != chunk_size) return nullptr;
        append_to_spool(self, chunk_size);
    }
    return create_file_blob(weights, start, size);
}

static void index_chunk(FileStore *self, const Digest *digest, IndexedChunk chunk) {
    hash_map_get_or_add(&self->chunks, HASH_KEY(*digest))->value = CLONE(self->arena, &chunk, 1);
}

void file_store_index_blob(ChunkStore *store, Blob *blob) {
    FileStore *self = (FileStore *)store;
    const Digest *digest = blob_get_digest(blob);
    if (blob->size <= CHUNK_BYTES) {
        index_chunk(self, digest, (IndexedChunk){.blob = blob});
        return;
    }
    size_t count = 0;
    for (; count * CHUNK_BYTES < blob->size; count++)
        index_chunk(self, &blob->chunks[count], (IndexedChunk){.blob = blob, .offset = count * CHUNK_BYTES});
    Blob chunk_list = {.size = count * sizeof(Digest), .data = (const char *)blob->chunks};
    index_chunk(self, digest, (IndexedChunk){.blob = CLONE(self->arena, &chunk_list, 1)});
}

void file_store_read_blob(const Blob *blob, size_t offset, void *destination, size_t size) {
    FilePosition start = ((const FileBlob *)blob)->start;
    for (size_t copied_bytes = 0; copied_bytes < size;) {
        ssize_t read_size = pread(start.descriptor, (char *)destination + copied_bytes, size - copied_bytes,
                                  start.offset + (int64_t)(offset + copied_bytes));
        if (read_size < 0 && errno == EINTR) continue;
        if (read_size <= 0)
            error_throw(ERROR_INVALID, "cannot read weights from the input: %s",
                        read_size ? strerror(errno) : "the file was truncated while it was in use");
        copied_bytes += (size_t)read_size;
    }
}
