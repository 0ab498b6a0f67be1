#include "db/profiles/profiles.h"

#include "db/history/cells.h"
#include "db/history/commit.h"
#include "db/profiles/lifecycle.h"

#include <math.h>

#define PROFILE_TABLES "profile_rows", "profile_node_rows", "profile_reference_rows"
#define NODE_COLUMNS "node, name, op, duration_us, flops, output_bytes, min, max, not_finite"

typedef struct {
    Session *session;
    const Run *run;
    const GraphHead *head;
    const NewProfile *profile;
    int64_t run_id;
} ProfileWrite;

static Digest insert_blob(Connection *connection, Bytes blob) {
    Digest digest = digest_compute(blob.data, blob.size);
    statement_execute(connection_prepare(connection,
                                         "INSERT OR IGNORE INTO profile_blob_rows (hash, data) VALUES (?, ?)",
                                         "bb", HASH_KEY(digest), blob));
    return digest;
}

static void insert_reference(Connection *connection, const ProfileWrite *write, int64_t position,
                             Bytes blob) {
    Digest digest = insert_blob(connection, blob);
    statement_execute(connection_prepare(connection, "INSERT INTO profile_reference_rows VALUES (?, ?, ?, ?)",
                                         "iiib", write->head->id, write->profile->version, position,
                                         HASH_KEY(digest)));
}

static bool insert_inputs(Connection *connection, const ProfileWrite *write, Error *error) {
    Arena *scratch = arena_new_child(write->session->arena);
    int64_t offset = 0, position = 1;
    EACH (size, write->profile->input_sizes) {
        Bytes blob;
        InputStream *stream = stream_from_file(scratch, write->profile->input_file, offset, (int64_t)*size);
        TRY(stream_read_all(scratch, stream, *size, "the temporary file of inputs", &blob, error));
        insert_reference(connection, write, position++, blob);
        offset += (int64_t)*size;
        arena_clear(scratch);
    }
    return true;
}

Digest profile_compute_hash(Connection *connection, int64_t graph, int64_t version) {
    static const char *const queries[] = {
        "SELECT run, samples FROM profile_rows WHERE graph = ? AND version = ?",
        "SELECT " NODE_COLUMNS " FROM profile_node_rows WHERE graph = ? AND version = ? ORDER BY node",
        "SELECT position, hash FROM profile_reference_rows WHERE graph = ? AND version = ? ORDER BY 1"};
    Hasher hasher = hasher_new();
    for (size_t i = 0; i < COUNT_OF(queries); i++) {
        sqlite3_stmt *row = connection_prepare(connection, queries[i], "ii", graph, version);
        while (statement_fetch_row(row))
            for (int column = 0; column < sqlite3_column_count(row); column++)
                cell_hash_value(&hasher, sqlite3_column_value(row, column));
    }
    return hasher_finish(&hasher);
}

static void update_hash(Connection *connection, int64_t graph, int64_t version) {
    Digest digest = profile_compute_hash(connection, graph, version);
    statement_execute(connection_prepare(connection,
                                         "UPDATE profile_rows SET hash = ? WHERE graph = ? AND version = ?",
                                         "bii", HASH_KEY(digest), graph, version));
}

static bool write_profile(Connection *connection, void *context, Error *error) {
    ProfileWrite *write = context;
    const NewProfile *profile = write->profile;
    int64_t graph = write->head->id;
    if (!statement_fetch_integer(
            connection_prepare(connection, "SELECT 1 FROM graph_rows WHERE id = ?", "i", graph)))
        return fail(error, ERROR_NOT_FOUND, "the graph \"%s\" was deleted meanwhile; nothing was stored",
                    write->head->name);
    for (const char *const *table = (const char *const[]){PROFILE_TABLES, nullptr}; *table; table++)
        statement_execute(connection_prepare(
            connection,
            arena_printf(write->session->arena, "DELETE FROM %s WHERE graph = ? AND version = ?", *table),
            "ii", graph, profile->version));
    write->run_id = commit_insert_unchanged_run(connection, write->run, write->head);
    statement_execute(connection_prepare(connection, "INSERT INTO profile_rows VALUES (?, ?, ?, ?, '')",
                                         "iiii", graph, profile->version, write->run_id,
                                         profile->sample_count));
    EACH (row, profile->rows)
        statement_execute(connection_prepare(
            connection, "INSERT INTO profile_node_rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            "iiittrrrrrr", graph, profile->version, (int64_t)row->node->id, node_get_label(row->node),
            row->node->op->name, row->duration_us, round(row->flops), row->output_bytes, row->min, row->max,
            row->non_finite_count));
    insert_reference(connection, write, 0, profile->statistics);
    TRY(insert_inputs(connection, write, error));
    update_hash(connection, graph, profile->version);
    return true;
}

bool profile_store(Session *session, const Run *run, const GraphHead *head, const NewProfile *profile,
                   int64_t *run_id, Error *error) {
    ProfileWrite write = {.session = session, .run = run, .head = head, .profile = profile};
    TRY(writer_run_transaction(session_get_writer(session), write_profile, &write, error));
    *run_id = write.run_id;
    return true;
}

