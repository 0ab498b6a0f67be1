// Finds a topological order of tasks in which few bytes are live at once. Fill in Tasks and their buffers,
// and call peak_order_minimise(). The result is deterministic, and the time is near-linear.
#pragma once

#include "base/vec.h"

typedef struct Task Task;
typedef VEC(Task *) Tasks;

// A buffer, which is live from the task that writes it to the last one that reads it.
typedef struct {
    int64_t bytes;           // its size, or an estimate
    bool is_static;          // it is in the workspace
    uint32_t last_position;  // internal: the position of its last reader, from 1; 0 if it has none
    uint64_t window_readers; // internal: the set of its readers in the current window
} TaskBuffer;

typedef struct {
    TaskBuffer *buffer;
    bool can_overwrite; // if the task is the last reader, its output takes over the memory
} TaskRead;

struct Task {
    void *owner;               // for the caller's use
    Tasks predecessors;        // the tasks that must precede it
    VEC(TaskRead) reads;       // one for each distinct buffer
    VEC(TaskBuffer *) outputs; // the buffers that it writes
    uint32_t position;         // internal: its index in the current order
};

// Reorders `tasks`, which must be in topological order, if that lowers the peak and does not raise the peak
// of the static buffers. Returns whether it did. While the latter exceeds `capacity`, the search is wider.
bool peak_order_minimise(Tasks tasks, int64_t capacity, Arena *scratch);
