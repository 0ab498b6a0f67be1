// A thread that syncs a file while it is still being written, so that the writer's own fdatasync has little
// left to do. Starting write-back is not enough: a disk may keep unsynced writes in its cache.
#pragma once

#include "base/arena.h"

typedef struct Flusher Flusher;

// Starts the thread, which ends with `arena`. `descriptor` must not be the one on which the writer syncs,
// since Linux reports a write error once to each descriptor.
Flusher *flusher_new(Arena *arena, int descriptor);
// Requests a sync, and returns immediately. Thread-safe.
void flusher_signal(Flusher *flusher);
