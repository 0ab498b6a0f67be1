// The database: one SQLite file that stores every graph, version, run and weight.
//
// A Database is shared by all threads. Each request opens a Session, looks up a GraphHead, leases a version,
// and commits new versions. A failure of SQLite is a system error, so these functions throw it (see
// base/error.h).
#pragma once

#include "ir/delta.h"

#include <jansson.h>

typedef struct Database Database;
typedef struct Session Session;

// Opens the file at `path`, and creates or migrates it unless `is_read_only`. Closes with `arena`.
[[nodiscard]] bool database_open(Arena *arena, const char *path, bool is_read_only, Database **result,
                                 Error *error);
// Opens the file read-only or, if it has an older format, a temporary copy that is migrated.
[[nodiscard]] bool database_open_unchanged(Arena *arena, const char *path, Database **database, Error *error);
// Makes the first commits as fast as later ones: compiles their statements, and preallocates the write-ahead
// log, since overwriting a file is twice as fast as extending it.
[[nodiscard]] bool database_prepare_for_serving(Database *database, Error *error);
// Returns the directory that contains the database file.
const char *database_get_directory(const Database *database);

// Opens a session that closes with `arena`, and then rolls back whatever it wrote but did not commit.
Session *session_open(Database *database, Arena *arena);
// Acquires this process's write lock on `graph`, until the next commit. Waiting is a cancellation point.
void session_lock_graph(Session *session, const char *graph);
// Releases the lock of session_lock_graph, if the session has it.
void session_unlock_graph(Session *session);

typedef struct {
    int64_t graph_count, version_count; // without deleted graphs
    int64_t bytes;                      // the size of the database
} DatabaseStats;

// Returns the totals of the whole database.
DatabaseStats db_get_stats(Session *session);

// The newest version of a graph.
typedef struct {
    const char *name;               // of the graph
    int64_t id;                     // 0 if there is no such graph
    int64_t version;                // the newest version
    uint32_t next_node, next_scope; // the first ids that no version has used
    bool is_deleted;                // only the history that forks inherit is stored, and no weights
} GraphHead;

// Looks up the graph `name`. The result refers to `name`.
GraphHead db_get_head(Session *session, const char *name);

// A graph in memory to which one session has exclusive access.
typedef struct {
    Graph *graph;        // nullptr after lease_release
    int64_t id, version; // the stored version that `graph` equals; set `version` to 0 before modifying it
    Session *session;    // the owner of the lease
} Lease;

// Leases a new, empty graph.
Lease *lease_acquire_empty(Session *session);
// Leases `version` from the cache, or else loads it. Loading is a cancellation point.
[[nodiscard]] bool lease_acquire_version(Session *session, const GraphHead *head, int64_t version,
                                         Lease **result, Error *error);
// Returns the graph to the cache, or frees it if its `version` is 0. Closing the session does the same.
void lease_release(Lease *lease);

// Computes the delta from version `from` to version `to`, reading only the nodes that changed. The records
// are allocated in the arena of `owner_graph`.
[[nodiscard]] bool db_read_delta(Session *session, const GraphHead *head, int64_t from, int64_t to,
                                 Graph *owner_graph, Delta *delta, Error *error);
// Reads node `id` of `version` into the arena of `owner_graph`. Sets `*node` to nullptr if there is none.
[[nodiscard]] bool db_read_node(Session *session, const GraphHead *head, int64_t version, uint32_t id,
                                Graph *owner_graph, NodeRecord **node, Error *error);

// The audit record of one request.
typedef struct {
    const char *graph;   // the name of the graph
    const char *request; // as compact JSON
    const char *actor;   // the user to whom the history attributes the run
    const char *message; // the user's commit message; may be nullptr
    const char *report;  // a JSON object; may be nullptr
    double started_ms;   // by clock_get_ms
    int64_t id;          // if it has been recorded as running; else 0
} Run;

// A version that has not been committed yet.
typedef struct {
    const char *pass;   // or "submit", "revert", "fork", or the name of an imported stage
    const char *params; // as compact JSON
    Delta delta;        // from the previous version
    size_t node_count;  // after the delta
    double duration_ms; // of producing the version
    // The graph's next ids before the pass, for replay; 0 unless a pass produced the version.
    uint32_t next_node, next_scope;
    int revision;       // of the pass; 0 for a submit, a revert or a fork
    Bytes measurements; // what a replay of the pass needs besides `params`; usually empty
} NewVersion;
typedef VEC(NewVersion) NewVersions;

// Adds the versions after `head`, with the run, in one transaction, and moves `head` to the last of them,
// which the lease's graph must equal. Fails with ERROR_CONFLICT, storing nothing, if the head has moved.
// A new graph that is committed from a lease of another graph's version is recorded as a fork of that
// version.
[[nodiscard]] bool db_commit_versions(Session *session, const Run *run, GraphHead *head, NewVersions versions,
                                      Lease *lease, int64_t *run_id, Error *error);
// Records a run that added no version, and returns its id. `failure_reason` may be nullptr.
int64_t db_record_run(Session *session, const Run *run, const GraphHead *head, const char *status,
                      const char *failure_reason);
// Retains the versions that forks inherit, without their weights.
[[nodiscard]] bool db_delete_graph(Session *session, const Run *run, const GraphHead *head, int64_t *run_id,
                                   Error *error);
