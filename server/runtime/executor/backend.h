// What the executor needs from a device's runtime: memory, copies and operators. The executor supplies the
// streams, the events and the control flow. To implement a backend, make Backend the first member of a
// struct. ort_backend.h is the implementation for the CPU.
//
// Every function completes its work before it returns. Those that are marked "host" are called from one
// thread; the others are called from any stream's thread, and concurrently.
#pragma once

#include "base/json_read.h"
#include "executor/layout.h"

// An input or an output of an operator.
typedef struct {
    const Layout *layout; // nullptr if it is omitted
    char *data;           // its elements; nullptr if only the layout is known
    bool is_on_host;      // whether `data` is host memory rather than a device address
} BackendValue;

// The arguments of an operator's functions.
typedef struct {
    void *operator;                   // from load_operator
    void *tiling;                     // from compute_tiling; only for launch
    BackendValue *inputs, *outputs;   // infer_layouts sets the outputs' layouts
    size_t input_count, output_count; // as in the LoadOperator
    Arena *scratch;                   // lives until the caller has read the results
    Error *error;                     // receives the failure
} BackendCall;

typedef enum { COPY_TO_DEVICE, COPY_ON_DEVICE, COPY_TO_HOST } CopyDirection;

typedef struct Backend Backend;
struct Backend {
    // Returns `size` bytes of device memory, or nullptr if there is not enough.
    char *(*allocate_memory)(Backend *backend, size_t size);
    // Releases a result of allocate_memory.
    void (*free_memory)(Backend *backend, char *address);
    // Host: returns a read-only device address of `contents`, which stay valid until unmap_memory.
    char *(*map_memory)(Backend *backend, Bytes contents);
    // Releases a result of map_memory.
    void (*unmap_memory)(Backend *backend, char *address);
    // Copies between blocks that do not overlap.
    void (*copy_memory)(Backend *backend, CopyDirection direction, char *target, const char *source,
                        size_t size);

    // Host: sets `*operator` to a handle for `description`, a LoadOperator row of the plan, which outlives
    // it.
    bool (*load_operator)(Backend *backend, const json_t *description, void **operator, Error * error);
    // Releases a handle, and its tilings.
    void (*unload_operator)(Backend *backend, void *operator);
    // Host: sets the layout of every output. Only the inputs that determine the layouts have data.
    bool (*infer_layouts)(Backend *backend, BackendCall *call);
    // Host: sets call->tiling from the layouts, and from the inputs that are on the host.
    bool (*compute_tiling)(Backend *backend, BackendCall *call);
    // Host: computes outputs in host memory from inputs in host memory.
    bool (*compute_on_host)(Backend *backend, BackendCall *call);
    // Runs an operator, a kernel, a partition or a collective. An output may have the address of an input.
    bool (*launch_operator)(Backend *backend, BackendCall *call);
};
