#include "db/connection/connection.h"

#include "base/json_write.h"
#include "db/connection/full_disk.h"
#include "db/connection/replica.h"

#include <ctype.h>
#include <unistd.h>

static constexpr int MAX_OPEN_ATTEMPTS = 1000;
static constexpr int OPEN_RETRY_MICROSECONDS = 1000;

const char *connection_make_uri(Arena *arena, const char *path, const char *parameters) {
    Buffer *uri = buffer_new(arena);
    buffer_append_string(uri, "file:");
    for (const unsigned char *cursor = (const unsigned char *)path; *cursor; cursor++)
        buffer_printf(uri, isalnum(*cursor) ? "%c" : "%%%02x", *cursor);
    buffer_printf(uri, "?%s", parameters);
    return buffer_get_string(uri);
}

const char *connection_resolve_path(Arena *arena, const char *path) {
    sqlite3_vfs *vfs = arena_check_allocation(sqlite3_vfs_find(nullptr));
    char *resolved = NEW_ARRAY(arena, char, vfs->mxPathname + 1);
    int status = vfs->xFullPathname(vfs, path, vfs->mxPathname + 1, resolved);
    if (status != SQLITE_OK && status != SQLITE_OK_SYMLINK)
        error_throw(ERROR_INVALID, "cannot open %s: the path cannot be resolved, or is longer than %d bytes",
                    path, vfs->mxPathname);
    return resolved;
}

static void close_connection(void *sqlite) {
    for (sqlite3_stmt *statement; (statement = sqlite3_next_stmt(sqlite, nullptr));)
        sqlite3_finalize(statement);
    sqlite3_close(sqlite);
}

// `name` is a path or a URI. Returns SQLite's status.
static int open_handle(Connection *connection, Arena *handle_arena, const char *name, int flags) {
    int status =
        sqlite3_open_v2(name, &connection->sqlite, flags | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_URI, nullptr);
    arena_defer(handle_arena, close_connection, connection->sqlite);
    return status ? status : sqlite3_busy_timeout(connection->sqlite, BUSY_TIMEOUT_MS);
}

// Starts a read transaction that connection_reset leaves open. Returns SQLite's status.
static int open_snapshot(Connection *connection) {
    int status = sqlite3_prepare_v2(connection->sqlite, "SELECT count(*) FROM sqlite_master", -1,
                                    &connection->snapshot, nullptr);
    return status || sqlite3_step(connection->snapshot) != SQLITE_ROW ? sqlite3_errcode(connection->sqlite)
                                                                      : SQLITE_OK;
}

// A process that was killed in an exclusive transaction leaves a journal, which only a connection with write
// access can roll back. Returns SQLite's status.
static int roll_back_journal(Arena *handle_arena, const char *path) {
    Connection writer = {};
    int status = open_handle(&writer, handle_arena, path, SQLITE_OPEN_READWRITE);
    return status ? status : sqlite3_exec(writer.sqlite, "PRAGMA schema_version", nullptr, nullptr, nullptr);
}

// Errors other than a full disk are left to the first query. Returns SQLite's status.
static int open_read_only(Connection *connection, Arena *handle_arena, const char *path) {
    for (int attempt = 1;; attempt++) {
        int status = open_handle(connection, handle_arena, path, SQLITE_OPEN_READONLY);
        if (status || !sqlite3_exec(connection->sqlite, "PRAGMA schema_version", nullptr, nullptr, nullptr))
            return status;
        if (sqlite3_extended_errcode(connection->sqlite) == SQLITE_READONLY_ROLLBACK &&
            roll_back_journal(handle_arena, path) == SQLITE_OK) {
            arena_clear(handle_arena);
            continue;
        }
        if (!full_disk_caused_error(connection)) return status;
        arena_clear(handle_arena);
        status = open_handle(connection, handle_arena, full_disk_prepare_read(handle_arena, path),
                             SQLITE_OPEN_READONLY);
        if (!status) status = open_snapshot(connection);
        // A transaction cannot start while another process has the -shm file open but not initialised.
        if (status != SQLITE_READONLY || attempt == MAX_OPEN_ATTEMPTS) return status;
        arena_clear(handle_arena);
        connection->snapshot = nullptr;
        usleep(OPEN_RETRY_MICROSECONDS);
    }
}

bool connection_open(Arena *arena, const char *path, int flags, Connection **result, Error *error) {
    Connection *connection = *result = NEW(arena, Connection);
    *connection = (Connection){.arena = arena, .statements = hash_map_new(arena)};
    const char *uri = replica_detect(arena, path) ? replica_lock(arena, path) : nullptr;
    int status = !uri && flags == SQLITE_OPEN_READONLY
                     ? open_read_only(connection, arena_new_child(arena), path)
                     : open_handle(connection, arena, uri ? uri : path, flags);
    return status == SQLITE_OK ||
           fail(error, ERROR_INTERNAL, "cannot open %s: %s", path, sqlite3_errmsg(connection->sqlite));
}

