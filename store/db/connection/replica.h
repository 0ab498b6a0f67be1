// Read access to replicas that `litestream restore -f` keeps up to date.
//
// Litestream overwrites their pages in place, under SQLite's exclusive lock, but does not always mark the
// file as changed. So pages cached under an earlier lock may be stale, and a connection holds one shared lock
// for its whole lifetime.
#pragma once

#include "base/arena.h"

// Returns whether the database at `path` is a replica, which has a -txid file beside it.
bool replica_detect(Arena *arena, const char *path);
// Blocks Litestream's updates until `arena` is cleared, and returns the URI under which to open the file.
const char *replica_lock(Arena *arena, const char *path);
