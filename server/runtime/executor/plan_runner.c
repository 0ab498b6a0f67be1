#include "executor/plan_runner.h"

#include "executor/ort_backend.h"

#include <pthread.h>

typedef struct {
    Communicator *communicator;
    size_t index;
    Executor *executor;
    // Of the current run.
    Arena *arena; // only rank 0 has outputs
    RuntimeValues inputs, outputs;
    pthread_t thread;
    bool has_thread, has_succeeded;
    Error error;
} RunnerRank;

struct PlanRunner {
    Communicator *communicator;
    size_t count;
    RunnerRank *items;
};

bool plan_runner_open(Arena *arena, const Runtime *runtime, const Program *program, ExecutorOptions options,
                      PlanRunner **result, Error *error) {
    PlanRunner *runner = *result = NEW(arena, PlanRunner);
    size_t rank_count = (size_t)program->rank_count;
    *runner = (PlanRunner){.communicator = communicator_new(arena, rank_count),
                           .count = rank_count,
                           .items = NEW_ARRAY(arena, RunnerRank, rank_count)};
    for (size_t index = 0; index < rank_count; index++) {
        RunnerRank *rank = &runner->items[index];
        Arena *rank_arena = arena_new_child(arena);
        *rank = (RunnerRank){.communicator = runner->communicator, .index = index};
        options.rank = (int64_t)index;
        Backend *backend = ort_backend_new(rank_arena, runtime, program->opsets, runner->communicator, index);
        TRY(executor_open(rank_arena, program, backend, options, &rank->executor, error));
    }
    return true;
}

bool plan_runner_load(Arena *arena, const Runtime *runtime, Bytes text, PlanRunner **result, Error *error) {
    const Program *program;
    PlanRunner *runner;
    TRY(program_read(arena, text, &program, error) &&
        plan_runner_open(arena, runtime, program, (ExecutorOptions){}, &runner, error));
    *result = runner;
    return true;
}

static bool run_main(void *context, Error *error) {
    const RunnerRank *rank = context;
    return executor_run_main(rank->arena, rank->executor, rank->inputs, rank->outputs, error);
}

static void *run_rank(void *context) {
    RunnerRank *rank = context;
    rank->has_succeeded = error_try(run_main, rank, &rank->error);
    communicator_leave(rank->communicator, rank->index);
    return nullptr;
}

static void start_rank(RunnerRank *rank) {
    rank->has_thread = !pthread_create(&rank->thread, nullptr, run_rank, rank);
    if (rank->has_thread) return;
    rank->has_succeeded = fail(&rank->error, ERROR_INTERNAL, "cannot start the rank's thread");
    communicator_leave(rank->communicator, rank->index);
}

// Returns the rank whose failure caused those of the others, or nullptr.
static const RunnerRank *find_failed_rank(const PlanRunner *runner) {
    const RunnerRank *abandoned = nullptr;
    EACH (rank, *runner) {
        if (rank->has_succeeded) continue;
        if (!communicator_was_abandoned(runner->communicator, rank->index)) return rank;
        abandoned = rank;
    }
    return abandoned;
}

bool plan_runner_run(Arena *arena, PlanRunner *runner, RuntimeValues inputs, RuntimeValues outputs,
                     Error *error) {
    communicator_reset(runner->communicator);
    runner->items->arena = arena;
    runner->items->outputs = outputs;
    EACH (rank, *runner) {
        rank->inputs = inputs;
        if (rank->index) start_rank(rank);
    }
    run_rank(runner->items);
    EACH (rank, *runner)
        if (rank->has_thread) pthread_join(rank->thread, nullptr);
    const RunnerRank *failed = find_failed_rank(runner);
    if (!failed) return true;
    *error = failed->error;
    return runner->count > 1 && fail_with_context(error, "rank %zu", failed->index);
}

bool plan_runner_close(PlanRunner *runner, Error *error) {
    EACH (rank, *runner) TRY(executor_close(rank->executor, error));
    return true;
}
