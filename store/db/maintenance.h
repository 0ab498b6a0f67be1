// Garbage collection and backup. Both can run while other connections read and write.
#pragma once

#include "db/db.h"

typedef struct {
    int64_t chunk_count, bytes;      // of the weights that were deleted
    int64_t pinned_chunk_count;      // unreferenced chunks that a running request has pinned
    int64_t size_before, size_after; // of the database
} GcStats;

// Deletes the weights that no version references, and truncates the file.
[[nodiscard]] bool db_collect_garbage(Session *session, GcStats *stats, Error *error);
// Copies one snapshot of the database at `database_path`, which may have an older format and is not changed,
// to the new file `path`. That file appears only once it is complete and synced.
[[nodiscard]] bool db_backup_file(Arena *arena, const char *database_path, const char *path, int64_t *size,
                                  Error *error);
