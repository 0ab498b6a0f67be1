// A wrapper of ONNX Runtime for the worker process: call runtime_open(), runtime_load_model() and
// runtime_run_model(). The server itself never loads the library.
#pragma once

#include "base/vec.h"
#include "ir/type.h"

typedef struct {
    const Type *type; // every size is a number
    Bytes data;       // strings are each followed by a zero byte
} RuntimeTensor;

// An input or an output. A sequence or a map is the tensors in it, and an empty optional has none.
typedef struct {
    const char *name;           // of the graph input or output
    bool is_sequence;           // it is a sequence or a map
    VEC(RuntimeTensor) tensors; // exactly one for a tensor
} RuntimeValue;
typedef VEC(RuntimeValue) RuntimeValues;

// The location by which a model refers to its external data.
#define RUNTIME_EXTERNAL_FILE "weights"

typedef struct Runtime Runtime;
typedef struct RuntimeModel RuntimeModel;

typedef struct {
    const char *path;     // of an ONNX file, with its external data beside it
    bool has_collectives; // registers libpassbook_ort.so
    int thread_count;     // 0 for the runtime's default
} RuntimeFile;

// Returns the absolute path of this program.
const char *runtime_get_executable_path(Arena *arena);
// Returns the path of libpassbook_ort.so, which exists only in a build with MPI.
const char *runtime_get_collectives_path(Arena *arena);
// Returns the nullptr-terminated environment for the worker process.
char *const *runtime_make_environment(Arena *arena);
// Loads the library. Fails with installation advice if it is missing or too old.
[[nodiscard]] bool runtime_open(Arena *arena, Runtime **result, Error *error);
// As runtime_open(), with one pool of threads that all sessions of runtime_load_operator() share. It must be
// the first call in the process.
[[nodiscard]] bool runtime_open_with_pool(Arena *arena, Runtime **result, Error *error);
// Creates a small session, of which there may be thousands. Without a pool, it runs on the caller's thread.
[[nodiscard]] bool runtime_load_operator(Arena *arena, const Runtime *runtime, Bytes onnx,
                                         RuntimeModel **result, Error *error);
// Creates a session for the model `onnx`, whose RUNTIME_EXTERNAL_FILE is `external`. Both must outlive
// `arena`.
[[nodiscard]] bool runtime_load_model(Arena *arena, const Runtime *runtime, Bytes onnx, Bytes external,
                                      RuntimeModel **result, Error *error);
// As runtime_load_model(), and records the time of each node in a file whose path starts with `trace_prefix`.
[[nodiscard]] bool runtime_load_traced_model(Arena *arena, const Runtime *runtime, Bytes onnx, Bytes external,
                                             const char *trace_prefix, RuntimeModel **result, Error *error);
// Stops the recording, and sets `*path` to the file, which is in Chrome's trace format.
[[nodiscard]] bool runtime_end_trace(Arena *arena, const RuntimeModel *model, const char **path,
                                     Error *error);
// Creates a session for `file`.
[[nodiscard]] bool runtime_load_file(Arena *arena, const Runtime *runtime, RuntimeFile file,
                                     RuntimeModel **result, Error *error);
// Runs `model`, and fills in the tensors of `outputs`, whose names must be set. An output that already has
// a tensor, which is not of strings, is written into that memory. Several threads may run one model.
[[nodiscard]] bool runtime_run_model(Arena *arena, const RuntimeModel *model, RuntimeValues inputs,
                                     RuntimeValues outputs, Error *error);
