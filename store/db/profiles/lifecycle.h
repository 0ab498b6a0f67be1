// The parts of commits, forks, deletions and gc that concern profiles. Each runs inside its caller's
// transaction.
#pragma once

#include "db/internal.h"

// Records `measurements`, unless they are empty, with the newest version of the graph at `head`.
void profile_add_measurements(Connection *connection, const GraphHead *head, Bytes measurements);
// Gives the new fork `graph` the profile of `parent_version`, or else of the nearest version before it.
void profile_copy_to_fork(Connection *connection, int64_t graph, int64_t parent, int64_t parent_version);
// Deletes the profiles and the measurements of `graph`.
void profile_delete_graph(Connection *connection, int64_t graph);
// Deletes up to `max_bytes` of blobs that nothing refers to, but at least one if there is any. Returns their
// size.
int64_t profile_delete_unused_blobs(Connection *connection, int64_t max_bytes);
// Returns the value of the column `hash` that the profile's rows imply.
Digest profile_compute_hash(Connection *connection, int64_t graph, int64_t version);
