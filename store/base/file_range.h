// Lets a consumer refer to the bytes of a stream that reads a regular file, instead of copying them.
#pragma once

#include "base/stream.h"

// A position in an open file.
typedef struct {
    int descriptor; // owned by the creator of the stream
    int64_t offset; // in bytes
} FilePosition;

// Skips the next `size` bytes of `stream`, and sets `*start` to their position. Returns false, and skips
// nothing, unless they all come directly from a regular file.
bool stream_skip_file_range(InputStream *stream, size_t size, FilePosition *start);

// Returns the directory for large temporary files: $TMPDIR, else /var/tmp.
const char *file_get_temp_directory();
