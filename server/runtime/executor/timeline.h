// The measured timeline of an execution, in the Trace Event format. Any thread may add to it.
#pragma once

#include "base/bytes.h"

// The track of a rank's host thread. Stream s is track s.
constexpr int64_t TIMELINE_HOST_TRACK = -1;

// An interval on one track. Its strings must outlive the timeline's last use.
typedef struct {
    const char *name;     // the compute node or the stage
    const char *category; // the kernel, or "stage"
    const char *op;       // may be nullptr
    int64_t rank, track;  // the process and the thread in a viewer
    int64_t sequence;     // counts the instructions in the order in which the host executed them
    double start_ms;      // from clock_get_ms()
} TimelineSlice;

typedef struct Timeline Timeline;

// Returns an empty timeline whose time 0 is `origin_ms`, from clock_get_ms().
Timeline *timeline_new(Arena *arena, double origin_ms);
// Adds `slice`, which ends now. Does nothing if `timeline` is nullptr.
void timeline_add_slice(Timeline *timeline, TimelineSlice slice);
// Returns the JSON text. It also has the peak resident memory of this process.
Bytes timeline_format(Arena *arena, const Timeline *timeline, int64_t process_rank);
// Returns one timeline with the events of the `count` texts in `parts`.
[[nodiscard]] bool timeline_merge(Arena *arena, const Bytes *parts, size_t count, Bytes *merged,
                                  Error *error);
