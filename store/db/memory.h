// A Database that stores nothing, for one command on one thread. See docs/storage.md.
//
// Its commits stay in memory as deltas, and its weights in the input files (ir/file_store.h). SQLite is
// opened, on a temporary file, only when a request needs rows. The deltas are then written to it.
#pragma once

#include "db/db.h"

// The name that the command line gives such a database.
#define MEMORY_DATABASE_PATH ":memory:"

// Opens an empty database that closes with `arena`. It refers to the deltas of each commit, so the arena of a
// session that has committed must not be cleared before the last session has ended.
Database *database_open_in_memory(Arena *arena);
