// One execution of a custom operator: its node's attributes, and access to its tensors in ONNX Runtime.
#pragma once

#include "runtime/collectives/reduction.h"
#include "runtime/collectives/transport.h"

#include <onnxruntime_c_api.h>

typedef struct Call Call;

// An operator of the domain "passbook". Each also has a last input `after` and a last output `token`.
typedef struct {
    const char *name;        // the op_type
    size_t vector_count;     // the number of int64 inputs after the first input
    bool has_result;         // the output `y` precedes the token
    bool (*run)(Call *call); // reports a failure in call->error
} Operator;

// A node's state, which is constant after the session has been created.
typedef struct {
    const OrtApi *api;              // the runtime that created the node
    const Operator *operator;       // what the node computes
    char label[128];                // the operator and the node's name, for errors
    char export_id[EXPORT_ID_SIZE]; // equal in all files of one export
    int64_t ordinal;                // identifies the operation within the export
    int64_t axis;                   // of AllGather and HaloExchange
    int64_t pad_before, pad_after;  // of HaloExchange
    int64_t peer;                   // of Send and Recv
    Reduction reduction;            // of AllReduce
} Kernel;

struct Call {
    const Kernel *kernel;      // the node that runs
    OrtKernelContext *context; // has its inputs and outputs
    Arena *arena;              // lives until the call returns
    Error *error;              // receives the failure
    HostTensor input;          // the first input
    HostTensor vectors[3];     // `bounds`, `starts` and `stops`, if the operator has them
    HostTensor after;          // the last input, whose elements must be equal on all participants
    HostTensor result;         // set by call_create_result()
    OrtValue *result_value;    // the output that receives `result`
};

// Converts a failed `status` to `error`, and releases it.
[[nodiscard]] bool call_check_status(const OrtApi *api, OrtStatus *status, Error *error);
// Sets `input`, `vectors` and `after`.
[[nodiscard]] bool call_read_inputs(Call *call);
// Allocates `result`, whose elements the operator must then set.
[[nodiscard]] bool call_create_result(Call *call, const Type *type);
// Completes the result, and sets the token.
[[nodiscard]] bool call_write_outputs(Call *call);
