#include "db/query/listing.h"

#include "base/json_write.h"
#include "db/internal.h"

#define VERSION_COLUMNS                                                                                      \
    "version, pass, params, actor, message, created_at, run, nodes, duration_ms, hash, nullif(revision, 0) " \
    "AS revision"
#define RUN_COLUMNS "id, graph, status, version, error, actor, created_at, duration_ms, build, request"

static bool is_json_column(const char *column) {
    return string_equal(column, "params") || string_equal(column, "request") ||
           string_equal(column, "report") || string_equal(column, "passes");
}

static void write_row_fields(Buffer *out, sqlite3_stmt *row, int column_count) {
    for (int i = 0; i < column_count; i++) {
        const char *name = sqlite3_column_name(row, i);
        if (is_json_column(name) && statement_get_bytes(row, i).size) {
            json_write_raw_field(out, name, arena_check_allocation((void *)sqlite3_column_text(row, i)));
        } else {
            json_write_key(out, name);
            statement_write_json_column(out, row, i);
        }
    }
}

void listing_write_page(Session *session, const char *key, sqlite3_stmt *rows, int64_t limit, Buffer *out) {
    Buffer *last_key = buffer_new(session->arena);
    int64_t row_count = 0;
    json_write_open_field(out, key, '[');
    while (statement_fetch_row(rows) && row_count++ < limit) {
        json_write_open(out, '{');
        write_row_fields(out, rows, sqlite3_column_count(rows));
        json_write_close(out, '}');
        last_key->size = 0;
        statement_write_json_column(last_key, rows, 0);
    }
    sqlite3_reset(rows);
    json_write_close(out, ']');
    if (row_count > limit) json_write_raw_field(out, "next", buffer_get_string(last_key));
}

bool listing_write_row(Buffer *out, sqlite3_stmt *row) {
    MATCH(statement_fetch_row(row));
    write_row_fields(out, row, sqlite3_column_count(row));
    sqlite3_reset(row);
    return true;
}

void listing_write_graphs(Session *session, Page page, Buffer *out) {
    sqlite3_stmt *rows =
        connection_prepare(session_get_reader(session), "SELECT * FROM graphs WHERE name > ? ORDER BY name",
                           "t", page.after ? page.after : "");
    listing_write_page(session, "graphs", rows, page.limit, out);
}

void listing_write_versions(Session *session, const GraphHead *head, Page page, Buffer *out) {
    sqlite3_stmt *rows = connection_prepare(
        session_get_reader(session),
        "SELECT " VERSION_COLUMNS " FROM version_rows WHERE graph = ? AND version > ? ORDER BY version", "it",
        head->id, page.after ? page.after : "0");
    listing_write_page(session, "versions", rows, page.limit, out);
}

void listing_write_runs(Session *session, const char *graph, Page page, Buffer *out) {
    const char *sql = graph ? "SELECT " RUN_COLUMNS
                              " FROM run_rows WHERE graph = ?1 AND id < ?2 ORDER BY id DESC"
                            : "SELECT " RUN_COLUMNS " FROM run_rows WHERE id < ?2 ORDER BY id DESC";
    listing_write_page(session, "runs",
                       connection_prepare(session_get_reader(session), sql, "tt", graph,
                                          page.after ? page.after : "9223372036854775807"),
                       page.limit, out);
}

bool listing_write_run(Session *session, int64_t id, Buffer *out) {
    return listing_write_row(
        out, connection_prepare(session_get_reader(session),
                                "SELECT " RUN_COLUMNS ", report FROM run_rows WHERE id = ?", "i", id));
}

bool listing_write_version(Session *session, const GraphHead *head, int64_t version, Buffer *out) {
    return listing_write_row(out, connection_prepare(session_get_reader(session),
                                                     "SELECT " VERSION_COLUMNS
                                                     " FROM version_rows WHERE graph = ? AND version = ?",
                                                     "ii", head->id, version));
}

