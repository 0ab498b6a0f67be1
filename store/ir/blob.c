#include "ir/blob.h"

#include "base/vec.h"
#include "ir/file_store.h"

#include <pthread.h>
#include <stdatomic.h>

// Payloads up to this size may be written inline in database rows, so they must be in memory.
constexpr int MAX_ALWAYS_RESIDENT_BYTES = 1024;
// Hashing fewer bytes than this does not justify a second thread.
constexpr int MIN_PARALLEL_HASH_BYTES = 256 << 10;
// The size of the reads that hash or compare a file blob.
constexpr size_t BLOCK_BYTES = 32 << 10;
// The list of digests has to fit in a chunk.
constexpr size_t MAX_BLOB_BYTES = CHUNK_BYTES / sizeof(Digest) * CHUNK_BYTES;

static size_t count_chunks(const Blob *blob) {
    return blob->size <= CHUNK_BYTES ? 1 : (blob->size + CHUNK_BYTES - 1) / CHUNK_BYTES;
}

static size_t get_chunk_size(const Blob *blob, size_t index) {
    return MIN((size_t)CHUNK_BYTES, blob->size - index * CHUNK_BYTES);
}

static Bytes get_chunk_list(const Blob *blob) {
    return (Bytes){(const char *)blob->chunks, count_chunks(blob) * sizeof(Digest)};
}

static void allocate_chunk_list(Blob *blob) {
    size_t count = count_chunks(blob);
    blob->chunks = count == 1 ? &blob->digest : NEW_ARRAY(blob->arena, Digest, count);
}

static void finish_digest(Blob *blob) {
    if (count_chunks(blob) > 1) blob->digest = digest_compute(blob->chunks, get_chunk_list(blob).size);
    blob->is_hashed = true;
}

static bool write_blob_to_store(Weights *weights, Blob *blob, InputStream *stream) {
    ChunkStore *store = weights->store;
    allocate_chunk_list(blob);
    for (size_t i = 0; i < count_chunks(blob); i++) {
        cancellation_check();
        size_t size = get_chunk_size(blob, i);
        char *chunk = store->acquire_buffer(store);
        MATCH(stream_read_fully(stream, chunk, size) == size);
        blob->chunks[i] = digest_compute(chunk, size);
        store->put(store, &blob->chunks[i], size);
    }
    finish_digest(blob);
    if (count_chunks(blob) > 1) {
        memcpy(store->acquire_buffer(store), blob->chunks, get_chunk_list(blob).size);
        store->put(store, &blob->digest, get_chunk_list(blob).size);
    }
    blob->is_stored = true;
    return true;
}

Blob *blob_from_stream(Weights *weights, InputStream *stream, size_t size) {
    if (size > MAX_BLOB_BYTES)
        error_throw(ERROR_TOO_LARGE, "a tensor of %zu bytes is over the limit of %zu GiB", size,
                    MAX_BLOB_BYTES >> 30);
    bool is_over_budget =
        weights->store && size > MAX_ALWAYS_RESIDENT_BYTES && weights->resident_bytes + size > RESIDENT_BYTES;
    if (file_store_is_instance(weights->store) && (is_over_budget || size >= MIN_FILE_BLOB_BYTES)) {
        Blob *reference = file_store_refer_to_stream(weights, stream, size);
        if (reference) return reference;
        if (is_over_budget) return file_store_copy_stream(weights, stream, size);
    }
    Blob *blob = NEW(weights->arena, Blob);
    *blob = (Blob){.arena = weights->arena, .size = size};
    if (is_over_budget) return write_blob_to_store(weights, blob, stream) ? blob : nullptr;
    char *data = arena_alloc_raw(weights->arena, size);
    blob->data = data;
    weights->resident_bytes += size;
    return stream_read_fully(stream, data, size) == size ? blob : nullptr;
}

Blob *blob_from_bytes(Weights *weights, Bytes bytes) {
    return blob_from_stream(weights, stream_from_bytes(weights->arena, bytes), bytes.size);
}

Blob *blob_from_digest(Weights *weights, const Digest *digest, size_t size) {
    Blob blob = {
        .arena = weights->arena, .size = size, .is_hashed = true, .is_stored = true, .digest = *digest};
    return CLONE(weights->arena, &blob, 1);
}

static void hash_chunk(Blob *blob, size_t index) {
    size_t start = index * CHUNK_BYTES, size = get_chunk_size(blob, index);
    if (blob->data) {
        blob->chunks[index] = digest_compute(blob->data + start, size);
        return;
    }
    assert(blob_is_in_file(blob));
    Hasher hasher = hasher_new();
    char block[BLOCK_BYTES];
    for (size_t offset = 0; offset < size; offset += sizeof block) {
        size_t block_size = MIN(sizeof block, size - offset);
        file_store_read_blob(blob, start + offset, block, block_size);
        hasher_update(&hasher, block, block_size);
    }
    blob->chunks[index] = hasher_finish(&hasher);
}

