#include "backend/occupancy.h"

#include <search.h>

typedef struct {
    int64_t start, end;
    void *owner;
} Range;

// Overlapping ranges compare equal.
static int compare_ranges(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return (a->start >= b->end) - (b->start >= a->end);
}

// The ranges belong to the arena, so tdestroy() must not free them.
static void skip_range_release(void *) {
}

static void release_tree(void *occupancy) {
    tdestroy(((Occupancy *)occupancy)->ranges, skip_range_release);
}

Occupancy *occupancy_new(Arena *arena) {
    return arena_defer(arena, release_tree, CLONE(arena, &(Occupancy){.arena = arena}, 1));
}

static void add_range(Occupancy *occupancy, Range range) {
    if (range.start < range.end)
        arena_check_allocation(
            tsearch(CLONE(occupancy->arena, &range, 1), &occupancy->ranges, compare_ranges));
}

void occupancy_assign_range(Occupancy *occupancy, int64_t start, int64_t end, void *owner) {
    Range requested = {.start = start, .end = end, .owner = owner};
    occupancy->evicted.count = 0;
    for (Range **found; start < end && (found = tfind(&requested, &occupancy->ranges, compare_ranges));) {
        Range old = **found;
        tdelete(&old, &occupancy->ranges, compare_ranges);
        add_range(occupancy, (Range){.start = old.start, .end = start, .owner = old.owner});
        add_range(occupancy, (Range){.start = end, .end = old.end, .owner = old.owner});
        PUSH(occupancy->arena, occupancy->evicted, old.owner);
    }
    add_range(occupancy, requested);
}
