// A bounded, deterministic search for buffer offsets within a capacity, for the cases that first fit misses.
#pragma once

#include "backend/lower/pack.h"

// Searches for offsets, in multiples of `alignment`, at which no buffer ends beyond `capacity`. On success,
// sets each `offset`; otherwise changes none. Subtracts its steps from `*step_budget`, and gives up when that
// is exhausted. A step is one visit of a buffer or of a part of its lifetime.
[[nodiscard]] bool pack_search_offsets(Lifetimes lifetimes, int64_t alignment, int64_t capacity,
                                       int64_t *step_budget, Arena *scratch);
