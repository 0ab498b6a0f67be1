// Detects the format of a submitted file, and reads it into a graph. For an archive that contains several
// versions, continue with import_history.h.
#pragma once

#include "formats/archive/bundle.h"
#include "ir/graph.h"

typedef enum { FILE_ONNX, FILE_JSON, FILE_BUNDLE, FILE_GRAPHENGINE } FileKind;

// Detects the format from the first bytes, and replaces `*stream` by a stream that still starts with them. A
// gzipped model is decompressed, and its format is that of its contents. Fails for files that are often
// submitted by mistake, such as Git LFS pointers.
[[nodiscard]] bool import_detect_format(Arena *arena, InputStream **stream, FileKind *kind, Error *error);

typedef struct {
    InputStream *stream;         // the submitted file
    ExternalFiles *files;        // the model's external data; may be nullptr
    const char *spool_directory; // where a bundle is unpacked
    // Receives the members of an archive of version histories, in which case the graph stays empty. If
    // nullptr, such an archive is an error.
    ArchiveMembers *history_files;
} ImportOptions;

// Reads `options.stream` into the empty `graph`, verifies the graph, and numbers its nodes.
[[nodiscard]] bool import_graph(Graph *graph, ImportOptions options, Arena *scratch, Error *error);
