// The ancestry of forks, and the deletion of graphs, which retains the history that forks inherit.
// Both functions run inside a transaction.
#pragma once

#include "db/internal.h"

// Records that `graph` is a fork of `parent_version` of `parent`. Fails if `parent` has been deleted.
[[nodiscard]] bool forks_add_parent(Connection *connection, int64_t graph, int64_t parent,
                                    int64_t parent_version, Error *error);
// Deletes `graph`, except for its versions up to the last one that was forked. Also deletes the versions of
// deleted ancestors that only `graph` inherited. `run_id` is the run that deletes it.
void forks_delete_graph(Connection *connection, int64_t graph, int64_t run_id);
