// The files through which job.c and job_worker.c communicate. Each format takes the rank.
//
// A task is a JSON object with "model", "is_plan", "bfloat16_inputs", the names of the "outputs", and
// "sessions". Each session loads the model and has "runs", an optional "seed", and optionally the name of a
// "trace" file. Each run has the names of its "inputs" and "outputs" files, and a "count" of repetitions.
#pragma once

#include "formats/archive/npz.h"

#define JOB_TASK_FILE "task%zu.json"
#define JOB_INPUTS_FILE "inputs%zu.npz"
#define JOB_OUTPUTS_FILE "outputs%zu.npz"
#define JOB_TRACE_FILE "trace%zu.json"

// Reads the file `path`. A zero byte follows `*text`.
[[nodiscard]] bool job_read_text(Arena *arena, const char *path, Bytes *text, Error *error);
// Appends the arrays of the .npz file `path` to `arrays`.
[[nodiscard]] bool job_read_arrays(Arena *arena, const char *path, NpzArrays *arrays, Error *error);
// Creates the file `path`, which must not exist.
[[nodiscard]] bool job_write_file(const char *path, InputStream *contents, Error *error);
