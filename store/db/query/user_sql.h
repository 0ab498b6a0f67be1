// Executes users' read-only SQL in child processes, because only there can time and memory be limited
// reliably: SQLite cannot interrupt a single function call, and its heap limit applies to a whole process.
#pragma once

#include "db/db.h"

// The limits of one query.
constexpr int SQL_MAX_TIMEOUT_MS = 10'000;
constexpr int SQL_MAX_ROWS = 1'000'000;
constexpr int SQL_MAX_HEAP_BYTES = 256 << 20;
constexpr int SQL_MAX_RESPONSE_BYTES = 64 << 20;
// The first argument of a child process.
constexpr char SQL_WORKER_COMMAND[] = "sql-worker";

// Executes `request`, which has "sql" and optionally "params", "format" (json or csv) and "timeout_ms". The
// result is allocated in the session's arena.
[[nodiscard]] bool user_sql_run(Session *session, const json_t *request, Bytes *response, Error *error);
// The main function of a child, which the program must run when its first argument is SQL_WORKER_COMMAND.
[[nodiscard]] bool user_sql_serve(Arena *arena, const char *path, Error *error);
