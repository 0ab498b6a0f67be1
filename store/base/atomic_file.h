// Files that appear complete or not at all.
//
// The contents are written to an unnamed file, so even SIGKILL leaves nothing behind. A file system without
// O_TMPFILE, such as NFS, gets a named temporary file instead.
#pragma once

#include "base/stream.h"

// A file that has been written, and can be published under a path.
typedef struct {
    Arena *arena;              // owns the descriptor and the temporary file
    const char *directory;     // contains every path at which the file is published
    const char *template_path; // the file whose permissions it takes, if that exists
    const char *temp_path;     // nullptr if the file is unnamed or published
    int descriptor;            // open for reading and writing
    int64_t size;              // in bytes
    bool is_synced;            // the contents are on disk
} AtomicFile;

// Writes `contents` to a new file in `directory`, with the owner, mode and ACL of `template_path` if that
// exists. Unless it is published, the file is deleted with `arena`.
[[nodiscard]] bool atomic_file_create(Arena *arena, const char *directory, const char *template_path,
                                      InputStream *contents, AtomicFile *file, Error *error);
// Creates a second file with the contents and permissions of `file`.
[[nodiscard]] bool atomic_file_copy(const AtomicFile *file, AtomicFile *copy, Error *error);
// Flushes the contents to disk, once.
[[nodiscard]] bool atomic_file_sync(AtomicFile *file, Error *error);
// Gives the file a temporary name and flushes it, so that publishing it is a single rename.
[[nodiscard]] bool atomic_file_stage(AtomicFile *file, Error *error);
// Atomically makes `path` name the file. An existing entry is replaced, and a link is never followed.
// May be called again with another path.
[[nodiscard]] bool atomic_file_publish(AtomicFile *file, const char *path, Error *error);
