#include "base/hash_map.h"

#include <xxhash.h>

typedef struct HashMapSlot {
    uint64_t hash;
    HashMapEntry *entry;
} HashMapSlot;

// The seed is an address, which differs per process, so that a file cannot be crafted to cause collisions.
static uint64_t hash_key(Bytes key) {
    static const char seed_object;
    return XXH3_64bits_withSeed(key.data, key.size, (uintptr_t)&seed_object);
}

static HashMapSlot *find_slot(const HashMap *map, Bytes key, uint64_t hash) {
    for (size_t index = hash;; index++) {
        HashMapSlot *slot = &map->slots[index & (map->capacity - 1)];
        if (!slot->entry) return slot;
        if (slot->hash == hash && bytes_equal((Bytes){slot->entry->key, slot->entry->key_size}, key))
            return slot;
    }
}

static void grow_map(HashMap *map) {
    size_t capacity = map->capacity ? 4 * map->capacity : 16;
    HashMapSlot *slots = NEW_ARRAY(map->arena, HashMapSlot, capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        if (!map->slots[i].entry) continue;
        size_t index = map->slots[i].hash;
        while (slots[index & (capacity - 1)].entry) index++;
        slots[index & (capacity - 1)] = map->slots[i];
    }
    map->slots = slots;
    map->capacity = capacity;
}

HashMapEntry *hash_map_get_or_add(HashMap *map, Bytes key) {
    if (3 * map->count >= 2 * map->capacity) grow_map(map);
    uint64_t hash = hash_key(key);
    HashMapSlot *slot = find_slot(map, key, hash);
    if (slot->entry) return slot->entry;
    HashMapEntry *entry = arena_alloc_raw(map->arena, sizeof(HashMapEntry) + key.size + 1);
    *entry = (HashMapEntry){.key_size = key.size};
    if (key.size) memcpy(entry->key, key.data, key.size);
    entry->key[key.size] = 0;
    *slot = (HashMapSlot){.hash = hash, .entry = entry};
    map->count++;
    return entry;
}

void *hash_map_get(const HashMap *map, Bytes key) {
    if (!map->count) return nullptr;
    HashMapEntry *entry = find_slot(map, key, hash_key(key))->entry;
    return entry ? entry->value : nullptr;
}
