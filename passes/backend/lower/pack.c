// First-fit decreasing: largest first, each buffer takes the lowest gap between the conflicting buffers that
// are already placed. Buffers that end above the peak get a higher priority in the next round, and the best
// round is kept.
//
// The cost is proportional to the number of conflicts, which are pairs that are live at once. If there are
// too many, the long-lived buffers are placed separately: each reuses the offset of a dead buffer of the same
// size, or else takes a new offset.
#include "backend/lower/pack.h"

#include "backend/lower/pack_search.h"
#include "base/hash_map.h"

#include <stdlib.h>

// The budgets for conflicts and for work over all rounds are each a base plus an amount per buffer.
constexpr size_t BASE_CONFLICTS = 1 << 18;
constexpr size_t CONFLICTS_PER_BUFFER = 32;
constexpr size_t BASE_WORK = 1 << 18;
constexpr size_t WORK_PER_BUFFER = 64;
constexpr size_t MAX_ROUNDS = 200;
// A buffer is tiny if this many of its size fit in the target.
constexpr int64_t TINY_BUFFER_RATIO = 2048;

typedef struct Item {
    Lifetime *lifetime;
    int64_t bytes;                // aligned
    int64_t offset;               // -1 until it is placed
    double priority;              // higher priorities are placed first
    size_t overlap_count;         // the number of later buffers that start during its lifetime
    VEC(struct Item *) conflicts; // the buffers that are live at the same time
} Item;
typedef VEC(Item *) Items;

static int compare_ends(const void *left, const void *right) {
    const Lifetime *a = *(Lifetime *const *)left, *b = *(Lifetime *const *)right;
    return a->last != b->last ? COMPARE(a->last, b->last) : COMPARE(a, b);
}

Lifetime **pack_sort_by_end(Lifetimes lifetimes, Arena *scratch) {
    Lifetime **by_end = NEW_ARRAY(scratch, Lifetime *, lifetimes.count);
    for (size_t i = 0; i < lifetimes.count; i++) by_end[i] = &lifetimes.items[i];
    qsort(by_end, lifetimes.count, sizeof(Lifetime *), compare_ends);
    return by_end;
}

Peak pack_find_peak(Lifetimes lifetimes, int64_t alignment, Arena *scratch) {
    Peak peak = {};
    if (!lifetimes.count) return peak;
    Lifetime **by_end = pack_sort_by_end(lifetimes, scratch);
    int64_t live_bytes = 0;
    EACH (lifetime, lifetimes) {
        while ((*by_end)->last < lifetime->first) live_bytes -= pack_align_up((*by_end++)->bytes, alignment);
        live_bytes += pack_align_up(lifetime->bytes, alignment);
        if (live_bytes > peak.bytes) peak = (Peak){.bytes = live_bytes, .position = lifetime->first};
    }
    return peak;
}

// Returns the `overlap_count` above which a buffer is long-lived, so that the conflicts fit their budget.
static size_t find_overlap_limit(const Item *items, size_t count) {
    for (size_t overlap_limit = count;; overlap_limit /= 2) {
        size_t conflict_count = 0;
        for (size_t i = 0; i < count; i++)
            conflict_count += items[i].overlap_count <= overlap_limit ? items[i].overlap_count : 0;
        if (conflict_count <= CONFLICTS_PER_BUFFER * count + BASE_CONFLICTS) return overlap_limit;
    }
}

static Items *get_free_list(HashMap *free_lists, int64_t bytes) {
    HashMapEntry *entry = hash_map_get_or_add(free_lists, HASH_KEY(bytes));
    return entry->value = entry->value ? entry->value : NEW(free_lists->arena, Items);
}

// Places the long-lived buffers from offset 0, and returns the bytes that they occupy.
static int64_t place_long_lived(Item *items, Lifetimes lifetimes, Lifetime **by_end, size_t overlap_limit,
                                Arena *scratch) {
    HashMap free_lists = hash_map_new(scratch);
    int64_t end_offset = 0;
    for (Item *item = items; item < items + lifetimes.count; item++) {
        while ((*by_end)->last < item->lifetime->first) {
            Item *expired = &items[*by_end++ - lifetimes.items];
            Items *free_list =
                expired->overlap_count > overlap_limit ? get_free_list(&free_lists, expired->bytes) : nullptr;
            if (free_list) PUSH(scratch, *free_list, expired);
        }
        if (item->overlap_count <= overlap_limit) continue;
        Items *free_list = get_free_list(&free_lists, item->bytes);
        item->lifetime->offset = free_list->count ? POP(*free_list)->lifetime->offset : end_offset;
        end_offset = MAX(end_offset, item->lifetime->offset + item->bytes);
    }
    return end_offset;
}

static int compare_priorities(const void *left, const void *right) {
    const Item *a = *(Item *const *)left, *b = *(Item *const *)right;
    return a->priority != b->priority ? COMPARE(b->priority, a->priority) : COMPARE(a, b);
}

static int compare_offsets(const void *a, const void *b) {
    return COMPARE((*(Item *const *)a)->offset, (*(Item *const *)b)->offset);
}