StoredProfiles profile_list_newest(Session *session, const GraphHead *head, int64_t max_count) {
    StoredProfiles profiles = {};
    // Storing a profile creates the rows, so a database without rows has none.
    if (session->database->deferred) return profiles;
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT p.version, r.position, r.hash"
        " FROM (SELECT version, run FROM profile_rows WHERE graph = ?1 ORDER BY run DESC LIMIT ?2) p"
        " CROSS JOIN profile_reference_rows r ON r.graph = ?1 AND r.version = p.version"
        " WHERE length(r.hash) = 32 ORDER BY p.run DESC, r.position",
        "ii", head->id, max_count);
    while (statement_fetch_row(row)) {
        Digest digest = *(const Digest *)statement_get_bytes(row, 2).data;
        if (!sqlite3_column_int64(row, 1))
            PUSH(session->arena, profiles,
                 (StoredProfile){.version = sqlite3_column_int64(row, 0), .statistics = digest});
        else if (profiles.count)
            PUSH(session->arena, LAST(profiles).inputs, digest);
    }
    return profiles;
}

bool profile_read_blob(Session *session, const Digest *digest, Arena *arena, Bytes *blob, Error *error) {
    *blob =
        statement_fetch_bytes(arena, connection_prepare(session_get_reader(session),
                                                        "SELECT data FROM profile_blob_rows WHERE hash = ?",
                                                        "b", HASH_KEY(*digest)));
    return blob->size ||
           fail(error, ERROR_CONFLICT, "the profile was replaced or deleted meanwhile; repeat the request");
}

Bytes profile_read_measurements(Session *session, const GraphHead *head, int64_t version, Arena *arena) {
    return statement_fetch_bytes(
        arena, connection_prepare(session_get_reader(session),
                                  "SELECT data FROM measurement_rows JOIN profile_blob_rows USING (hash)"
                                  " WHERE graph = ? AND version = ?",
                                  "ii", head->id, version));
}

void profile_add_measurements(Connection *connection, const GraphHead *head, Bytes measurements) {
    if (!measurements.size) return;
    Digest digest = insert_blob(connection, measurements);
    statement_execute(connection_prepare(connection, "INSERT INTO measurement_rows VALUES (?, ?, ?)", "iib",
                                         head->id, head->version, HASH_KEY(digest)));
}

// The fork's version 1 equals the forked version. An earlier profile describes no version of the fork, so it
// gets no rows in the view.
void profile_copy_to_fork(Connection *connection, int64_t graph, int64_t parent, int64_t parent_version) {
    static const char *const statements[] = {
        "INSERT INTO profile_rows SELECT ?1, ?2, run, samples, hash FROM profile_rows WHERE graph = ?3 AND "
        "version = ?4",
        "INSERT INTO profile_reference_rows SELECT ?1, ?2, position, hash FROM profile_reference_rows WHERE "
        "graph = ?3 AND version = ?4",
        "INSERT INTO profile_node_rows SELECT ?1, ?2, " NODE_COLUMNS
        " FROM profile_node_rows WHERE graph = ?3 AND version = ?4 AND ?2"};
    int64_t source = statement_fetch_integer(connection_prepare(
        connection, "SELECT coalesce(max(version), -1) FROM profile_rows WHERE graph = ? AND version <= ?",
        "ii", parent, parent_version));
    if (source < 0) return;
    int64_t version = source == parent_version;
    for (size_t i = 0; i < COUNT_OF(statements); i++)
        statement_execute(
            connection_prepare(connection, statements[i], "iiii", graph, version, parent, source));
    if (!version) update_hash(connection, graph, version);
}

void profile_delete_graph(Connection *connection, int64_t graph) {
    static const char *const statements[] = {
        "DELETE FROM profile_rows WHERE graph = ?", "DELETE FROM profile_node_rows WHERE graph = ?",
        "DELETE FROM profile_reference_rows WHERE graph = ?", "DELETE FROM measurement_rows WHERE graph = ?"};
    for (size_t i = 0; i < COUNT_OF(statements); i++)
        statement_execute(connection_prepare(connection, statements[i], "i", graph));
}

int64_t profile_delete_unused_blobs(Connection *connection, int64_t max_bytes) {
    int64_t bytes = 0;
    sqlite3_stmt *row = connection_prepare(connection,
                                           "DELETE FROM profile_blob_rows WHERE id IN (SELECT id FROM ("
                                           " SELECT id, sum(length(data)) OVER (ORDER BY id) - length(data) "
                                           "AS preceding_bytes FROM profile_blob_rows"
                                           " WHERE hash NOT IN (SELECT hash FROM profile_reference_rows "
                                           "UNION SELECT hash FROM measurement_rows))"
                                           " WHERE preceding_bytes < ?) RETURNING length(data)",
                                           "i", max_bytes);
    while (statement_fetch_row(row)) bytes += sqlite3_column_int64(row, 0);
    return bytes;
}
