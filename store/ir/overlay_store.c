#include "ir/overlay_store.h"

#include "base/hash_map.h"

typedef struct {
    ChunkStore store;
    ChunkStore *backing_store;
    char *buffer;
    HashMap chunks; // by digest
} OverlayChunkStore;

static char *acquire_buffer(ChunkStore *store) {
    OverlayChunkStore *overlay = (OverlayChunkStore *)store;
    if (!overlay->buffer) overlay->buffer = arena_alloc_raw(overlay->chunks.arena, CHUNK_BYTES);
    return overlay->buffer;
}

static void put_chunk(ChunkStore *store, const Digest *digest, size_t size) {
    OverlayChunkStore *overlay = (OverlayChunkStore *)store;
    HashMapEntry *entry = hash_map_get_or_add(&overlay->chunks, HASH_KEY(*digest));
    if (!entry->value) entry->value = arena_copy(overlay->chunks.arena, overlay->buffer, size);
}

static void get_chunk(ChunkStore *store, const Digest *digest, size_t offset, void *destination,
                      size_t size) {
    OverlayChunkStore *overlay = (OverlayChunkStore *)store;
    const char *chunk = hash_map_get(&overlay->chunks, HASH_KEY(*digest));
    if (chunk)
        memcpy(destination, chunk + offset, size);
    else
        overlay->backing_store->get(overlay->backing_store, digest, offset, destination, size);
}

void overlay_store_attach(Weights *weights) {
    OverlayChunkStore store = {
        .store = {.acquire_buffer = acquire_buffer, .put = put_chunk, .get = get_chunk},
        .backing_store = weights->store,
        .chunks = hash_map_new(weights->arena)};
    weights->store = CLONE(weights->arena, &store, 1);
}
