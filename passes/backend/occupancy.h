// An interval map from each byte of the workspace to its latest owner. Call occupancy_assign_range() in
// execution order, and read `evicted` after each call. Assigning n ranges takes O(n log n) time in total.
#pragma once

#include "base/vec.h"

typedef VEC(void *) RangeOwners;

typedef struct {
    Arena *arena;        // owns the ranges
    void *ranges;        // a tsearch() tree of disjoint ranges
    RangeOwners evicted; // the owner of each range that the latest assignment overlapped
} Occupancy;

// Returns an empty map, which lives as long as `arena`.
Occupancy *occupancy_new(Arena *arena);
// Assigns the bytes in [`start`, `end`) to `owner`, and sets `evicted`. An empty range changes no ownership.
void occupancy_assign_range(Occupancy *occupancy, int64_t start, int64_t end, void *owner);
