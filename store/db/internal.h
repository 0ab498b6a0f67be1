// The parts of the database layer that its files share: the writer, migrations, the graph cache, the chunk
// store and the row codec. Other layers include db/db.h instead.
#pragma once

#include "db/connection/connection.h"
#include "db/db.h"

#include <pthread.h>

// The value of the column `died` in a row that the head still contains, as SQL text.
#define OPEN_VALID_TO "2147483647"

// The one connection that writes and checkpoints. A second one could hit SQLite's WAL-reset race.
typedef struct Writer Writer;
// Opens the writer. `path` is `given_path` with symbolic links resolved. For a replica, or on a full disk,
// the writer is read-only.
[[nodiscard]] bool writer_open(Arena *arena, const char *path, const char *given_path, Writer **result,
                               Error *error);
// Opens a writer that rejects every transaction and does not modify the file.
[[nodiscard]] bool writer_open_read_only(Arena *arena, const char *path, Writer **result, Error *error);
// Returns whether `writer` rejects transactions. If so, no connection may be pooled between requests: it
// would block Litestream's updates of a replica, or fail to notice them.
bool writer_is_read_only(const Writer *writer);
// Copies the write-ahead log into the database file now, as far as open read transactions allow.
void writer_checkpoint_log(Writer *writer);

// The body of a write transaction. Returning false or throwing rolls it back.
typedef bool Transaction(Connection *connection, void *context, Error *error);
// Runs `work` between BEGIN IMMEDIATE and a durable COMMIT, or rolls back if it fails. Never throws.
[[nodiscard]] bool writer_run_transaction(Writer *writer, Transaction *work, void *context, Error *error);

// As writer_run_transaction, but does not sync the log. The next writer_run_transaction makes both durable.
[[nodiscard]] bool writer_run_unsynced_transaction(Writer *writer, Transaction *work, void *context,
                                                   Error *error);
// Starts an asynchronous flush of the write-ahead log. Thread-safe.
void writer_start_flush(const Writer *writer);
// Inside a transaction, until writer_end_streaming: writes pages to the log as they fill, instead of caching
// them.
void writer_begin_streaming(Writer *writer);
// Restores the page cache, and starts a flush.
void writer_end_streaming(Writer *writer);

// Starts a transaction that appends pages directly to the database file, under a rollback journal, and
// returns its connection. Returns nullptr if another connection has the file open, or Litestream replicates
// it. Otherwise every other connection waits until writer_end_exclusive. Never throws.
Connection *writer_begin_exclusive(Writer *writer);
// Commits that transaction if `should_commit`, else rolls it back. Then returns to the write-ahead log, and
// runs `before_unlock` before any other writer can start. Never throws.
[[nodiscard]] bool writer_end_exclusive(Writer *writer, bool should_commit, Transaction *before_unlock,
                                        void *context, Error *error);

// Returns the path under which every connection opens the database at `path`.
const char *database_resolve_path(Arena *arena, const char *path);

// Fails unless the file is empty, or a Passbook database of this or an older format. Sets `*stored_format`.
[[nodiscard]] bool migration_read_format(Connection *connection, const char *path, int64_t *stored_format,
                                         Error *error);
// The SQL of each migration, then nullptr.
extern const char *const embedded_migrations[];
// Returns the format that this release writes, which is the number of migrations.
int64_t migration_get_current_format();
// Migrates the database to the current format. On a read-only connection, fails unless it has that format.
[[nodiscard]] bool migration_apply_all(Connection *connection, const char *path, Error *error);

// An LRU cache of loaded versions. A leased graph is removed from it until the lease is released.
typedef struct GraphCache GraphCache;
// Creates a cache that frees its graphs with `arena`, unless it `borrows_graphs` from the database.
GraphCache *cache_new(Arena *arena, bool borrows_graphs);
// Frees every cached version of the graph `id`.
void cache_evict_graph(GraphCache *cache, int64_t id);

// The pool of child processes that execute users' SQL.
typedef struct SqlWorkers SqlWorkers;
// Creates an empty pool for the database at `path`. Its processes stop with `arena`.
SqlWorkers *sql_workers_new(Arena *arena, const char *path);

typedef struct DeferredHistory DeferredHistory;

