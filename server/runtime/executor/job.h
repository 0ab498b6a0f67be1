// Runs an export in worker processes: one for a plain model or a plan, or one for each rank under mpirun.
// Call job_create(), job_add_file() for each file of the export, and job_run(). The workers exchange files
// with the command line through a temporary directory.
#pragma once

#include "formats/archive/npz.h"

// The hidden subcommand of a worker. Its argument is the job's directory.
#define JOB_WORKER_COMMAND "execute-worker"

typedef struct {
    Arena *arena;          // removes the directory, as does a signal that terminates the process
    const char *directory; // absolute
    const char *mpirun;    // its path; nullptr for a plain model
    const char *hostfile;  // nullptr to run on this machine
    bool is_plan;          // the model is in format=plan
    bool is_random;        // a plan runs in the random order of `seed`
    int64_t seed;          // valid if `is_random`
    int64_t run_count;     // the number of inferences, of which the last gives the outputs
    bool is_traced;        // job_run() sets `trace`
    Bytes trace;           // the timeline of all ranks
    Error *error;          // receives the failure of any call
} Job;

typedef struct {
    const char *model;       // the name of its ONNX file or plan
    NpzArrays inputs;        // already sliced
    json_t *bfloat16_inputs; // an object whose keys name the float32 inputs to convert
    json_t *output_names;    // an array
    NpzArrays outputs;       // set by job_run(); item i of a sequence is named NAME/i
} JobRank;

// Sets `mpirun`. Fails with installation advice unless it and libpassbook_ort.so exist.
[[nodiscard]] bool job_require_mpi(Job *job);
// Creates the job's directory inside `parent_directory`.
[[nodiscard]] bool job_create(Job *job, const char *parent_directory);
// Writes a file to the job's directory.
[[nodiscard]] bool job_add_file(Job *job, const char *name, InputStream *contents);
// Runs the workers, and reads their outputs. Fails with the first error that a worker reported.
[[nodiscard]] bool job_run(Job *job, JobRank *ranks, size_t rank_count);

// The main function of a worker.
[[nodiscard]] bool job_run_worker(Arena *arena, const char *directory, Error *error);
