// Exports a graph in one of the supported formats. export_graph() returns a stream that reads the weights on
// demand.
#pragma once

#include "base/digest.h"
#include "base/stream.h"
#include "ir/compiled_kernels.h"
#include "ir/part.h"
#include "ir/rank.h"

// The name of the model inside a bundle, unless the request gives one.
#define EXPORT_DEFAULT_FILE_NAME "model.onnx"

typedef struct {
    InputStream *contents;              // reads the graph's payloads, so the graph must outlive it
    const char *media_type, *extension; // the Content-Type, and the file extension without a dot
    Digest digest;                      // identifies the contents, for an ETag
} Export;

typedef struct {
    const char *format;        // the format name, such as "onnx"
    const char *file_name;     // the model's file name inside a bundle
    Parts parts;               // for the format "parts"
    RankSource *ranks;         // for the format "ranks"
    CompiledKernels *compiled; // for the format "c"
} ExportOptions;

// Returns whether `format` consists of ONNX files, which are binary and cannot represent an execution graph.
bool export_format_is_onnx(const char *format);
// Fails, with a suggestion, unless export_graph() accepts `format`.
[[nodiscard]] bool export_check_format(const char *format, Error *error);
// Serializes `graph` into `export`, which is allocated in `arena`.
[[nodiscard]] bool export_graph(Graph *graph, ExportOptions options, Arena *arena, Export *export,
                                Error *error);
