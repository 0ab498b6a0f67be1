// Adds versions and runs to the history, and deletes graphs.
#include "db/history/commit.h"
#include "base/clock.h"
#include "db/chunks/chunk_refs.h"
#include "db/chunks/pins.h"
#include "db/history/deferred.h"
#include "db/history/forks.h"
#include "db/integrity/record_hash.h"
#include "db/profiles/lifecycle.h"
#include "ir/file_store.h"

#include <inttypes.h>
#include <math.h>

// A payload that a new version refers to. Its digest is computed when it is stored.
typedef struct {
    Blob *blob;
    int64_t version;
} PayloadUse;

typedef struct Commit {
    Session *session;
    const Run *run;
    GraphHead head;
    const char *status, *failure_reason;
    NewVersions versions;
    Graph *graph;
    VEC(Blob *) blobs; // not yet stored
    VEC(PayloadUse) payload_uses;
    int64_t scanned_version;        // the version whose payloads are being collected
    int64_t parent, parent_version; // of a fork; else 0
    Timestamp now;
    int64_t run_id;
} Commit;

static double round_to_microseconds(double milliseconds) {
    return round(milliseconds * 1e3) / 1e3;
}

static void insert_run(Connection *connection, Commit *commit, int64_t version) {
    commit->now = clock_get_timestamp();
    const Run *run = commit->run;
    // A run that was recorded as running keeps its id.
    bool was_running =
        run->id && statement_execute(connection_prepare(
                       connection, "DELETE FROM run_rows WHERE id = ? AND status = 'running'", "i", run->id));
    statement_execute(connection_prepare(
        connection,
        "INSERT INTO run_rows (id, graph, request, status, error, actor, created_at, duration_ms,"
        " build, version, report) VALUES (nullif(?, 0), ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, 0), ?)",
        "ittttttrtit", was_running ? run->id : 0, run->graph, run->request, commit->status,
        commit->failure_reason, run->actor, commit->now.string,
        round_to_microseconds(clock_get_ms() - run->started_ms), PASSBOOK_VERSION, version, run->report));
    commit->run_id = sqlite3_last_insert_rowid(connection->sqlite);
    statement_execute(connection_prepare(connection, "UPDATE run_rows SET hash = " RUN_HASH " WHERE id = ?",
                                         "i", commit->run_id));
}

static bool check_head(Connection *connection, const GraphHead *head, Error *error) {
    GraphHead current = {};
    sqlite3_stmt *row =
        connection_prepare(connection, "SELECT id, head FROM graph_rows WHERE name = ?", "t", head->name);
    while (statement_fetch_row(row))
        current = (GraphHead){.id = sqlite3_column_int64(row, 0), .version = sqlite3_column_int64(row, 1)};
    if (current.id == head->id && current.version == head->version) return true;
    return fail(error, ERROR_CONFLICT,
                "another writer changed the graph \"%s\" meanwhile, and the head is now version %" PRId64
                "; nothing was stored",
                head->name, current.version);
}

static void insert_version(Connection *connection, Commit *commit, const NewVersion *version) {
    GraphHead *head = &commit->head;
    head->version++;
    Digest rows = rows_write_version(connection, commit->session->arena, head->id, head->version,
                                     &version->delta, &commit->graph->weights);
    statement_execute(connection_prepare(
        connection,
        "INSERT INTO version_rows (graph, version, pass, params, actor, message, created_at, run, nodes,"
        " duration_ms, next_node, next_scope, revision, hash)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, 0), nullif(?, 0), ?, '')",
        "iitttttiiriii", head->id, head->version, version->pass, version->params, commit->run->actor,
        commit->run->message, commit->now.string, commit->run_id, (int64_t)version->node_count,
        round_to_microseconds(version->duration_ms), (int64_t)version->next_node,
        (int64_t)version->next_scope, (int64_t)version->revision));
    statement_execute(connection_prepare(
        connection,
        "UPDATE version_rows AS v SET hash = " VERSION_HASH(PARENT_HASH) " WHERE graph = ?1 AND version = ?2",
        "iib", head->id, head->version, HASH_KEY(rows)));
    profile_add_measurements(connection, head, version->measurements);
}

