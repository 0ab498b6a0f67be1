// A hash map from byte strings to pointers, allocated in an arena. Insert with `hash_map_get_or_add(map,
// key)->value = value`. It cannot be iterated, so no result depends on its order.
#pragma once

#include "base/bytes.h"

typedef struct HashMapEntry {
    void *value;     // nullptr in a new entry
    size_t key_size; // of the key, in bytes
    char key[];      // followed by a zero byte
} HashMapEntry;

typedef struct {
    Arena *arena;              // owns the slots and the entries
    struct HashMapSlot *slots; // open addressing with linear probing
    size_t count, capacity;    // the numbers of entries and of slots; the latter is 0 or a power of 2
} HashMap;

// Returns an empty map. Allocates nothing.
static inline HashMap hash_map_new(Arena *arena) {
    return (HashMap){.arena = arena};
}

// Returns the entry for `key`, which is copied if the entry is new. Entries never move.
HashMapEntry *hash_map_get_or_add(HashMap *map, Bytes key);
// Returns the value for `key`, or nullptr.
void *hash_map_get(const HashMap *map, Bytes key);

// The bytes of `object` as a key. The object must have no padding.
#define HASH_KEY(object) ((Bytes){(const char *)&(object), sizeof(object)})
