#include "db/history/pipelines.h"

#include "db/connection/statement.h"

#define AUDIT_COLUMNS "hash, actor, message, created_at"

static const char *copy_column_string(Session *session, sqlite3_stmt *row, int column) {
    Bytes bytes = statement_get_bytes(row, column);
    return bytes.data ? bytes_copy(session->arena, bytes).data : nullptr;
}

Pipeline pipeline_find(Session *session, const char *name, int64_t version) {
    Pipeline found = {.name = name};
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT version, passes, hash FROM pipeline_rows WHERE name = ?1 AND ?2 IN (0, version)"
        " ORDER BY version DESC LIMIT 1",
        "ti", name, version);
    while (statement_fetch_row(row))
        found = (Pipeline){.name = name,
                           .version = sqlite3_column_int64(row, 0),
                           .passes = copy_column_string(session, row, 1),
                           .hash = copy_column_string(session, row, 2)};
    return found;
}

bool pipeline_add(Session *session, const Pipeline *pipeline, const char *actor, const char *message,
                  Error *error) {
    return session_execute_write(
               session, writer_run_transaction,
               "INSERT OR IGNORE INTO pipeline_rows (name, version, passes, hash, actor, message)"
               " VALUES (?, ?, ?, ?, ?, ?)",
               "titttt", pipeline->name, pipeline->version, pipeline->passes, pipeline->hash, actor,
               message) ||
           fail(error, ERROR_CONFLICT,
                "another writer changed the pipeline \"%s\" meanwhile; nothing was stored", pipeline->name);
}

void pipeline_write_list(Session *session, Page page, Buffer *out) {
    sqlite3_stmt *rows = connection_prepare(session_get_reader(session),
                                            "SELECT name, max(version) AS version, " AUDIT_COLUMNS
                                            " FROM pipeline_rows WHERE name > ?"
                                            " GROUP BY name HAVING hash IS NOT NULL ORDER BY name",
                                            "t", page.after ? page.after : "");
    listing_write_page(session, "pipelines", rows, page.limit, out);
}

void pipeline_write_versions(Session *session, const char *name, Page page, Buffer *out) {
    sqlite3_stmt *rows =
        connection_prepare(session_get_reader(session),
                           "SELECT version, " AUDIT_COLUMNS
                           " FROM pipeline_rows WHERE name = ? AND version > ? ORDER BY version",
                           "tt", name, page.after ? page.after : "0");
    listing_write_page(session, "versions", rows, page.limit, out);
}

void pipeline_write_json(Session *session, const Pipeline *pipeline, Buffer *out) {
    listing_write_row(out, connection_prepare(session_get_reader(session),
                                              "SELECT name, version, " AUDIT_COLUMNS
                                              ", passes FROM pipeline_rows WHERE name = ? AND version = ?",
                                              "ti", pipeline->name, pipeline->version));
}
