// Finds the references to external data in an ONNX file, without loading the graph or reading weights.
#pragma once

#include "base/stream.h"
#include "base/vec.h"

// The "location" entry of one tensor.
typedef struct {
    const char *location; // as written in the file
    int64_t offset;       // of the first byte of `location` in the file
} ExternalReference;
typedef VEC(ExternalReference) ExternalReferences;

// Lists the references in the file open at `descriptor`, in file order. Returns none unless it is a regular
// file with an ONNX model; for a corrupt model, returns those before the corruption.
ExternalReferences external_data_list_references(Arena *arena, int descriptor);
