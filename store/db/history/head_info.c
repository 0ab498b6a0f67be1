#include "db/history/head_info.h"

#include "db/internal.h"

const char *head_info_get_hash(Session *session, const GraphHead *head) {
    const char *hash = "";
    // Only an ETag needs the hash, which a database in memory has no client for.
    if (session->database->deferred) return hash;
    sqlite3_stmt *row = connection_prepare(session_get_reader(session),
                                           "SELECT hash FROM version_rows WHERE graph = ? AND version = ?",
                                           "ii", head->id, head->version);
    while (statement_fetch_row(row)) hash = bytes_copy(session->arena, statement_get_bytes(row, 0)).data;
    return hash;
}

bool head_info_has_source(Session *session, const GraphHead *head, const char *source_id) {
    bool has_source = false;
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT json_extract(r.request, '$.source') IS ?2 FROM version_rows v"
        " CROSS JOIN run_rows r ON r.id = v.run WHERE v.graph = ?1 AND r.request GLOB '{\"submit\":*'"
        " ORDER BY v.version DESC LIMIT 1",
        "it", head->id, source_id);
    while (statement_fetch_row(row)) has_source = sqlite3_column_int(row, 0);
    return has_source;
}
