// A growable array in an arena. Declare one with VEC(Type), append with PUSH, and iterate with EACH. A zeroed
// vector is empty. PUSH invalidates pointers to the items.
#pragma once

#include "base/arena.h"

#include <string.h>

#define VEC(Type)               \
    struct {                    \
        Type *items;            \
        size_t count, capacity; \
    }

// Returns `items`, or a larger copy if there is no capacity for one more item. Only for PUSH.
static inline void *vec_reserve_item(Arena *arena, void *items, size_t count, size_t *capacity,
                                     size_t item_size) {
    if (count < *capacity) return items;
    *capacity = count ? 2 * count : 4;
    void *larger = arena_alloc_raw(arena, *capacity * item_size);
    return count ? memcpy(larger, items, count * item_size) : larger;
}

// Appends an item. The expression for the item must not modify the same vector.
#define PUSH(arena, vec, ...)                                                                        \
    do {                                                                                             \
        (vec).items =                                                                                \
            vec_reserve_item(arena, (vec).items, (vec).count, &(vec).capacity, sizeof *(vec).items); \
        (vec).items[(vec).count] = (__VA_ARGS__);                                                    \
        (vec).count++;                                                                               \
    } while (0)

#define POP(vec) ((vec).items[--(vec).count])
#define LAST(vec) ((vec).items[(vec).count - 1])

// Iterates with a pointer to each item of any struct that has `items` and `count`.
#define EACH(item, vec) \
    for (typeof(*(vec).items) *item = (vec).items; item && item < (vec).items + (vec).count; item++)