void listing_write_node_relations(Session *session, const GraphHead *head, int64_t version, int64_t id,
                                  Buffer *out) {
    static const char *const relations[][2] = {
        {"readers",
         "SELECT n.id, n.name, n.op, e.src_port, e.dst_port FROM edge_rows e INDEXED BY edges_by_source"
         " CROSS JOIN node_rows n ON n.graph = ?1 AND n.id = e.dst AND n.born = e.born"
         " WHERE e.graph = ?1 AND e.src = ?3 AND n.born <= ?2 AND n.died > ?2 ORDER BY n.id, e.dst_port"},
        // Without the +, SQLite propagates the range to `o`, and scans all earlier origins.
        {"origins",
         "SELECT o.version, f.id, f.name, f.op FROM node_rows n"
         " CROSS JOIN origin_rows o ON o.graph = ?1 AND o.version = n.born AND o.node = ?3"
         " CROSS JOIN node_rows f ON f.graph = ?1 AND f.id = o.from_node AND f.born ="
         " (SELECT max(born) FROM node_rows WHERE graph = ?1 AND id = o.from_node AND born < o.version)"
         " WHERE n.graph = ?1 AND n.id = ?3 AND +n.born <= ?2 ORDER BY o.version, f.id"},
        {"heirs", "SELECT o.version, h.id, h.name, h.op FROM node_rows n"
                  " CROSS JOIN origin_rows o ON o.graph = ?1 AND o.version = n.died AND o.from_node = ?3"
                  " CROSS JOIN node_rows h ON h.graph = ?1 AND h.id = o.node AND h.born = o.version"
                  " WHERE n.graph = ?1 AND n.id = ?3 ORDER BY o.version, h.id"},
        {"sources", "SELECT source_graph AS graph, source_version AS version, source_node AS id,"
                    " coalesce(nullif(source_name, ''), source_tensor, '') AS name, source_op AS op,"
                    " source_deleted_at AS deleted_at"
                    " FROM source_rows s WHERE s.graph = (SELECT name FROM graph_rows WHERE id = ?1)"
                    " AND node = ?3 AND born <= ?2 AND died > ?2 ORDER BY source_node"}};
    for (size_t i = 0; i < COUNT_OF(relations); i++)
        listing_write_page(
            session, relations[i][0],
            connection_prepare(session_get_reader(session), relations[i][1], "iii", head->id, version, id),
            INT64_MAX, out);
}

int64_t db_find_last_version_with_node(Session *session, const GraphHead *head, int64_t version, int64_t id) {
    return statement_fetch_integer(connection_prepare(
        session_get_reader(session),
        "SELECT min(max(died) - 1, ?2) FROM node_rows WHERE graph = ?1 AND id = ?3 AND born <= ?2", "iii",
        head->id, version, id));
}

BlameEntries db_get_blame(Session *session, const GraphHead *head, int64_t id) {
    enum { GRAPH, VERSION, CHANGE, DELETED_AT, GRAPH_ID = 10 };
    BlameEntries entries = {};
    Buffer *fields = buffer_new(session->arena);
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT in_graph AS graph, version, change, deleted_at, pass, rule, actor, created_at, message, run,"
        " in_graph_id FROM blame_rows b WHERE b.graph = ? AND node = ? ORDER BY in_graph_id, version",
        "ti", head->name, id);
    while (statement_fetch_row(row)) {
        fields->size = 0;
        json_write_open(fields, '{');
        write_row_fields(fields, row, GRAPH_ID);
        json_write_close(fields, '}');
        GraphHead owner = {.name = bytes_copy(session->arena, statement_get_bytes(row, GRAPH)).data,
                           .id = sqlite3_column_int64(row, GRAPH_ID),
                           .is_deleted = sqlite3_column_type(row, DELETED_AT) != SQLITE_NULL};
        PUSH(session->arena, entries,
             (BlameEntry){.version = sqlite3_column_int64(row, VERSION),
                          .is_edit =
                              bytes_equal(statement_get_bytes(row, CHANGE), bytes_from_string("changed")),
                          .json = bytes_copy(session->arena, buffer_get_bytes(fields)),
                          .owner = owner});
    }
    return entries;
}

NodeIds db_find_nodes_by_name(Session *session, const GraphHead *head, int64_t version, const char *name) {
    NodeIds ids = {};
    // A tensor has the same name inside and outside a call. The node that computes it is preferred.
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT DISTINCT id FROM (SELECT id, rank() OVER (ORDER BY name != ?3, min(died, ?2 + 1) DESC,"
        " scope != 1 AND op = 'Data', op = 'PartitionedCall') AS priority FROM node_rows"
        " WHERE graph = ?1 AND +born <= ?2 AND (id, born) IN (SELECT * FROM ("
        " SELECT id, born FROM node_rows WHERE graph = ?1 AND name = ?3 UNION ALL"
        " SELECT node, born FROM tensor_rows WHERE graph = ?1 AND name = ?3))) WHERE priority = 1 ORDER BY "
        "id",
        "iit", head->id, version, name);
    while (statement_fetch_row(row)) PUSH(session->arena, ids, sqlite3_column_int64(row, 0));
    return ids;
}
