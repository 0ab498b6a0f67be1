// The history of a database in memory (db/memory.h), until a request needs it as rows.
#pragma once

#include "base/vec.h"
#include "db/internal.h"

struct DeferredHistory {
    VEC(struct Commit) commits; // oldest first
    VEC(GraphHead) heads;       // after each of `commits`
    int64_t graph_count;        // the last graph id
    int64_t run_count;          // the last run id
};

// Writes `history` to the session's database, in one transaction.
void commit_write_deferred(Session *session, const DeferredHistory *history);
