// No write here syncs the log. The log is written in order, so the commit of a run makes its key durable.
#include "db/access/idempotency.h"

#include "db/chunks/pins.h"
#include "db/connection/statement.h"
#include "db/integrity/record_hash.h"

#define TOOK_EFFECT "r.status NOT IN ('running', 'failed', 'cancelled')"
#define DELETE_WITHOUT_EFFECT \
    "DELETE FROM retry_rows WHERE NOT EXISTS (SELECT 1 FROM run_rows r WHERE r.id = run AND " TOOK_EFFECT ")"

bool idempotency_find_record(Session *session, IdempotencyRecord *record) {
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT k.request, k.run, k.body, coalesce(k.status, iif(r.id, 200, 0)), coalesce(k.answer,"
        " json_patch(json_object('graph', r.graph, 'version', r.version, 'run', r.id), "
        "coalesce(r.report, '{}')))"
        " FROM retry_rows k LEFT JOIN run_rows r ON r.id = k.run AND " TOOK_EFFECT " WHERE k.key = ?",
        "b", HASH_KEY(record->key));
    MATCH(statement_fetch_row(row));
    Bytes request = statement_get_bytes(row, 0);
    memcpy(&record->request, request.data, MIN(request.size, sizeof record->request));
    record->run = sqlite3_column_int64(row, 1);
    record->body = bytes_copy(session->arena, statement_get_bytes(row, 2));
    record->status = sqlite3_column_int(row, 3);
    record->response = bytes_copy(session->arena, statement_get_bytes(row, 4));
    sqlite3_reset(row);
    return true;
}

bool idempotency_acquire_key(Session *session, const IdempotencyRecord *record) {
    session_execute_write(session, writer_run_unsynced_transaction,
                          "DELETE FROM retry_rows WHERE since < unixepoch('now', '-1 day')", "");
    return session_execute_write(session, writer_run_unsynced_transaction,
                                 "INSERT OR IGNORE INTO retry_rows (key, request) VALUES (?, ?)", "bb",
                                 HASH_KEY(record->key), HASH_KEY(record->request));
}

void idempotency_update_record(Session *session, const IdempotencyRecord *record) {
    session_execute_write(
        session, writer_run_unsynced_transaction,
        "UPDATE retry_rows SET run = nullif(?, 0), body = nullif(?, x''), status = nullif(?, 0),"
        " answer = nullif(?, x'') WHERE key = ?",
        "ibibb", record->run, record->body, (int64_t)record->status, record->response, HASH_KEY(record->key));
}

void idempotency_release_key(Session *session, const IdempotencyRecord *record) {
    session_execute_write(session, writer_run_unsynced_transaction, DELETE_WITHOUT_EFFECT " AND key = ?", "b",
                          HASH_KEY(record->key));
}

bool run_is_unfinished(Session *session, int64_t id) {
    return statement_fetch_integer(connection_prepare(
        session_get_reader(session), "SELECT status = 'running' FROM run_rows WHERE id = ?", "i", id));
}

bool run_mark_failed(Session *session, int64_t id, const char *reason) {
    return session_execute_write(
        session, writer_run_unsynced_transaction,
        "UPDATE run_rows SET status = 'failed', error = ?1,"
        " hash = " RUN_HASH_AFTER("'failed'", "?1") " WHERE status = 'running' AND id = ?2",
        "ti", reason, id);
}

// Returns a pin id above those of graphs, and below those of uploads.
static int64_t get_run_pin_id(int64_t id) {
    return id | INT64_C(1) << 60;
}

void run_pin(Session *session, int64_t id) {
    pin_acquire(session, get_run_pin_id(id));
}

void run_recover_interrupted(Session *session) {
    sqlite3_stmt *row = connection_prepare(session_get_reader(session),
                                           "SELECT id FROM run_rows WHERE status = 'running'", "");
    while (statement_fetch_row(row)) {
        int64_t id = sqlite3_column_int64(row, 0);
        if (!pin_is_active(session, get_run_pin_id(id)))
            run_mark_failed(session, id, "the server stopped during the run");
    }
    session_execute_write(
        session, writer_run_unsynced_transaction,
        DELETE_WITHOUT_EFFECT
        " AND status IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM run_rows r WHERE r.id = run AND r.status = 'running')",
        "");
}
