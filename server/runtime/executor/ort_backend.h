// The backend for the CPU. Device memory is host memory, each operator, kernel or partition is a session of
// ONNX Runtime that writes into the plan's buffers, and collectives go through a Communicator.
#pragma once

#include "executor/communicator.h"

// Returns the backend of `rank`. `opsets` are the plan's. All arguments must outlive `arena`.
Backend *ort_backend_new(Arena *arena, const Runtime *runtime, const json_t *opsets,
                         Communicator *communicator, size_t rank);
