// Runs a plan by its tables, on one device. Call executor_open(), executor_run_main() for each inference, and
// executor_close(). It knows no operator: those are the backend's.
//
// It checks what it executes, so a plan that `check-plan` would reject fails where the defect shows: an
// operand that is not ready, a wait without a send, a buffer that is too small, a leak or a double release.
#pragma once

#include "executor/backend.h"
#include "executor/program.h"
#include "executor/timeline.h"

typedef struct {
    // If set, ready instructions run in a random order, streams lag randomly behind the host on its thread,
    // and new memory is poisoned. Otherwise the order is by priority, and each stream is a thread.
    bool is_random;
    uint64_t seed;      // reproduces a random order
    int64_t rank;       // the device id, if the graph is sharded
    Timeline *timeline; // receives the stages and the streams' work; may be nullptr
} ExecutorOptions;

typedef struct Executor Executor;

// Runs Init. `program` and `backend` must outlive `arena`, which owns the threads and the memory.
[[nodiscard]] bool executor_open(Arena *arena, const Program *program, Backend *backend,
                                 ExecutorOptions options, Executor **result, Error *error);
// Runs Main, and fills in the tensors of `outputs`, whose names must be set, in `arena`. It can be called
// again after a failure.
[[nodiscard]] bool executor_run_main(Arena *arena, Executor *executor, RuntimeValues inputs,
                                     RuntimeValues outputs, Error *error);
// Runs DeInit. Fails if that leaves a resource of Init.
[[nodiscard]] bool executor_close(Executor *executor, Error *error);