static bool write_versions(Connection *connection, Commit *commit, Error *error) {
    GraphHead *head = &commit->head;
    TRY(check_head(connection, head, error));
    chunks_commit(commit->session->chunks, connection, commit->blobs.items, commit->blobs.count);
    if (!head->id) {
        statement_execute(connection_prepare(connection, "INSERT INTO graph_rows VALUES (NULL, ?, 0, 0, 0)",
                                             "t", head->name));
        head->id = sqlite3_last_insert_rowid(connection->sqlite);
        TRY(!commit->parent ||
            forks_add_parent(connection, head->id, commit->parent, commit->parent_version, error));
        if (commit->parent)
            profile_copy_to_fork(connection, head->id, commit->parent, commit->parent_version);
    }
    EACH (use, commit->payload_uses)
        chunk_refs_add(connection, head->id,
                       &(WeightReference){.version = use->version,
                                          .size = (int64_t)use->blob->size,
                                          .digest = *blob_get_digest(use->blob)});
    insert_run(connection, commit, head->version + (int64_t)commit->versions.count);
    EACH (version, commit->versions) insert_version(connection, commit, version);
    statement_execute(connection_prepare(
        connection, "UPDATE graph_rows SET head = ?, next_node = ?, next_scope = ? WHERE id = ?", "iiii",
        head->version, (int64_t)head->next_node, (int64_t)head->next_scope, head->id));
    return true;
}

// A failed commit discards the graph, so the blob can be marked as stored now, which also lists it only once.
static void collect_payload(void *context, const Literal *literal) {
    Commit *commit = context;
    if (literal_is_inline(literal)) return;
    PUSH(commit->session->arena, commit->payload_uses, (PayloadUse){literal->blob, commit->scanned_version});
    if (literal->blob->is_stored) return;
    ChunkStore *file_store = commit->session->database->file_store;
    if (file_store) {
        file_store_index_blob(file_store, literal->blob);
        return;
    }
    literal->blob->is_stored = true;
    PUSH(commit->session->arena, commit->blobs, literal->blob);
}

static void collect_node_payloads(Commit *commit, const NodeRecord *node) {
    attrs_visit_literals(node->attrs, collect_payload, commit);
    attrs_visit_literals(node->annotations, collect_payload, commit);
    for (uint32_t i = 0; i < node->output_count; i++)
        attrs_visit_literals(node->outputs[i].info.attrs, collect_payload, commit);
    for (uint32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i].info) attrs_visit_literals(node->inputs[i].info->attrs, collect_payload, commit);
}

static void collect_delta_payloads(Commit *commit, const Delta *delta) {
    commit->scanned_version++;
    EACH (change, delta->nodes)
        if (change->after) collect_node_payloads(commit, change->after);
    EACH (change, delta->scopes) {
        if (!change->after) continue;
        attrs_visit_literals(change->after->info->attrs, collect_payload, commit);
        attrs_visit_literals(change->after->info->defaults, collect_payload, commit);
    }
}

typedef VEC(Commit) Commits;

static bool write_commits(Connection *connection, void *context, Error *error) {
    EACH (commit, *(Commits *)context) TRY(write_versions(connection, commit, error));
    return true;
}

static bool store_commits(Session *session, Commits commits, Error *error) {
    EACH (commit, commits) {
        commit->session = session;
        EACH (version, commit->versions) collect_delta_payloads(commit, &version->delta);
    }
    chunks_flush(session->chunks);
    TRY((session->database->has_unsynced_commits ? writer_run_unsynced_transaction : writer_run_transaction)(
        session_get_writer(session), write_commits, &commits, error));
    chunks_mark_committed(session->chunks);
    return true;
}