// Runs one round of first fit, and returns the bytes that `items` occupy.
static int64_t place_first_fit(Items items) {
    int64_t end_offset = 0;
    qsort(items.items, items.count, sizeof(Item *), compare_priorities);
    EACH (item, items) (*item)->offset = -1;
    EACH (entry, items) {
        cancellation_check();
        Item *item = *entry;
        int64_t offset = 0;
        if (item->conflicts.count > 1)
            qsort(item->conflicts.items, item->conflicts.count, sizeof(Item *), compare_offsets);
        EACH (conflict, item->conflicts) {
            if ((*conflict)->offset >= offset + item->bytes) break;
            if ((*conflict)->offset >= 0) offset = MAX(offset, (*conflict)->offset + (*conflict)->bytes);
        }
        item->offset = offset;
        end_offset = MAX(end_offset, offset + item->bytes);
    }
    return end_offset;
}

static void place_short_lived(Items items, size_t conflict_count, int64_t base, Arena *scratch) {
    Lifetimes padded = {};
    EACH (item, items)
        PUSH(scratch, padded,
             (Lifetime){.first = (*item)->lifetime->first,
                        .last = (*item)->lifetime->last,
                        .bytes = (*item)->bytes});
    int64_t peak = pack_find_peak(padded, 1, scratch).bytes, best_end_offset = INT64_MAX;
    size_t round_count = 1 + (WORK_PER_BUFFER * items.count + BASE_WORK) / (conflict_count + items.count);
    for (size_t round = 0; round < MIN(round_count, MAX_ROUNDS) && best_end_offset > peak; round++) {
        int64_t end_offset = place_first_fit(items);
        EACH (item, items) {
            if (end_offset < best_end_offset) (*item)->lifetime->offset = base + (*item)->offset;
            if ((*item)->offset + (*item)->bytes > peak) (*item)->priority *= 1.5;
        }
        best_end_offset = MIN(best_end_offset, end_offset);
    }
}

static int64_t find_end_offset(Lifetimes lifetimes) {
    int64_t end_offset = 0;
    EACH (lifetime, lifetimes) end_offset = MAX(end_offset, lifetime->offset + lifetime->bytes);
    return end_offset;
}

static int64_t pack_first_fit(Lifetimes lifetimes, int64_t alignment, Arena *scratch) {
    size_t count = lifetimes.count, started_count = 0, conflict_count = 0;
    Item *items = NEW_ARRAY(scratch, Item, count);
    Lifetime **by_end = pack_sort_by_end(lifetimes, scratch);
    for (size_t i = 0; i < count; i++) {
        size_t index = (size_t)(by_end[i] - lifetimes.items);
        int64_t bytes = pack_align_up(by_end[i]->bytes, alignment);
        while (started_count < count && lifetimes.items[started_count].first <= by_end[i]->last)
            started_count++;
        items[index] = (Item){.lifetime = by_end[i],
                              .bytes = bytes,
                              .priority = (double)bytes,
                              .overlap_count = started_count - index - 1};
    }
    size_t overlap_limit = find_overlap_limit(items, count);
    Items short_lived = {};
    for (Item *item = items; item < items + count; item++) {
        if (item->overlap_count > overlap_limit) continue;
        PUSH(scratch, short_lived, item);
        for (Item *conflict = item + 1; conflict <= item + item->overlap_count; conflict++) {
            if (conflict->overlap_count > overlap_limit) continue;
            PUSH(scratch, item->conflicts, conflict);
            PUSH(scratch, conflict->conflicts, item);
            conflict_count++;
        }
    }
    int64_t base = place_long_lived(items, lifetimes, by_end, overlap_limit, scratch);
    if (short_lived.count) place_short_lived(short_lived, conflict_count, base, scratch);
    return find_end_offset(lifetimes);
}

// Tiny buffers multiply the alternatives of the search, so it first runs without them, and they are placed
// above the others. This takes at most three quarters of `*step_budget`.
static bool search_without_tiny_buffers(Lifetimes lifetimes, int64_t alignment, int64_t target_bytes,
                                        int64_t *step_budget, Arena *scratch) {
    Lifetimes tiny = {}, large = {};
    EACH (lifetime, lifetimes) {
        Lifetime copy = *lifetime;
        copy.owner = lifetime;
        PUSH(scratch, *(copy.bytes <= target_bytes / TINY_BUFFER_RATIO ? &tiny : &large), copy);
    }
    MATCH(tiny.count && large.count);
    int64_t large_bytes = (target_bytes - pack_first_fit(tiny, alignment, scratch)) / alignment * alignment,
            reserved_steps = *step_budget / 4;
    *step_budget -= reserved_steps;
    bool is_solved = pack_search_offsets(large, alignment, large_bytes, step_budget, scratch);
    *step_budget += reserved_steps;
    MATCH(is_solved);
    int64_t base = pack_align_up(find_end_offset(large), alignment);
    EACH (copy, large) ((Lifetime *)copy->owner)->offset = copy->offset;
    EACH (copy, tiny) ((Lifetime *)copy->owner)->offset = base + copy->offset;
    return true;
}

int64_t pack_lifetimes(Lifetimes lifetimes, int64_t alignment, int64_t target_bytes, int64_t *step_budget,
                       Arena *scratch) {
    int64_t end_offset = pack_first_fit(lifetimes, alignment, scratch);
    bool is_improved =
        end_offset > target_bytes &&
        (search_without_tiny_buffers(lifetimes, alignment, target_bytes, step_budget, scratch) ||
         pack_search_offsets(lifetimes, alignment, target_bytes, step_budget, scratch));
    return is_improved ? find_end_offset(lifetimes) : end_offset;
}
