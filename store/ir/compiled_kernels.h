// The C source for the kernels of a graph. passes/backend/codegen generates it, and the format "c" writes it
// beside a model that calls its operators.
#pragma once

#include "ir/graph.h"

// The operator, in the domain "passbook", that refuses the library of another model.
#define LIBRARY_CHECK_OPERATOR "CheckLibrary"
// The name of a kernel's operator is this and a digest of its code.
#define COMPILED_OPERATOR_PREFIX "Compiled_"
#define KERNEL_SOURCE_FILE_NAME "kernels.c"
// None of these changes a result: the kernels read neither errno nor the floating-point exception flags.
#define KERNEL_COMPILER_FLAGS \
    "-std=c23 -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-plt -fPIC -shared"

typedef struct {
    const Node *kernel;         // nullptr if the scope is not the body of a kernel
    const char *operator_name;  // in the domain "passbook"; the same pointer for equal kernels
    const char *failure_reason; // why the kernel is not compiled, in which case `operator_name` is nullptr
} CompiledKernel;

typedef struct {
    CompiledKernel *items;  // by scope id
    size_t count;           // of `items`
    Bytes source;           // the contents of kernels.c
    const char *library_id; // identifies `source`
} CompiledKernels;
