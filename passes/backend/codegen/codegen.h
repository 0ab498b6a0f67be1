// Generates the C source of a custom-operator library that runs the kernels of a graph in ONNX Runtime. It
// runs no compiler. program.h describes the steps for one kernel.
#pragma once

#include "ir/compiled_kernels.h"

// Returns the source for the kernels of `graph`, in `arena`. A kernel that cannot be compiled gets a failure
// reason.
CompiledKernels *codegen_generate_source(Graph *graph, Arena *arena);
