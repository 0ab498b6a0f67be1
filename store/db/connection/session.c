// Opens databases and sessions, pools the read connections, and implements the per-graph write locks.
#include "db/internal.h"

#include "base/clock.h"
#include "db/connection/replica.h"
#include "db/history/deferred.h"
#include "db/local.h"

#include <libgen.h>

static void free_readers(void *context) {
    Database *database = context;
    while (database->idle_readers) {
        Connection *reader = database->idle_readers;
        database->idle_readers = reader->next_idle;
        arena_free(reader->arena);
    }
}

static void release_reader(Database *database, Connection *reader) {
    if (writer_is_read_only(database->writer)) {
        arena_free(reader->arena);
        return;
    }
    connection_reset(reader);
    pthread_mutex_lock(&database->lock);
    reader->next_idle = database->idle_readers;
    database->idle_readers = reader;
    pthread_mutex_unlock(&database->lock);
}

typedef struct {
    Arena *arena;
    const char *path;
    Connection *connection;
} ReaderRequest;

static bool open_reader(void *context, Error *error) {
    ReaderRequest *reader = context;
    TRY(connection_open(reader->arena, reader->path, SQLITE_OPEN_READONLY, &reader->connection, error));
    statement_execute(connection_prepare(reader->connection, "SELECT 1 FROM graph_rows LIMIT 0", ""));
    return true;
}

static Connection *acquire_reader(Database *database) {
    pthread_mutex_lock(&database->lock);
    Connection *idle = database->idle_readers;
    if (idle) database->idle_readers = idle->next_idle;
    pthread_mutex_unlock(&database->lock);
    if (idle) return idle;
    ReaderRequest reader = {.arena = arena_new(), .path = database->path, .connection = nullptr};
    Error error;
    if (error_try(open_reader, &reader, &error)) return reader.connection;
    arena_free(reader.arena);
    error_throw(error.kind, "%s", error.message);
}

const char *database_resolve_path(Arena *arena, const char *path) {
    // SQLite gives names such as ":memory:" and "file:x" a meaning of their own.
    const char *file_path = arena_printf(arena, "%s%s", *path == '/' ? "" : "./", path);
    // Litestream puts its marker beside the path that it was given, which may be the link.
    return replica_detect(arena, file_path) ? file_path : connection_resolve_path(arena, file_path);
}

Database *database_new(Arena *arena, bool is_in_memory) {
    Database *database = NEW(arena, Database);
    *database = (Database){.arena = arena_new_child(arena),
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .graph_unlocked = PTHREAD_COND_INITIALIZER};
    database->cache = cache_new(arena, is_in_memory);
    return database;
}

bool database_attach_file(Database *database, const char *path, bool is_read_only, Error *error) {
    // Counting allocations takes a global lock for each. This has no effect once SQLite is in use.
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    Arena *arena = database->arena;
    const char *resolved_path = database_resolve_path(arena, path);
    database->path = resolved_path;
    database->directory = dirname(arena_strdup(arena, resolved_path));
    TRY(is_read_only ? writer_open_read_only(arena, resolved_path, &database->writer, error)
                     : writer_open(arena, resolved_path, path, &database->writer, error));
    arena_defer(arena, free_readers, database);
    release_reader(database, acquire_reader(database));
    database->sql_workers = sql_workers_new(arena, database->path);
    return true;
}

bool database_open(Arena *arena, const char *path, bool is_read_only, Database **result, Error *error) {
    return database_attach_file(*result = database_new(arena, false), path, is_read_only, error);
}

const char *database_get_directory(const Database *database) {
    return database->directory;
}

void database_allow_exclusive_writes(Database *database, bool is_allowed) {
    database->allows_exclusive_writes = is_allowed;
}

void database_set_synced_commits(Database *database, bool are_synced) {
    database->has_unsynced_commits = !are_synced;
}

int64_t database_get_added_weight_bytes(const Database *database) {
    return database->added_weight_bytes;
}

