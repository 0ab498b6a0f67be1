// Vector clocks. A stream's clock says, for each other stream, up to which position its work is certain to
// have finished. Positions start at 1. Clocks are immutable, so an event keeps the one that it was sent with.
#pragma once

#include "base/arena.h"

typedef const uint32_t *VectorClock;

typedef struct {
    Arena *arena;         // owns the clocks
    int stream_count;     // the length of `current` and of each clock
    VectorClock *current; // by stream
} StreamClocks;

// Returns a zero clock for each stream.
StreamClocks stream_clocks_new(Arena *arena, int stream_count);
// Records that `stream` waits for the work up to `position` on stream `sender`, whose clock then was
// `sender_clock`. Returns the new clock of `stream`.
VectorClock stream_clocks_record_wait(StreamClocks *clocks, int stream, int sender, uint32_t position,
                                      VectorClock sender_clock);
