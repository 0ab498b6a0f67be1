// Checks a graph's profiles against their hashes, and the measurements of its versions against its runs.
#include "db/integrity/checker.h"
#include "db/profiles/lifecycle.h"

static bool is_blob_intact(const IntegrityChecker *checker, Bytes hash) {
    bool is_intact = false;
    cancellation_check();
    sqlite3_stmt *row = connection_prepare(checker->connection,
                                           "SELECT data FROM profile_blob_rows WHERE hash = ?", "b", hash);
    while (statement_fetch_row(row)) {
        Bytes data = statement_get_bytes(row, 0);
        Digest actual = digest_compute(data.data, data.size);
        is_intact = bytes_equal(HASH_KEY(actual), hash);
    }
    return is_intact;
}

static bool is_profile_intact(const IntegrityChecker *checker, const GraphHead *head, int64_t version,
                              Bytes hash) {
    Digest actual = profile_compute_hash(checker->connection, head->id, version);
    bool is_intact = bytes_equal(HASH_KEY(actual), hash);
    sqlite3_stmt *row =
        connection_prepare(checker->connection,
                           "SELECT DISTINCT hash FROM profile_reference_rows WHERE graph = ? AND version = ?",
                           "ii", head->id, version);
    while (statement_fetch_row(row))
        is_intact = is_intact && is_blob_intact(checker, statement_get_bytes(row, 0));
    return is_intact;
}

// The hash of a run covers its report, which has the hash of the measurements of each pass.
static void check_measurements(const IntegrityChecker *checker, const GraphHead *head) {
    sqlite3_stmt *row = connection_prepare(
        checker->connection,
        "SELECT version, max(stored), max(reported) IS lower(hex(max(stored))) FROM ("
        " SELECT version, hash AS stored, NULL AS reported FROM measurement_rows WHERE graph = ?1 UNION ALL"
        " SELECT json_extract(p.value, '$.version'), NULL, json_extract(p.value, '$.measurements')"
        " FROM run_rows r, json_each(r.report, '$.passes') p"
        " WHERE r.id IN (SELECT run FROM version_rows WHERE graph = ?1) AND instr(r.report, "
        "'\"measurements\"')"
        " AND json_valid(r.report) AND json_extract(p.value, '$.measurements') NOT NULL) GROUP BY version",
        "i", head->id);
    while (statement_fetch_row(row))
        if (!sqlite3_column_int(row, 2) || !is_blob_intact(checker, statement_get_bytes(row, 1)))
            check_report_add_problem(
                checker->report, head->name, sqlite3_column_int64(row, 0),
                "the measurements that the version's pass used are missing or have been altered");
}

void integrity_check_profiles(IntegrityChecker *checker, const GraphHead *head) {
    sqlite3_stmt *row = connection_prepare(
        checker->connection, "SELECT version, hash FROM profile_rows WHERE graph = ?", "i", head->id);
    while (statement_fetch_row(row))
        if (!is_profile_intact(checker, head, sqlite3_column_int64(row, 0), statement_get_bytes(row, 1)))
            check_report_add_problem(checker->report, head->name, sqlite3_column_int64(row, 0),
                                     "the profile has been altered; run profile again to replace it");
    check_measurements(checker, head);
}
