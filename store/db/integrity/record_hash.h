// The hashes of runs and versions, as SQL expressions, so that a commit and a check compute them identically.
// Call record_hash_register_function on a connection before using the expressions.
#pragma once

#include "base/digest.h"
#include "db/connection/connection.h"

// The hash of a row of run_rows. RUN_HASH_AFTER is for an UPDATE that sets the status and the error.
#define RUN_HASH RUN_HASH_AFTER("status", "error")
#define RUN_HASH_AFTER(status, error)                    \
    "record_hash(id, graph, request, " status ", " error \
    ", actor, created_at, duration_ms, build, version, " \
    "report)"

// The hash of the row `v` of version_rows, with the digest of the version's rows as ?3. It covers the hashes
// of the parent and of the run, and therefore the whole history. The revision is omitted where it has the
// value that migration 004 assigns, which keeps older hashes valid.
#define VERSION_HASH(parent)                                                                          \
    "record_hash(" parent ", coalesce((SELECT name FROM graph_rows WHERE id = v.graph),"              \
    " (SELECT name FROM deleted_graph_rows WHERE id = v.graph)),"                                     \
    " (SELECT hash FROM run_rows WHERE id = v.run), v.version, v.pass, v.params, v.actor, v.message," \
    " v.created_at, v.run, v.nodes, v.duration_ms, v.next_node, v.next_scope,"                        \
    " iif(v.revision IS (v.next_node NOT NULL), ?3, record_hash(?3, v.revision)))"
#define PARENT_HASH "(SELECT hash FROM version_rows WHERE graph = v.graph AND version = v.version - 1)"

// Defines the SQL function record_hash(...): the SHA-256 of its arguments, in hexadecimal.
void record_hash_register_function(Connection *connection);

// The tables that a version adds rows to. A version's rows are hashed table by table, in order of key.
enum {
    ROW_TABLE_CHANGES,
    ROW_TABLE_ORIGINS,
    ROW_TABLE_SCOPES,
    ROW_TABLE_NODES,
    ROW_TABLE_EDGES,
    ROW_TABLE_TENSORS,
    ROW_TABLE_COUNT
};

typedef struct {
    const char *name;    // of the SQL table
    const char *version; // the column with the version that added the row
    const char *key;     // the primary key without `graph`
    const char *columns; // all but the graph, the version and `died`
} RowTable;
extern const RowTable row_tables[ROW_TABLE_COUNT];

typedef struct {
    Hasher added[ROW_TABLE_COUNT];    // the cells of the rows that one version added
    Hasher ended_scopes, ended_nodes; // the ids of the rows that it ended
} RowHashers;

// Returns the hashers for one version.
RowHashers row_hashers_new();
// Returns the digest of the version's rows.
Digest row_hashers_finish(RowHashers *hashers);
