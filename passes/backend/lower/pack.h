// Static memory allocation: assigns offsets to buffers so that no two that are live at once overlap. Fill in
// Lifetimes in ascending order of `first`, call pack_lifetimes(), and read each `offset`.
#pragma once

#include "base/vec.h"

typedef struct {
    uint32_t first, last; // the positions between which the buffer is live, inclusive
    int64_t bytes;        // its size, before alignment
    int64_t offset;       // set by pack_lifetimes()
    void *owner;          // for the caller's use
} Lifetime;
typedef VEC(Lifetime) Lifetimes;

typedef struct {
    int64_t bytes;     // the maximum number of bytes that are live at once
    uint32_t position; // the first position with that many
} Peak;

// Sets each `offset` to a multiple of `alignment`, and returns the end of the highest buffer. If first fit
// exceeds `target_bytes`, searches for offsets within it, and subtracts the steps from `*step_budget`.
int64_t pack_lifetimes(Lifetimes lifetimes, int64_t alignment, int64_t target_bytes, int64_t *step_budget,
                       Arena *scratch);
// Returns the peak, with each size rounded up to a multiple of `alignment`.
Peak pack_find_peak(Lifetimes lifetimes, int64_t alignment, Arena *scratch);

// Returns pointers to `lifetimes` in ascending order of `last`.
Lifetime **pack_sort_by_end(Lifetimes lifetimes, Arena *scratch);

// Rounds `bytes` up to a multiple of `alignment`, which need not be a power of two.
static inline int64_t pack_align_up(int64_t bytes, int64_t alignment) {
    return (bytes + alignment - 1) / alignment * alignment;
}
