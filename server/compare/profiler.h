// Measures a graph in the worker process: call profiler_open(), profiler_add_inputs() for each stored input,
// and profiler_finish(). profile_matching.h reads the result.
#pragma once

#include "compare/comparator.h"

typedef struct Profiler Profiler;

typedef struct {
    Bytes statistics;     // for profile_match_graph()
    int64_t sample_count; // the input sets that were run
    const double *flops;  // in the first sample, by id of a layer of the graph; NaN if unknown
} ProfilerResult;

// Prepares to measure `model`, which is from test_model_flatten() and is modified. Of `settings`, only the
// limits apply. The worker ends with `arena`.
[[nodiscard]] bool profiler_open(Arena *arena, CompareSettings settings, const TestModel *model,
                                 Profiler **result, Error *error);
// Runs the samples of `inputs`, which is as for compare_parse_stored_inputs(). The first sample is also
// timed.
[[nodiscard]] bool profiler_add_inputs(Profiler *profiler, Bytes inputs, Error *error);
// Sets `*result`, in the profiler's arena. At least one input must have been added.
[[nodiscard]] bool profiler_finish(Profiler *profiler, ProfilerResult *result, Error *error);
