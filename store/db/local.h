// The settings of a Database that only the command line uses, since it has one request at a time.
#pragma once

#include "db/db.h"

// Sets whether a submit may lock the file while no other process has it open, to write large weights without
// the log. Other processes then wait, so the input must be one that cannot stall, such as a regular file.
void database_allow_exclusive_writes(Database *database, bool is_allowed);
// Sets whether commits are synced. One that is not becomes durable with the next that is, and must not be
// acknowledged before.
void database_set_synced_commits(Database *database, bool are_synced);
// Returns the size in bytes of the chunks that this process has added to the database.
int64_t database_get_added_weight_bytes(const Database *database);