// Assigns the ids that store_commits would, and keeps the commits for commit_write_deferred.
static void defer_commits(Database *database, Commits commits) {
    DeferredHistory *history = database->deferred;
    EACH (commit, commits) {
        commit->run = CLONE(database->arena, commit->run, 1);
        commit->versions.items = CLONE(database->arena, commit->versions.items, commit->versions.count);
        PUSH(database->arena, history->commits, *commit);
        if (!commit->head.id) commit->head.id = ++history->graph_count;
        commit->head.version += (int64_t)commit->versions.count;
        commit->run_id = ++history->run_count;
        PUSH(database->arena, history->heads, commit->head);
    }
}

void commit_write_deferred(Session *session, const DeferredHistory *history) {
    Error error;
    if (!store_commits(session, (Commits){.items = history->commits.items, .count = history->commits.count},
                       &error))
        error_throw(error.kind, "%s", error.message);
}

bool db_commit_all(Session *session, CommitRequest *requests, size_t count, Error *error) {
    Commits commits = {};
    for (const CommitRequest *request = requests; request < requests + count; request++) {
        Commit commit = {.session = session,
                         .run = request->run,
                         .head = request->head,
                         .status = "committed",
                         .versions = request->versions,
                         .graph = request->lease->graph,
                         .scanned_version = request->head.version};
        if (!request->head.id) {
            commit.parent = request->lease->id;
            commit.parent_version = request->lease->version;
        }
        request->lease->version = 0;
        commit.head.next_node = MAX(commit.head.next_node, (uint32_t)commit.graph->nodes.count);
        commit.head.next_scope = MAX(commit.head.next_scope, (uint32_t)commit.graph->scopes.count);
        PUSH(session->arena, commits, commit);
    }
    if (session->database->deferred)
        defer_commits(session->database, commits);
    else
        TRY(store_commits(session, commits, error));
    for (size_t i = 0; i < count; i++) {
        CommitRequest *request = &requests[i];
        request->head = commits.items[i].head;
        request->run_id = commits.items[i].run_id;
        request->lease->id = request->head.id;
        request->lease->version = request->head.version;
        lease_release(request->lease);
    }
    session_unlock_graph(session);
    return true;
}

bool db_commit_versions(Session *session, const Run *run, GraphHead *head, NewVersions versions, Lease *lease,
                        int64_t *run_id, Error *error) {
    CommitRequest request = {.run = run, .head = *head, .versions = versions, .lease = lease};
    TRY(db_commit_all(session, &request, 1, error));
    *head = request.head;
    *run_id = request.run_id;
    return true;
}

int64_t commit_insert_unchanged_run(Connection *connection, const Run *run, const GraphHead *head) {
    Commit commit = {.run = run, .status = "unchanged"};
    insert_run(connection, &commit, head->version);
    return commit.run_id;
}

static bool write_run(Connection *connection, void *context, Error *) {
    Commit *commit = context;
    insert_run(connection, commit, commit->head.version);
    return true;
}

int64_t db_record_run(Session *session, const Run *run, const GraphHead *head, const char *status,
                      const char *failure_reason) {
    Commit commit = {
        .session = session, .run = run, .head = *head, .status = status, .failure_reason = failure_reason};
    Error error;
    if (session->database->deferred)
        commit.run_id = ++session->database->deferred->run_count;
    else if (!writer_run_transaction(session_get_writer(session), write_run, &commit, &error))
        error_throw(error.kind, "%s", error.message);
    session_unlock_graph(session);
    return commit.run_id;
}

static bool delete_rows(Connection *connection, void *context, Error *error) {
    Commit *commit = context;
    TRY(check_head(connection, &commit->head, error));
    pin_graph_chunks(connection, commit->head.id);
    insert_run(connection, commit, 0);
    profile_delete_graph(connection, commit->head.id);
    forks_delete_graph(connection, commit->head.id, commit->run_id);
    return true;
}

bool db_delete_graph(Session *session, const Run *run, const GraphHead *head, int64_t *run_id, Error *error) {
    Commit commit = {.session = session, .run = run, .head = *head, .status = "deleted"};
    TRY(writer_run_transaction(session_get_writer(session), delete_rows, &commit, error));
    cache_evict_graph(session->database->cache, head->id);
    session_unlock_graph(session);
    *run_id = commit.run_id;
    return true;
}
