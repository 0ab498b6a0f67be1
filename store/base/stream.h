// Pull-based byte streams for uploads, files and exports, so that no stage holds a whole model in memory. To
// implement one, make InputStream the first member of a struct. Also has the arena's ownership of files.
#pragma once

#include "base/bytes.h"

typedef struct InputStream InputStream;
struct InputStream {
    // Reads 1 to `size` bytes and returns their number. Returns 0 at the end and after a failure.
    size_t (*read)(InputStream *stream, void *destination, size_t size);
    int64_t size;               // the total number of bytes, or -1 if unknown
    const char *failure_reason; // why the stream ended early; else nullptr
};

// Returns a stream of `bytes`, which are not copied.
InputStream *stream_from_bytes(Arena *arena, Bytes bytes);
// Returns a stream of `size` bytes from `offset`. If `size` is -1, it reads from the current position to the
// end.
InputStream *stream_from_file(Arena *arena, int descriptor, int64_t offset, int64_t size);
// Reads up to `size` bytes into *head, and returns a stream that still starts with them.
InputStream *stream_peek(Arena *arena, InputStream *stream, size_t size, Bytes *head);

// Reads `size` bytes, or fewer at the end, and returns their number.
size_t stream_read_fully(InputStream *stream, void *destination, size_t size);
// Reads to the end, and fails beyond `limit` bytes. `subject` names the contents in errors. A zero byte
// follows the result.
[[nodiscard]] bool stream_read_all(Arena *arena, InputStream *stream, size_t limit, const char *subject,
                                   Bytes *contents, Error *error);
// Copies the rest of `stream` to `descriptor`, and adds the number of bytes to *copied_bytes.
[[nodiscard]] bool stream_copy_to_file(InputStream *stream, int descriptor, int64_t *copied_bytes,
                                       Error *error);

// Makes `arena` close `descriptor`, unless it is negative. Returns `descriptor`.
int arena_own_file(Arena *arena, int descriptor);
// Removes the file with the arena, or when a signal terminates the process, unless it has been renamed by
// then. Not thread-safe: for the command line only.
// `path` may be a directory whose files are registered after it.
void arena_own_temp_file(Arena *arena, char *path);