static void close_session(void *context) {
    Session *session = context;
    session_unlock_graph(session);
    if (session->reader) release_reader(session->database, session->reader);
}

Session *session_open(Database *database, Arena *arena) {
    Session *session = arena_defer(arena, close_session, NEW(arena, Session));
    *session = (Session){.database = database, .arena = arena};
    session->chunks = chunks_new(session);
    if (!database->deferred) session->reader = acquire_reader(database);
    return session;
}

Connection *session_get_reader(Session *session) {
    if (session->reader) return session->reader;
    session_require_rows(session);
    chunks_end_exclusive(session->chunks);
    // Either call may have acquired the reader.
    if (!session->reader) session->reader = acquire_reader(session->database);
    return session->reader;
}

void session_close_readers(Session *session) {
    if (session->reader) release_reader(session->database, session->reader);
    session->reader = nullptr;
    free_readers(session->database);
}

Writer *session_get_writer(Session *session) {
    session_require_rows(session);
    chunks_end_exclusive(session->chunks);
    return session->database->writer;
}

static bool is_graph_locked(const Database *database, const char *graph) {
    for (const Session *other = database->locking_sessions; other; other = other->next_locking_session)
        if (string_equal(other->locked_graph, graph)) return true;
    return false;
}

// Requires `database->lock`. Cancellation does not signal the condition, so the wait has a timeout.
static void wait_for_graph_lock(Database *database) {
    struct timespec deadline = clock_to_timespec(clock_get_ms() + CANCELLATION_POLL_MS);
    pthread_cond_clockwait(&database->graph_unlocked, &database->lock, CLOCK_MONOTONIC, &deadline);
    pthread_mutex_unlock(&database->lock);
    cancellation_check();
    pthread_mutex_lock(&database->lock);
}

void session_lock_graph(Session *session, const char *graph) {
    Database *database = session->database;
    session_unlock_graph(session);
    pthread_mutex_lock(&database->lock);
    while (is_graph_locked(database, graph)) wait_for_graph_lock(database);
    session->locked_graph = graph;
    session->next_locking_session = database->locking_sessions;
    database->locking_sessions = session;
    pthread_mutex_unlock(&database->lock);
}

void session_unlock_graph(Session *session) {
    if (!session->locked_graph) return;
    Database *database = session->database;
    pthread_mutex_lock(&database->lock);
    Session **link = &database->locking_sessions;
    while (*link != session) link = &(*link)->next_locking_session;
    *link = session->next_locking_session;
    session->locked_graph = nullptr;
    pthread_cond_broadcast(&database->graph_unlocked);
    pthread_mutex_unlock(&database->lock);
}

GraphHead db_get_head(Session *session, const char *name) {
    GraphHead head = {.name = name, .next_node = 1, .next_scope = ROOT_SCOPE_ID};
    if (session->database->deferred) {
        EACH (deferred_head, session->database->deferred->heads)
            if (string_equal(deferred_head->name, name)) head = *deferred_head;
        return head;
    }
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session), "SELECT id, head, next_node, next_scope FROM graph_rows WHERE name = ?",
        "t", name);
    while (statement_fetch_row(row))
        head = (GraphHead){.name = name,
                           .id = sqlite3_column_int64(row, 0),
                           .version = sqlite3_column_int64(row, 1),
                           .next_node = (uint32_t)sqlite3_column_int64(row, 2),
                           .next_scope = (uint32_t)sqlite3_column_int64(row, 3)};
    return head;
}

DatabaseStats db_get_stats(Session *session) {
    Connection *reader = session_get_reader(session);
    return (DatabaseStats){
        .graph_count =
            statement_fetch_integer(connection_prepare(reader, "SELECT count(*) FROM graph_rows", "")),
        .version_count =
            statement_fetch_integer(connection_prepare(reader, "SELECT sum(head) FROM graph_rows", "")),
        .bytes = statement_fetch_integer(connection_prepare(
            reader, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size", ""))};
}
