// Commits to several graphs in one transaction. For one graph, use db_commit_versions.
#pragma once

#include "db/db.h"

// The arguments of db_commit_versions for one graph.
typedef struct {
    const Run *run;       // the audit record
    GraphHead head;       // the expected head; advanced by a successful commit
    NewVersions versions; // to add after `head`
    Lease *lease;         // its graph equals the last of `versions`
    int64_t run_id;       // set by a successful commit
} CommitRequest;

// As db_commit_versions for each of `requests`, in one transaction.
[[nodiscard]] bool db_commit_all(Session *session, CommitRequest *requests, size_t count, Error *error);

struct Connection;
// Inside a transaction: records a run that added no version, and returns its id.
int64_t commit_insert_unchanged_run(struct Connection *connection, const Run *run, const GraphHead *head);
