// Imports and exports ONNX models with IR versions 3 to 13. Both directions stream the weights.
#pragma once

#include "codec/rope.h"
#include "formats/onnx/external_files.h"
#include "ir/compiled_kernels.h"
#include "ir/part.h"

// The maximum size of a protobuf message in bytes.
constexpr int64_t PROTOBUF_LIMIT = INT32_MAX;

// Reads `stream` into the empty `graph`, and links it. If `files` is nullptr, external data is an error.
[[nodiscard]] bool onnx_read_model(Graph *graph, InputStream *stream, ExternalFiles *files, Arena *scratch,
                                   Error *error);

// Relative file paths.
typedef VEC(const char *) Locations;
// Appends each distinct external data file of the model to `locations`, without opening the files.
[[nodiscard]] bool onnx_list_external_files(InputStream *stream, Arena *arena, Locations *locations,
                                            Error *error);

typedef struct {
    Rope *model;          // receives the ModelProto
    Rope *data;           // receives large payloads; if nullptr, they are embedded in the model
    const char *location; // the file name by which the model refers to `data`
    const Part *part;     // if not nullptr, the only part of the graph to write
    // If not nullptr, the kernels call these operators. One that must be inlined gets a failure reason.
    CompiledKernels *compiled;
} OnnxOutput;

// Serializes `graph` to `output`. Fails if a kernel cannot be decomposed or the model exceeds PROTOBUF_LIMIT.
[[nodiscard]] bool onnx_write_model(Graph *graph, const OnnxOutput *output, Error *error);