static void check_sqlite_status(sqlite3 *sqlite, int status) {
    if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return;
    // Some calls return a status without recording it in the connection.
    error_throw(ERROR_INTERNAL, "the database failed: %s",
                sqlite3_errcode(sqlite) == status ? sqlite3_errmsg(sqlite) : sqlite3_errstr(status));
}

void connection_check_status(const Connection *connection, int status) {
    check_sqlite_status(connection->sqlite, status);
}

void connection_run_script(Connection *connection, const char *sql) {
    connection_check_status(connection, sqlite3_exec(connection->sqlite, sql, nullptr, nullptr, nullptr));
}

void connection_reset(Connection *connection) {
    for (sqlite3_stmt *statement = nullptr; (statement = sqlite3_next_stmt(connection->sqlite, statement));)
        if (statement != connection->snapshot && sqlite3_stmt_busy(statement)) sqlite3_reset(statement);
    if (!sqlite3_get_autocommit(connection->sqlite))
        sqlite3_exec(connection->sqlite, "ROLLBACK", nullptr, nullptr, nullptr);
}

static int bind_next_argument(sqlite3_stmt *statement, int index, char type, va_list *arguments) {
    if (type == 'i') return sqlite3_bind_int64(statement, index, va_arg(*arguments, int64_t));
    if (type == 'r') return sqlite3_bind_double(statement, index, va_arg(*arguments, double));
    if (type == 't')
        return sqlite3_bind_text(statement, index, va_arg(*arguments, const char *), -1, SQLITE_STATIC);
    Bytes bytes = va_arg(*arguments, Bytes);
    return sqlite3_bind_blob64(statement, index, bytes.size ? bytes.data : "", bytes.size, SQLITE_STATIC);
}

sqlite3_stmt *connection_prepare_va_list(Connection *connection, const char *sql, const char *types,
                                         va_list *arguments) {
    HashMapEntry *entry = hash_map_get_or_add(&connection->statements, bytes_from_string(sql));
    sqlite3_stmt *statement = entry->value;
    if (statement)
        sqlite3_reset(statement);
    else
        connection_check_status(
            connection,
            sqlite3_prepare_v3(connection->sqlite, sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, nullptr));
    entry->value = statement;
    int status = SQLITE_OK;
    for (int i = 0; types[i] && status == SQLITE_OK; i++)
        status = bind_next_argument(statement, i + 1, types[i], arguments);
    connection_check_status(connection, status);
    return statement;
}

sqlite3_stmt *connection_prepare(Connection *connection, const char *sql, const char *types, ...) {
    va_list arguments;
    va_start(arguments, types);
    sqlite3_stmt *statement = connection_prepare_va_list(connection, sql, types, &arguments);
    va_end(arguments);
    return statement;
}

bool statement_fetch_row(sqlite3_stmt *statement) {
    int status = sqlite3_step(statement);
    if (status == SQLITE_ROW) return true;
    sqlite3_reset(statement);
    check_sqlite_status(sqlite3_db_handle(statement), status);
    return false;
}

int statement_execute(sqlite3_stmt *statement) {
    while (statement_fetch_row(statement)) continue;
    return sqlite3_changes(sqlite3_db_handle(statement));
}

int64_t statement_fetch_integer(sqlite3_stmt *statement) {
    int64_t value = statement_fetch_row(statement) ? sqlite3_column_int64(statement, 0) : 0;
    sqlite3_reset(statement);
    return value;
}

Bytes statement_fetch_bytes(Arena *arena, sqlite3_stmt *statement) {
    Bytes value =
        bytes_copy(arena, statement_fetch_row(statement) ? statement_get_bytes(statement, 0) : (Bytes){});
    sqlite3_reset(statement);
    return value;
}

Bytes statement_get_bytes(sqlite3_stmt *statement, int column) {
    int type = sqlite3_column_type(statement, column);
    if (type == SQLITE_NULL) return (Bytes){};
    const char *data = sqlite3_column_blob(statement, column);
    size_t size = (size_t)sqlite3_column_bytes(statement, column);
    return (Bytes){size ? arena_check_allocation((void *)data) : "", size};
}

void statement_write_json_column(Buffer *out, sqlite3_stmt *statement, int column) {
    switch (sqlite3_column_type(statement, column)) {
    case SQLITE_INTEGER: json_write_integer(out, sqlite3_column_int64(statement, column)); break;
    case SQLITE_FLOAT: json_write_double(out, sqlite3_column_double(statement, column), false); break;
    case SQLITE_TEXT: json_write_bytes(out, statement_get_bytes(statement, column)); break;
    case SQLITE_BLOB:
        json_write_open(out, '{');
        json_write_key(out, "base64");
        json_write_base64(out, statement_get_bytes(statement, column));
        json_write_close(out, '}');
        break;
    default: json_write_string(out, nullptr);
    }
}
