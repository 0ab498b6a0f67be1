#include "ir/blob_map.h"

typedef struct {
    size_t size;     // of the payload
    char bytes[128]; // from its middle, since many tensors start with padding
} Sample;

// The map has three kinds of key, of different sizes: a sample gives the first blob with that sample, whose
// own key is its address. Only the later, different blobs are hashed.
HashMapEntry *blob_map_get_or_add(HashMap *map, Weights *weights, Blob *blob) {
    Sample sample = {.size = blob->size};
    size_t sample_size = MIN(blob->size, sizeof sample.bytes);
    blob_read(weights, blob, (blob->size - sample_size) / 2, sample.bytes, sample_size);
    HashMapEntry *first = hash_map_get_or_add(map, HASH_KEY(sample));
    if (!first->value) first->value = blob;
    return hash_map_get_or_add(map, blob_equal(first->value, blob) ? HASH_KEY(first->value)
                                                                   : HASH_KEY(*blob_get_digest(blob)));
}
