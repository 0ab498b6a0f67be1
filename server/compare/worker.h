// The worker process that runs models. Tensors never leave it, so the server's memory use does not depend on
// them.
//
// A request is three messages: a JSON object, a model, and its external data. The object has "task",
// "timeout_ms", "memory_mb", "feeds" (the dtypes of the model's inputs, by name) and "outputs". With
// "reuses_model", the other two messages are empty, and the model is that of the previous request. The tasks
// are:
//
// "choose" finds input samples that the model runs on, from "input_specs", "samples" and "settings", and
// adds them to those that it keeps with the outputs. The response has "samples", the free sizes of each.
//
// "expect" recomputes the kept outputs. With "sample", it first discards all other samples.
//
// "compare" responds with "outputs": the distance of each from the kept output with the same index, given
// "tolerance" or "max_error".
//
// "time" chooses a sample likewise, and responds with its "shapes" and the "durations" of the nodes by id,
// given "node_count" and "trace_prefix". Index 0 has the time of the nodes that the runtime created.
//
// "profile" chooses samples likewise, and accumulates the statistics of "outputs" instead of keeping them.
// Only the first "output_count" are the model's own. "statistics" responds with them, as encoded
// Measurements.
//
// Those two, and "choose" with "is_calibration", reject inputs that are supplied only in part or with a NaN.
//
// If the model cannot be run, the response has only "unrunnable", the reason.
#pragma once

#include "base/arena.h"

#define MODEL_WORKER_COMMAND "model-worker"

// For "time", the name of each node starts with this character and its id.
constexpr char TIMED_NODE_PREFIX = '#';

// The worker's main function, which the program must run when its only argument is MODEL_WORKER_COMMAND.
bool model_worker_serve(Arena *arena);