const Digest *blob_get_digest(Blob *blob) {
    if (blob->is_hashed) return &blob->digest;
    allocate_chunk_list(blob);
    for (size_t i = 0; i < count_chunks(blob); i++) {
        cancellation_check();
        hash_chunk(blob, i);
    }
    finish_digest(blob);
    return &blob->digest;
}

// Compares two blobs of equal size, each of which is in memory or in a file.
static bool compare_blocks(Blob *a, Blob *b) {
    char blocks[2][BLOCK_BYTES];
    for (size_t offset = 0; offset < a->size; offset += BLOCK_BYTES) {
        size_t size = MIN(BLOCK_BYTES, a->size - offset);
        blob_read(&(Weights){}, a, offset, blocks[0], size);
        blob_read(&(Weights){}, b, offset, blocks[1], size);
        MATCH(memcmp(blocks[0], blocks[1], size) == 0);
    }
    return true;
}

bool blob_equal(Blob *a, Blob *b) {
    if (a == b || a->size != b->size) return a == b;
    if (a->data && b->data) return memcmp(a->data, b->data, a->size) == 0;
    if (!a->is_stored && !b->is_stored && !(a->is_hashed && b->is_hashed)) return compare_blocks(a, b);
    return memcmp(blob_get_digest(a), blob_get_digest(b), sizeof(Digest)) == 0;
}

void blob_read(Weights *weights, Blob *blob, size_t offset, void *destination, size_t size) {
    if (blob->data) {
        memcpy(destination, blob->data + offset, size);
        return;
    }
    if (blob_is_in_file(blob)) {
        file_store_read_blob(blob, offset, destination, size);
        return;
    }
    ChunkStore *store = weights->store;
    if (!blob->chunks) {
        allocate_chunk_list(blob);
        if (count_chunks(blob) > 1)
            store->get(store, &blob->digest, 0, blob->chunks, get_chunk_list(blob).size);
    }
    for (size_t copied_bytes = 0; copied_bytes < size;) {
        size_t position = offset + copied_bytes,
               read_size = MIN(size - copied_bytes, CHUNK_BYTES - position % CHUNK_BYTES);
        store->get(store, &blob->chunks[position / CHUNK_BYTES], position % CHUNK_BYTES,
                   (char *)destination + copied_bytes, read_size);
        copied_bytes += read_size;
    }
}

const void *blob_load(Weights *weights, Blob *blob, Arena *scratch) {
    if (blob->data) return blob->data;
    char *data = arena_alloc_raw(scratch, blob->size);
    blob_read(weights, blob, 0, data, blob->size);
    return data;
}

typedef struct {
    Blob *blob;
    size_t chunk_index;
    atomic_bool is_done;
} HashJob;

typedef struct {
    VEC(HashJob) jobs;
    atomic_size_t next_job;
    pthread_t thread;
} HashQueue;

// Runs the next unclaimed job. Returns false if there is none.
static bool run_next_job(HashQueue *queue) {
    size_t i = atomic_fetch_add(&queue->next_job, 1);
    MATCH(i < queue->jobs.count);
    HashJob *job = &queue->jobs.items[i];
    if (!job->is_done) hash_chunk(job->blob, job->chunk_index);
    job->is_done = true;
    return true;
}

static void *run_hash_thread(void *queue) {
    while (run_next_job(queue)) continue;
    return nullptr;
}

static void join_hash_thread(void *queue) {
    pthread_join(((HashQueue *)queue)->thread, nullptr);
}

void blob_visit_chunks(Blob *const *blobs, size_t count, ChunkVisitor *visit, void *context, Arena *scratch) {
    HashQueue *queue = NEW(scratch, HashQueue);
    size_t unhashed_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (!blobs[i]->is_hashed) allocate_chunk_list(blobs[i]);
        unhashed_bytes += blobs[i]->is_hashed ? 0 : blobs[i]->size;
        for (size_t chunk = 0; chunk < count_chunks(blobs[i]); chunk++)
            PUSH(scratch, queue->jobs,
                 (HashJob){.blob = blobs[i], .chunk_index = chunk, .is_done = blobs[i]->is_hashed});
    }
    if (unhashed_bytes >= MIN_PARALLEL_HASH_BYTES &&
        pthread_create(&queue->thread, nullptr, run_hash_thread, queue) == 0)
        arena_defer(scratch, join_hash_thread, queue);
    EACH (job, queue->jobs) {
        Blob *blob = job->blob;
        while (!job->is_done)
            if (!run_next_job(queue)) sched_yield();
        visit(context, &blob->chunks[job->chunk_index],
              (Bytes){blob->data + job->chunk_index * CHUNK_BYTES, get_chunk_size(blob, job->chunk_index)});
        if (job->chunk_index + 1 < count_chunks(blob)) continue;
        finish_digest(blob);
        if (count_chunks(blob) > 1) visit(context, &blob->digest, get_chunk_list(blob));
    }
}