struct Database {
    Arena *arena;                       // owns the connections, and the graphs of a database in memory
    ChunkStore *file_store;             // has the weights of a database in memory; else nullptr
    DeferredHistory *deferred;          // nullptr unless the database is in memory and has no rows yet
    const char *path, *directory;       // of the file, with symbolic links resolved
    Writer *writer;                     // the only connection that writes
    GraphCache *cache;                  // recently used versions
    SqlWorkers *sql_workers;            // for users' SQL
    bool allows_exclusive_writes;       // see db/local.h
    bool has_unsynced_commits;          // see db/local.h
    _Atomic int64_t added_weight_bytes; // see db/local.h
    pthread_mutex_t lock;               // guards the fields below
    pthread_cond_t graph_unlocked;      // signalled by session_unlock_graph
    Connection *idle_readers;           // the pool of read connections, linked by `next_idle`
    Session *locking_sessions;          // the sessions that have locked a graph
};

// Creates a database without a file, which closes with `arena`.
Database *database_new(Arena *arena, bool is_in_memory);
// Opens the file at `path` as the rows of `database`.
[[nodiscard]] bool database_attach_file(Database *database, const char *path, bool is_read_only,
                                        Error *error);

// The ChunkStore through which a session reads and writes weights.
typedef struct SessionChunks SessionChunks;
// Creates the store of `session`. Chunks that were not committed are deleted when the session closes.
SessionChunks *chunks_new(Session *session);
// Returns the interface for a graph's Weights.
ChunkStore *chunks_get_store(SessionChunks *self);
// Ends the exclusive transaction of the chunks that are written ahead, if there is one.
void chunks_end_exclusive(SessionChunks *self);
// Waits until every buffered chunk is in the database, and ends the session's read snapshot.
void chunks_flush(SessionChunks *self);
// Inside the commit transaction: writes the chunks of `blobs` that are only in memory, and unpins the chunks
// that were written ahead.
void chunks_commit(SessionChunks *self, Connection *connection, Blob *const *blobs, size_t count);
// After a successful commit: keeps the chunks that were written ahead from being deleted with the session.
void chunks_mark_committed(SessionChunks *self);

struct Session {
    Database *database;            // outlives the session
    Arena *arena;                  // closes the session when it is cleared
    Connection *reader;            // nullptr until it is needed; use session_get_reader
    SessionChunks *chunks;         // access to the weights
    Arena *row_scratch;            // of one read of rows; nullptr until it is needed
    int *wal_descriptor;           // see chunks/pins.h; nullptr until it is needed
    bool has_pinned_graph;         // whether pin_graph has been called
    const char *locked_graph;      // the name given to session_lock_graph, or nullptr
    Session *next_locking_session; // in Database.locking_sessions
};

// Writes the history of a database in memory to a temporary file, unless that has been done.
void session_require_rows(Session *session);
// Returns the session's read connection, which comes from the pool on the first call.
Connection *session_get_reader(Session *session);
// Closes the session's read connection and the idle ones.
void session_close_readers(Session *session);
// Returns the writer of the session's database.
Writer *session_get_writer(Session *session);

// Protects the graph's weights from gc until the session closes, even if the graph is deleted meanwhile.
// Fails if it has been deleted already.
[[nodiscard]] bool pin_graph(Session *session, const GraphHead *head, Error *error);

// Writes the rows of one version and returns their digest.
Digest rows_write_version(Connection *connection, Arena *scratch, int64_t graph, int64_t version,
                          const Delta *delta, Weights *weights);
// Compiles the INSERT statements of rows_write_version in advance.
void rows_prepare_statements(Connection *connection);
// Loads `version` into the empty `graph`. A cancellation point.
[[nodiscard]] bool rows_load_version(Session *session, const GraphHead *head, int64_t version, Graph *graph,
                                     Error *error);

// The primary key of a row of node_rows or scope_rows, within its graph.
typedef struct {
    int64_t id, valid_from; // `valid_from` is the column `born`
} StateKey;
typedef VEC(StateKey) StateKeys;

// The rows that one version consists of.
typedef struct {
    int64_t version;         // its number
    StateKeys nodes, scopes; // in order of id
} VersionStates;

// As rows_load_version, but reads only the rows in `states` instead of scanning the graph's whole history.
[[nodiscard]] bool rows_load_states(Session *session, const GraphHead *head, const VersionStates *states,
                                    Graph *graph, Error *error);
