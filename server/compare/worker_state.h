// The state that the files of the worker process share. Other code includes worker.h instead.
#pragma once

#include "compare/accumulator.h"
#include "compare/input_generator.h"
#include "executor/plan_runner.h"

// One set of inputs, with the reference's outputs.
typedef struct {
    Arena *arena;             // owns the values
    InputCandidate candidate; // from which the inputs were generated
    RuntimeValues inputs, outputs;
    int64_t non_finite_count; // among the model's own outputs
} Sample;

typedef struct {
    Arena *arena;                    // lives as long as the process
    Runtime *runtime;                // nullptr before the first request
    VEC(Sample) samples;             // that "choose" has kept
    TensorAccumulator *accumulators; // of "profile", by index in "outputs"
    Arena *model_arena;              // owns the next four fields
    Bytes onnx, external;            // the model that was sent last
    RuntimeModel *model;             // nullptr until it is loaded
    PlanRunner *plan;                // is loaded instead of `model` if `onnx` holds a plan
    // Of the current request.
    Arena *scratch;
    json_t *request;
    InputGenerator generator; // its arena also owns new samples
    Buffer *out;              // the response, an open JSON object
} Worker;

// Runs the model, and sets `*outputs` to the request's "outputs", in `arena`.
[[nodiscard]] bool worker_run_model(const Worker *worker, Arena *arena, RuntimeValues inputs,
                                    RuntimeValues *outputs, Error *error);

// Receives a sample that the model has run on, and becomes the owner of its arena.
typedef bool SampleConsumer(Worker *worker, const Sample *sample, Error *error);
// Passes each sample that the request describes to `consume`, and writes "samples".
[[nodiscard]] bool worker_choose_samples(Worker *worker, SampleConsumer *consume, Error *error);

// Fails if the request supplies only some of the inputs, or one with a NaN.
[[nodiscard]] bool worker_check_calibration_inputs(const Worker *worker, Error *error);
// The tasks "time", "profile" and "statistics".
[[nodiscard]] bool worker_time_nodes(Worker *worker, Error *error);
[[nodiscard]] bool worker_profile_samples(Worker *worker, Error *error);
[[nodiscard]] bool worker_write_statistics(Worker *worker, Error *error);
