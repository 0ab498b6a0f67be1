// Checks the database apart from the graphs' own rows: the file, the schema, the runs, the pipelines and the
// chunks.
#include "base/json_read.h"
#include "db/integrity/checker.h"
#include "db/integrity/record_hash.h"

#include <stdio.h>

void check_report_add_problem(CheckReport *report, const char *graph, int64_t version, const char *format,
                              ...) {
    if (report->problems.count == MAX_CHECK_PROBLEMS) return;
    char message[sizeof(Error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    Arena *arena = report->arena;
    CheckProblem problem = {.graph = graph ? arena_strdup(arena, graph) : nullptr,
                            .version = version,
                            .message = arena_strdup(arena, message)};
    PUSH(arena, report->problems, problem);
}

static const char *get_column_string(sqlite3_stmt *row, int column) {
    return (const char *)sqlite3_column_text(row, column);
}

// Reports each row of `sql` as a problem: graph, version and message. `graph`, unless nullptr, is bound to
// ?1.
static void report_rows(const IntegrityChecker *checker, const char *sql, const char *graph) {
    sqlite3_stmt *row = connection_prepare(checker->connection, sql, graph ? "t" : "", graph);
    while (statement_fetch_row(row))
        check_report_add_problem(checker->report, get_column_string(row, 0), sqlite3_column_int64(row, 1),
                                 "%s", get_column_string(row, 2));
}

const char *integrity_check_chunk(IntegrityChecker *checker, const Digest *digest) {
    HashMapEntry *entry = hash_map_get_or_add(&checker->chunks, HASH_KEY(*digest));
    if (!entry->value) {
        cancellation_check();
        entry->value = "are missing";
        // The SQL differs from that of chunk_refs_visit, whose cached statement is being stepped.
        sqlite3_stmt *row = connection_prepare(
            checker->connection, "SELECT data FROM chunk_rows WHERE hash = ?1", "b", HASH_KEY(*digest));
        for (; statement_fetch_row(row); checker->report->chunk_count++) {
            Bytes data = statement_get_bytes(row, 0);
            Digest actual = digest_compute(data.data, data.size);
            entry->value = bytes_equal(HASH_KEY(actual), HASH_KEY(*digest)) ? "" : "have been altered";
        }
    }
    return *(const char *)entry->value ? entry->value : nullptr;
}

// A later upload of the same weights would share such a chunk.
static void check_unused_chunks(IntegrityChecker *checker) {
    sqlite3_stmt *row = connection_prepare(checker->connection, "SELECT hash FROM chunk_rows", "");
    while (statement_fetch_row(row)) {
        Bytes key = statement_get_bytes(row, 0);
        Digest digest = {{}};
        if (key.size == sizeof digest) memcpy(&digest, key.data, key.size);
        if (!hash_map_get(&checker->chunks, key) && integrity_check_chunk(checker, &digest))
            check_report_add_problem(
                checker->report, nullptr, 0,
                "the weights %s, which no version uses, have been altered; gc removes unused weights",
                digest_to_hex(&digest).string);
    }
}

// An auditor's queries go through the views, and a trigger could change what is committed. Tables, views and
// indexes that others have added do no harm.
static void check_schema(const IntegrityChecker *checker, Arena *scratch) {
    Connection *reference;
    Error error;
    if (!connection_open(scratch, ":memory:", SQLITE_OPEN_READWRITE, &reference, &error) ||
        !migration_apply_all(reference, "", &error))
        error_throw(error.kind, "%s", error.message);
    sqlite3_stmt *row =
        connection_prepare(reference, "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL", "");
    while (statement_fetch_row(row))
        if (!statement_fetch_integer(connection_prepare(
                checker->connection, "SELECT 1 FROM sqlite_master WHERE name = ? AND sql = ?", "tt",
                get_column_string(row, 1), get_column_string(row, 2))))
            check_report_add_problem(checker->report, nullptr, 0, "the %s %s has been altered or dropped",
                                     get_column_string(row, 0), get_column_string(row, 1));
    report_rows(checker,
                "SELECT NULL, 0, 'the trigger ' || name || ' has been added' FROM sqlite_master WHERE type = "
                "'trigger'",
                nullptr);
}

// A graph that is created later with the same id would inherit such rows.
static void check_orphaned_rows(const IntegrityChecker *checker, const char *table, Arena *scratch) {
    report_rows(
        checker,
        arena_printf(
            scratch,
            "WITH RECURSIVE owners(id) AS (SELECT min(graph) FROM %1$s UNION ALL"
            " SELECT (SELECT min(graph) FROM %1$s WHERE graph > owners.id) FROM owners WHERE id NOT NULL)"
            " SELECT NULL, 0, '%1$s has rows of the graph with the id ' || quote(id) || ', which does not "
            "exist'"
            " FROM owners WHERE id NOT NULL AND id NOT IN"
            " (SELECT id FROM graph_rows UNION SELECT id FROM deleted_graph_rows)",
            table),
        nullptr);
}

// Only the runs reveal a version, or a whole graph, whose rows were all removed.
static void check_runs(const IntegrityChecker *checker, const char *name) {
    report_rows(checker,
                "SELECT ?1, (SELECT min(version) FROM history WHERE graph = ?1 AND run = r.id),"
                " 'the record of run ' || id || ' has been altered'"
                " FROM run_rows r WHERE graph = ?1 AND hash IS NOT " RUN_HASH,
                name);
    report_rows(
        checker,
        "SELECT ?1, version, 'run ' || id || ' committed this version,"
        " but the history has no such version from run ' || id"
        " FROM run_rows r WHERE graph = ?1 AND status = 'committed'"
        " AND id > (SELECT coalesce(max(id), 0) FROM run_rows WHERE graph = ?1 AND status = 'deleted')"
        " AND NOT EXISTS (SELECT 1 FROM graph_rows g JOIN version_rows v ON v.graph = g.id"
        "  WHERE g.name = ?1 AND v.version = r.version AND v.run = r.id)",
        name);
    report_rows(checker,
                "SELECT ?1, v.version, 'the record of run ' || v.run || ', which committed this version,"
                " is missing' FROM graph_rows g"
                " JOIN version_rows v ON v.graph = g.id WHERE g.name = ?1"
                " AND NOT EXISTS (SELECT 1 FROM run_rows WHERE id = v.run AND graph = ?1)",
                name);
    checker->report->run_count += statement_fetch_integer(
        connection_prepare(checker->connection, "SELECT count(*) FROM run_rows WHERE graph = ?", "t", name));
}

static void check_pipelines(const IntegrityChecker *checker) {
    sqlite3_stmt *row =
        connection_prepare(checker->connection, "SELECT name, version, passes, hash FROM pipeline_rows", "");
    while (statement_fetch_row(row)) {
        Bytes passes = statement_get_bytes(row, 2);
        Digest digest = digest_compute(passes.data, passes.size);
        if (!string_equal(passes.data ? digest_to_hex(&digest).string : nullptr, get_column_string(row, 3)))
            check_report_add_problem(checker->report, nullptr, 0, "the pipeline %s@%s has been altered",
                                     get_column_string(row, 0), get_column_string(row, 1));
    }
    report_rows(
        checker,
        "SELECT NULL, 0, format('the pipeline %s@%s is not what run %d used', pipeline, version, min(run))"
        " FROM pipeline_runs r WHERE NOT EXISTS (SELECT 1 FROM pipeline_rows"
        "  WHERE name = r.pipeline AND version = r.version AND hash = r.hash) GROUP BY pipeline, version",
        nullptr);
}

static void check_named_graph(IntegrityChecker *checker, Session *session, const char *name, Arena *scratch) {
    CheckReport *report = checker->report;
    GraphHead head = db_get_head(session, arena_strdup(report->arena, name));
    if (head.id) {
        PUSH(report->arena, report->graphs, head);
        integrity_check_graph(checker, &head, scratch);
        integrity_check_profiles(checker, &head);
    }
    check_runs(checker, head.name);
    arena_clear(scratch);
}

// Checks the history that deleted graphs retain for their forks.
static void check_deleted_graphs(IntegrityChecker *checker, Arena *scratch) {
    sqlite3_stmt *row = connection_prepare(
        checker->connection,
        "SELECT name || ' (deleted)', id, head, EXISTS (SELECT 1 FROM run_rows"
        " WHERE id = d.run AND graph = d.name AND status = 'deleted') FROM deleted_graph_rows d",
        "");
    while (statement_fetch_row(row)) {
        GraphHead head = {.name = arena_check_allocation((void *)get_column_string(row, 0)),
                          .id = sqlite3_column_int64(row, 1),
                          .version = sqlite3_column_int64(row, 2),
                          .next_node = UINT32_MAX,
                          .next_scope = UINT32_MAX,
                          .is_deleted = true};
        if (!sqlite3_column_int(row, 3))
            check_report_add_problem(checker->report, head.name, 0,
                                     "the record of the run that deleted the graph is missing");
        if (!statement_fetch_integer(connection_prepare(
                checker->connection, "SELECT 1 FROM fork_rows WHERE parent = ?", "i", head.id)))
            check_report_add_problem(checker->report, head.name, 0,
                                     "no fork refers to the graph's retained history");
        integrity_check_graph(checker, &head, scratch);
        arena_clear(scratch);
    }
}

static void check_whole_file(IntegrityChecker *checker, Session *session, Arena *scratch) {
    sqlite3_stmt *row = connection_prepare(
        checker->connection, "SELECT name FROM graph_rows UNION SELECT graph FROM run_rows", "");
    while (statement_fetch_row(row)) {
        const char *name = arena_check_allocation((void *)get_column_string(row, 0));
        if (sqlite3_column_type(row, 0) == SQLITE_TEXT && bytes_are_valid_utf8(statement_get_bytes(row, 0)))
            check_named_graph(checker, session, name, scratch);
        else
            check_report_add_problem(checker->report, name, 0,
                                     "a graph or a run has a name that is not text");
    }
    report_rows(
        checker,
        "SELECT NULL, 0, iif(id = before + 2, 'the record of run ' || (id - 1) || ' is missing',"
        " 'the records of the runs between ' || before || ' and ' || id || ' are missing')"
        " FROM (SELECT id, lag(id, 1, 0) OVER (ORDER BY id) AS before FROM run_rows) WHERE id > before + 1",
        nullptr);
    for (int i = 0; i < ROW_TABLE_COUNT; i++) check_orphaned_rows(checker, row_tables[i].name, scratch);
    for (const char *const *table =
             STRINGS("version_rows", "weight_rows", "fork_rows", "profile_rows", "profile_node_rows",
                     "profile_reference_rows", "measurement_rows");
         *table; table++)
        check_orphaned_rows(checker, *table, scratch);
    check_deleted_graphs(checker, scratch);
    check_unused_chunks(checker);
    check_pipelines(checker);
}

typedef struct {
    IntegrityChecker checker;
    Session *session;
    const char *graph;
} CheckJob;

static bool check_contents(void *context, Error *) {
    CheckJob *job = context;
    Arena *scratch = arena_new_child(job->session->arena);
    check_schema(&job->checker, scratch);
    if (job->graph) {
        check_named_graph(&job->checker, job->session, job->graph, scratch);
        return true;
    }
    report_rows(
        &job->checker,
        "SELECT NULL, 0, 'SQLite finds the file damaged: ' || integrity_check FROM pragma_integrity_check(10)"
        " WHERE integrity_check != 'ok'",
        nullptr);
    check_whole_file(&job->checker, job->session, scratch);
    return true;
}

void db_check_integrity(Session *session, const char *graph, CheckReport *report) {
    CheckJob job = {.checker = {.connection = session_get_reader(session),
                                .report = report,
                                .chunks = hash_map_new(session->arena)},
                    .session = session,
                    .graph = graph};
    Error error;
    record_hash_register_function(session_get_reader(session));
    statement_execute(connection_prepare(session_get_reader(session), "BEGIN", ""));
    bool is_finished = error_try(check_contents, &job, &error);
    int code = sqlite3_errcode(session_get_reader(session)->sqlite);
    connection_reset(session_get_reader(session));
    if (is_finished) return;
    // A torn page or a dropped table is a problem to report. Any other failure says nothing about the file.
    if (error.kind == ERROR_CANCELLED || (code != SQLITE_CORRUPT && !report->problems.count))
        error_throw(error.kind, "%s", error.message);
    check_report_add_problem(report, nullptr, 0, "the check could not continue: %s", error.message);
}

ReplayRecord db_get_replay_record(Session *session, const GraphHead *head, int64_t version) {
    ReplayRecord record = {.pass = "", .params = "{}", .build = ""};
    sqlite3_stmt *row =
        connection_prepare(session_get_reader(session),
                           "SELECT pass, params, build, next_node, next_scope, revision FROM version_rows v"
                           " JOIN run_rows r ON r.id = v.run WHERE v.graph = ? AND v.version = ?",
                           "ii", head->id, version);
    while (statement_fetch_row(row))
        record = (ReplayRecord){.pass = bytes_copy(session->arena, statement_get_bytes(row, 0)).data,
                                .params = bytes_copy(session->arena, statement_get_bytes(row, 1)).data,
                                .build = bytes_copy(session->arena, statement_get_bytes(row, 2)).data,
                                .next_node = (uint32_t)sqlite3_column_int64(row, 3),
                                .next_scope = (uint32_t)sqlite3_column_int64(row, 4),
                                .revision = sqlite3_column_int64(row, 5)};
    return record;
}
