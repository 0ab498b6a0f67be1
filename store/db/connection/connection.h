// One SQLite connection with its cache of prepared statements. Get a statement from connection_prepare, and
// step it with the statement_ functions. A failure of SQLite is thrown.
#pragma once

#include "base/bytes.h"
#include "base/hash_map.h"

#include <sqlite3.h>
#include <stdarg.h>

// How long SQLite waits for another connection's lock.
constexpr int BUSY_TIMEOUT_MS = 30000;

typedef struct Connection {
    Arena *arena;           // owns the connection
    sqlite3 *sqlite;        // not thread-safe
    HashMap statements;     // prepared statements, by their SQL
    sqlite3_stmt *snapshot; // on a full disk: keeps one read transaction open until the connection closes
    struct Connection *next_idle; // in Database.idle_readers
} Connection;

// Returns the URI of the file at `path`, with the query string `parameters`.
const char *connection_make_uri(Arena *arena, const char *path, const char *parameters);
// Returns the absolute path without symbolic links, from which SQLite derives the names of its -wal and -shm
// files. The file need not exist.
const char *connection_resolve_path(Arena *arena, const char *path);

// Opens `path` with SQLite's `flags`, until `arena` is cleared. A read-only connection also opens on a full
// disk.
[[nodiscard]] bool connection_open(Arena *arena, const char *path, int flags, Connection **result,
                                   Error *error);
// Throws unless `status` is SQLITE_OK, SQLITE_ROW or SQLITE_DONE.
void connection_check_status(const Connection *connection, int status);
// Resets every statement and rolls back, so that the connection holds no lock.
void connection_reset(Connection *connection);

// Executes `sql` without caching it. For several statements at once, and for pragmas, which take effect when
// they are compiled.
void connection_run_script(Connection *connection, const char *sql);
// Returns the statement ready to step, with one argument bound for each letter of `types`:
// i int64_t, r double, t C string (nullptr for NULL), b Bytes. Text and bytes must outlive the stepping.
sqlite3_stmt *connection_prepare(Connection *connection, const char *sql, const char *types, ...);
// As connection_prepare, with the arguments in a va_list.
sqlite3_stmt *connection_prepare_va_list(Connection *connection, const char *sql, const char *types,
                                         va_list *arguments);
// Steps, and returns whether there is a row. Resets the statement if there is none.
bool statement_fetch_row(sqlite3_stmt *statement);
// Steps to the end, and returns the number of rows changed.
int statement_execute(sqlite3_stmt *statement);
// Returns the first column of the first row, or 0 if there is no row.
int64_t statement_fetch_integer(sqlite3_stmt *statement);
// Returns a copy of the first column of the first row, or empty bytes if there is no row.
Bytes statement_fetch_bytes(Arena *arena, sqlite3_stmt *statement);
// Returns a column of the current row without copying it. `data` is nullptr for NULL.
Bytes statement_get_bytes(sqlite3_stmt *statement, int column);
// Writes a column as a JSON value.
void statement_write_json_column(Buffer *out, sqlite3_stmt *statement, int column);
