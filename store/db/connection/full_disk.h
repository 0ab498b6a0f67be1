// Reading a database while its disk is full. Even a reader of a WAL database needs to create a -wal file and
// to allocate a -shm file, unless another process has the database open.
#pragma once

#include "db/connection/connection.h"

// Returns whether the last call on `connection` failed for lack of disk space.
[[nodiscard]] bool full_disk_caused_error(const Connection *connection);
// Returns a URI under which the database at `path` can be read without a write to the disk. A read
// transaction stays consistent until `arena` is cleared, and does not block writers.
const char *full_disk_prepare_read(Arena *arena, const char *path);
// Returns whether a reader requires that the database file, which `descriptor` refers to, does not change.
[[nodiscard]] bool full_disk_blocks_checkpoint(int descriptor);
