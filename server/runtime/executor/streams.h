// Queues of tasks that run in order, behind the host thread that fills them. Each stream is a thread. With a
// random generator there are no threads: the host runs the tasks itself, after random delays, so that a seed
// reproduces an interleaving. All functions are for the host thread.
#pragma once

#include "base/arena.h"

// The position in a stream after its first `task_count` tasks.
typedef struct {
    size_t stream;       // the index of the stream
    uint64_t task_count; // 0 is always reached
} StreamPosition;

// To define a task, make this the first member of a struct.
typedef struct StreamTask StreamTask;
struct StreamTask {
    // Does the work; may be nullptr. After a failure on any stream, tasks are released without being run.
    bool (*run)(StreamTask *task, Arena *scratch, Error *error);
    void (*release)(StreamTask *task); // frees the task
    StreamPosition dependency;         // must be reached before the task runs
    StreamTask *next;                  // belongs to the queue
};

// The state of erand48().
typedef struct {
    unsigned short state[3];
} RandomGenerator;

// Returns a generator whose sequence depends only on `seed`.
RandomGenerator random_generator_new(uint64_t seed);
// Returns a number below `limit`, which must be positive.
size_t random_generator_choose_index(RandomGenerator *random, size_t limit);

typedef struct Streams Streams;

// Returns `count` streams, which discard their remaining tasks and end with `arena`. `random` may be nullptr.
Streams *streams_new(Arena *arena, size_t count, RandomGenerator *random);
// Appends `task` to stream `index`, and takes its ownership. Waits if the stream is far behind.
void streams_enqueue_task(Streams *streams, size_t index, StreamTask *task);
// Returns the position after the last task of `stream`.
StreamPosition streams_get_end(const Streams *streams, size_t stream);
// Waits until `stream` is empty. Fails with the first error of a task on any stream.
[[nodiscard]] bool streams_synchronize(Streams *streams, size_t stream, Error *error);
// Likewise for all streams.
[[nodiscard]] bool streams_synchronize_all(Streams *streams, Error *error);
// Discards the tasks that have not started, waits for the others, and clears the error.
void streams_reset(Streams *streams);
// Runs a random number of tasks, if the streams have a random generator.
void streams_advance_randomly(Streams *streams);
