// Runs a plan in ONNX Runtime, in this process, with the interface of runtime_run_model(). The ranks of a
// sharded graph are threads, each with its own executor, and they share the weights.
#pragma once

#include "executor/executor.h"

typedef struct PlanRunner PlanRunner;

// Runs Init on every rank. `runtime` and `program` must outlive `arena`. options.rank is ignored.
[[nodiscard]] bool plan_runner_open(Arena *arena, const Runtime *runtime, const Program *program,
                                    ExecutorOptions options, PlanRunner **result, Error *error);
// As plan_runner_open(), for the export `text`, with the streams as threads.
[[nodiscard]] bool plan_runner_load(Arena *arena, const Runtime *runtime, Bytes text, PlanRunner **result,
                                    Error *error);
// Runs Main on every rank, and fills in `outputs`, whose names must be set, with those of rank 0.
[[nodiscard]] bool plan_runner_run(Arena *arena, PlanRunner *runner, RuntimeValues inputs,
                                   RuntimeValues outputs, Error *error);
// Runs DeInit on every rank. Clearing the arena releases everything without this call too.
[[nodiscard]] bool plan_runner_close(PlanRunner *runner, Error *error);
