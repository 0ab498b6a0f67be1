// Checks the format of a database, and applies the embedded migrations.
#include "db/internal.h"

#include "db/chunks/chunk_refs.h"

#include <inttypes.h>
#include <stdio.h>

static constexpr int APPLICATION_ID = 0x50415353; // "PASS"
static constexpr int64_t WEIGHT_ROWS_FORMAT = 4;

static int64_t query_integer(Connection *connection, const char *sql) {
    return statement_fetch_integer(connection_prepare(connection, sql, ""));
}

// Applies the migrations after `format` in one transaction.
static void apply_migrations(Connection *connection, int64_t format) {
    connection_run_script(connection, "BEGIN IMMEDIATE");
    while (embedded_migrations[format]) {
        connection_run_script(connection, embedded_migrations[format++]);
        if (format == WEIGHT_ROWS_FORMAT) chunk_refs_backfill(connection);
    }
    char commit_sql[96];
    snprintf(commit_sql, sizeof commit_sql,
             "PRAGMA application_id = %d; PRAGMA user_version = %" PRId64 "; COMMIT", APPLICATION_ID, format);
    connection_run_script(connection, commit_sql);
}

int64_t migration_get_current_format() {
    int64_t count = 0;
    while (embedded_migrations[count]) count++;
    return count;
}

bool migration_read_format(Connection *connection, const char *path, int64_t *stored_format, Error *error) {
    int64_t current_format = migration_get_current_format(),
            format = *stored_format = query_integer(connection, "PRAGMA user_version");
    if (query_integer(connection, "PRAGMA application_id") != APPLICATION_ID &&
        query_integer(connection, "SELECT count(*) FROM sqlite_master"))
        return fail(error, ERROR_INVALID, "%s is not a Passbook database", path);
    if (format > current_format || format < 0)
        return fail(error, ERROR_INVALID,
                    "%s has format %" PRId64 ", from a newer Passbook; this release reads up to %" PRId64,
                    path, format, current_format);
    return true;
}

bool migration_apply_all(Connection *connection, const char *path, Error *error) {
    int64_t current_format = migration_get_current_format(), format;
    TRY(migration_read_format(connection, path, &format, error));
    if (sqlite3_db_readonly(connection->sqlite, "main"))
        return format == current_format ||
               fail(error, ERROR_INVALID,
                    "%s has the older format %" PRId64
                    " and is opened read-only; `passbook list` upgrades the file to format %" PRId64,
                    path, format, current_format);
    // Large pages suit weights. Only a file that is created with auto_vacuum can be truncated incrementally.
    if (!format)
        connection_run_script(connection, "PRAGMA page_size = 32768; PRAGMA auto_vacuum = INCREMENTAL");
    connection_run_script(connection, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                                      "PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 67108864");
    // An empty database holds nothing to lose, and its first durable commit syncs the schema too.
    if (!format) connection_run_script(connection, "PRAGMA synchronous = NORMAL");
    if (format < current_format) apply_migrations(connection, format);
    return true;
}
