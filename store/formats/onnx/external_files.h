// Resolves the locations of a model's external data to files. The ONNX importer calls ExternalFiles.find,
// which is implemented here for a directory and in archive/bundle.h for a bundle.
#pragma once

#include "base/stream.h"

// A byte range of an open file.
typedef struct {
    int descriptor;       // owned by the ExternalFiles
    int64_t offset, size; // in bytes
} FileSpan;

typedef struct ExternalFiles ExternalFiles;
struct ExternalFiles {
    // Opens `location`, which is a normalized path. `*span` is valid until the next call, since a model may
    // have more files than a process can keep open.
    bool (*find)(ExternalFiles *files, const char *location, FileSpan *span, Error *error);
};

// Returns `path` without "." components and repeated separators, or nullptr if it is empty, is absolute or
// contains "..".
const char *path_normalize(Arena *arena, const char *path);
// Returns the files in and below the directory of the model at `path`. Symbolic links that lead outside it
// are rejected.
ExternalFiles *external_files_open(Arena *arena, const char *path);
