// Decodes rows into records. Most JSON cells recur, so equal cells are parsed only once.
#include "codec/json/decode.h"
#include "db/internal.h"

typedef struct {
    JsonDecoder json; // its scratch is cleared after each cell
    Connection *connection;
    Arena *arena;              // for the records
    int64_t graph;             // its id
    HashMap parsed;            // decoded cells, by kind, dtype and JSON text
    Buffer *key;               // a reused buffer for keys of `parsed`
    VEC(InputRecord) inputs;   // of the current node
    VEC(OutputRecord) outputs; // of the current node
} RowReader;

// A statement's current row. Edges and tensors are read in step with their nodes.
typedef struct {
    sqlite3_stmt *statement;
    bool has_row;
} RowCursor;

typedef enum { CELL_ATTRS, CELL_INFO, CELL_TYPE } CellKind;

static int64_t get_column_integer(sqlite3_stmt *row, int column) {
    return sqlite3_column_int64(row, column);
}

static bool parse_cell(RowReader *reader, CellKind kind, DType dtype, Bytes json_text, void **result) {
    const JsonDecoder *json = &reader->json;
    json_t *tree = nullptr;
    arena_clear(json->scratch);
    TRY(!json_text.data || json_parse(json->scratch, json_text, &tree, json->error));
    if (kind == CELL_ATTRS) return json_decode_attrs(json, tree, OP_Unknown, (const Attrs **)result);
    if (kind == CELL_INFO)
        return json_decode_value_info(json, tree, *result = NEW(json->graph->arena, ValueInfo));
    Type *type = *result = NEW(json->graph->arena, Type);
    type->dtype = dtype;
    return json_decode_shape(json, tree, type);
}

static bool read_cell(RowReader *reader, CellKind kind, DType dtype, Bytes json_text, const void **result) {
    *result = nullptr;
    if (kind != CELL_TYPE &&
        (!json_text.data || (kind == CELL_ATTRS && bytes_equal(json_text, bytes_from_string("{}")))))
        return true;
    reader->key->size = 0;
    buffer_append(reader->key, (char[]){(char)kind, (char)dtype}, 2);
    buffer_append(reader->key, json_text.data, json_text.size);
    HashMapEntry *entry = hash_map_get_or_add(&reader->parsed, buffer_get_bytes(reader->key));
    TRY(entry->value || parse_cell(reader, kind, dtype, json_text, &entry->value));
    *result = entry->value;
    return true;
}

static const char *get_column_string(sqlite3_stmt *row, int column) {
    const char *value = (const char *)sqlite3_column_text(row, column);
    return value ? value : "";
}

// Skips the rows of earlier node states, and returns whether the current row belongs to the given state.
static bool seek_node_state(RowCursor *cursor, int64_t id, int64_t valid_from) {
    for (; cursor->has_row; cursor->has_row = statement_fetch_row(cursor->statement)) {
        int64_t row_id = get_column_integer(cursor->statement, 0),
                row_valid_from = get_column_integer(cursor->statement, 1);
        if (row_id > id || (row_id == id && row_valid_from >= valid_from))
            return row_id == id && row_valid_from == valid_from;
    }
    return false;
}

static bool read_inputs(RowReader *reader, RowCursor *edges, NodeRecord *node, int64_t valid_from) {
    reader->inputs.count = 0;
    for (sqlite3_stmt *row = edges->statement; seek_node_state(edges, node->id, valid_from);
         edges->has_row = statement_fetch_row(row)) {
        InputRecord input = {.source = (uint32_t)get_column_integer(row, 3),
                             .port = (int32_t)get_column_integer(row, 4),
                             .capture = (uint32_t)get_column_integer(row, 5),
                             .info = nullptr,
                             .label = ""};
        TRY(read_cell(reader, CELL_INFO, 0, statement_get_bytes(row, 6), (const void **)&input.info));
        while ((int64_t)reader->inputs.count < get_column_integer(row, 2))
            PUSH(reader->arena, reader->inputs, (InputRecord){});
        PUSH(reader->arena, reader->inputs, input);
    }
    while (reader->inputs.count < node->operand_count) PUSH(reader->arena, reader->inputs, (InputRecord){});
    node->input_count = (uint32_t)reader->inputs.count;
    node->inputs = CLONE(reader->arena, reader->inputs.items, reader->inputs.count);
    return true;
}

static bool read_output(RowReader *reader, sqlite3_stmt *row, OutputRecord *output) {
    const ValueInfo *stored_info;
    DType dtype;
    *output = (OutputRecord){.name = graph_intern_name(reader->json.graph, statement_get_bytes(row, 2))};
    TRY(read_cell(reader, CELL_INFO, 0, statement_get_bytes(row, 6), (const void **)&stored_info));
    if (stored_info) output->info = *stored_info;
    output->info.in_value_info = get_column_integer(row, 5);
    if (stored_info || !*get_column_string(row, 3)) return true;
    return dtype_parse(get_column_string(row, 3), &dtype, reader->json.error) &&
           read_cell(reader, CELL_TYPE, dtype, statement_get_bytes(row, 4),
                     (const void **)&output->info.type);
}

static bool read_outputs(RowReader *reader, RowCursor *tensors, NodeRecord *node, int64_t valid_from) {
    reader->outputs.count = 0;
    for (; seek_node_state(tensors, node->id, valid_from);
         tensors->has_row = statement_fetch_row(tensors->statement)) {
        OutputRecord output;
        TRY(read_output(reader, tensors->statement, &output));
        PUSH(reader->arena, reader->outputs, output);
    }
    node->output_count = (uint32_t)reader->outputs.count;
    node->outputs = CLONE(reader->arena, reader->outputs.items, reader->outputs.count);
    return true;
}

static bool read_node(RowReader *reader, sqlite3_stmt *row, NodeRecord *node) {
    Graph *graph = reader->json.graph;
    *node = (NodeRecord){.id = (uint32_t)get_column_integer(row, 0),
                         .scope = (uint32_t)get_column_integer(row, 2),
                         .order = get_column_integer(row, 3),
                         .name = graph_intern_name(graph, statement_get_bytes(row, 4)),
                         .op = graph_intern_op(graph, get_column_string(row, 6), get_column_string(row, 5)),
                         .operand_count = (uint32_t)get_column_integer(row, 7),
                         .passthrough_fields = bytes_copy(graph->arena, statement_get_bytes(row, 10))};
    return read_cell(reader, CELL_ATTRS, 0, statement_get_bytes(row, 8), (const void **)&node->attrs) &&
           read_cell(reader, CELL_ATTRS, 0, statement_get_bytes(row, 9), (const void **)&node->annotations);
}

// The query for each table. The parameters ?3 and ?4 select node states: a range of ids, or an id and `born`.
typedef struct {
    const char *nodes, *edges, *tensors;
} NodeQueries;

#define NODE_QUERIES(states)                                                                            \
    {"SELECT id, born, scope, position, name, op, domain, operands, attrs, marks, notes FROM node_rows" \
     " WHERE graph = ?1 AND died > ?2 AND id " states " ORDER BY id",                                   \
     "SELECT dst, born, dst_port, src, src_port, capture, info FROM edge_rows"                          \
     " WHERE graph = ?1 AND dst " states " ORDER BY dst, born, dst_port",                               \
     "SELECT node, born, name, dtype, shape, listed, info FROM tensor_rows"                             \
     " WHERE graph = ?1 AND node " states " ORDER BY node, born, port"}

static const NodeQueries id_range_queries = NODE_QUERIES("BETWEEN ?3 AND ?4 AND born <= ?2"),
                         single_state_queries = NODE_QUERIES("= ?3 AND born = ?4");

static RowCursor open_cursor(const RowReader *reader, const char *sql, int64_t version, int64_t first,
                             int64_t last) {
    sqlite3_stmt *statement =
        connection_prepare(reader->connection, sql, "iiii", reader->graph, version, first, last);
    return (RowCursor){statement, statement_fetch_row(statement)};
}

// Appends the nodes of `version` that `queries` select with the parameters `selector3` and `selector4`.
static bool read_nodes(RowReader *reader, int64_t version, const NodeQueries *queries, int64_t selector3,
                       int64_t selector4, Records *records) {
    RowCursor nodes = open_cursor(reader, queries->nodes, version, selector3, selector4);
    if (!nodes.has_row) return true;
    RowCursor edges = open_cursor(reader, queries->edges, version, selector3, selector4);
    RowCursor tensors = open_cursor(reader, queries->tensors, version, selector3, selector4);
    for (; nodes.has_row; nodes.has_row = statement_fetch_row(nodes.statement)) {
        cancellation_check();
        NodeRecord *node = NEW(reader->arena, NodeRecord);
        int64_t valid_from = get_column_integer(nodes.statement, 1);
        TRY(read_node(reader, nodes.statement, node));
        TRY(read_inputs(reader, &edges, node, valid_from) &&
            read_outputs(reader, &tensors, node, valid_from));
        PUSH(reader->arena, records->nodes, node);
    }
    return true;
}

#define SCOPE_QUERY(states) \
    "SELECT id, owner, slot, position, attrs FROM scope_rows WHERE graph = ?1 AND died > ?2 AND id " states

// Appends the scopes with ids from `first` to `last` that the version has.
static bool read_scopes(RowReader *reader, int64_t version, int64_t first, int64_t last, Records *records) {
    const JsonDecoder *json = &reader->json;
    const char *sql = first == last ? SCOPE_QUERY("= ?3 AND born = (SELECT max(born) FROM scope_rows"
                                                  " WHERE graph = ?1 AND id = ?4 AND born <= ?2)")
                                    : SCOPE_QUERY("BETWEEN ?3 AND ?4 AND born <= ?2 ORDER BY id");
    RowCursor scopes = open_cursor(reader, sql, version, first, last);
    for (sqlite3_stmt *row = scopes.statement; scopes.has_row; scopes.has_row = statement_fetch_row(row)) {
        cancellation_check();
        ScopeInfo *info = NEW(json->graph->arena, ScopeInfo);
        ScopeRecord scope = {.id = (uint32_t)get_column_integer(row, 0),
                             .owner = (uint32_t)get_column_integer(row, 1),
                             .info = info};
        json_t *tree;
        info->attribute_name =
            scope.owner ? graph_intern_string(json->graph, statement_get_bytes(row, 2)) : nullptr;
        info->position = get_column_integer(row, 3);
        arena_clear(json->scratch);
        TRY(json_parse(json->scratch, statement_get_bytes(row, 4), &tree, json->error));
        TRY(json_decode_scope_info(json, tree, record_is_function(&scope), info));
        PUSH(reader->arena, records->scopes, CLONE(reader->arena, &scope, 1));
    }
    return true;
}

// Opens a snapshot, and fails if the graph has been deleted. If `arena` is nullptr, the records are valid
// until the session's next read. After a throw, the snapshot stays open until the session closes.
static bool begin_read_transaction(RowReader *reader, Session *session, const GraphHead *head, Graph *graph,
                                   Arena *arena, Error *error) {
    if (!session->row_scratch) session->row_scratch = arena_new_child(session->arena);
    Arena *scratch = session->row_scratch;
    arena_clear(scratch);
    *reader = (RowReader){
        .json = {.graph = graph, .scratch = arena_new_child(scratch), .from_store = true, .error = error},
        .connection = session_get_reader(session),
        .arena = arena ? arena : scratch,
        .graph = head->id,
        .parsed = hash_map_new(scratch),
        .key = buffer_new(scratch)};
    chunks_flush(session->chunks);
    statement_execute(connection_prepare(session_get_reader(session), "BEGIN", ""));
    const char *sql = head->is_deleted ? "SELECT 1 FROM deleted_graph_rows WHERE id = ?"
                                       : "SELECT 1 FROM graph_rows WHERE id = ?";
    if (statement_fetch_integer(connection_prepare(session_get_reader(session), sql, "i", head->id)))
        return true;
    connection_reset(session_get_reader(session));
    return fail(error, ERROR_NOT_FOUND, "the graph \"%s\" has been deleted", head->name);
}

static bool end_read_transaction(const RowReader *reader, bool succeeded) {
    connection_reset(reader->connection);
    if (succeeded) return true;
    reader->json.error->kind = ERROR_INTERNAL;
    return fail_with_context(reader->json.error, "the database is damaged");
}

bool rows_load_version(Session *session, const GraphHead *head, int64_t version, Graph *graph, Error *error) {
    RowReader reader;
    Records records = {};
    TRY(begin_read_transaction(&reader, session, head, graph, nullptr, error));
    TRY(end_read_transaction(&reader,
                             read_scopes(&reader, version, 0, UINT32_MAX, &records) &&
                                 read_nodes(&reader, version, &id_range_queries, 0, UINT32_MAX, &records)));
    TRY(graph_restore(graph, &records, error));
    arena_clear(session->row_scratch);
    return true;
}

static bool read_states(RowReader *reader, const VersionStates *states, Records *records) {
    EACH (key, states->scopes) TRY(read_scopes(reader, states->version, key->id, key->id, records));
    EACH (key, states->nodes)
        TRY(read_nodes(reader, states->version, &single_state_queries, key->id, key->valid_from, records));
    return true;
}

bool rows_load_states(Session *session, const GraphHead *head, const VersionStates *states, Graph *graph,
                      Error *error) {
    RowReader reader;
    Records records = {};
    return begin_read_transaction(&reader, session, head, graph, nullptr, error) &&
           end_read_transaction(&reader, read_states(&reader, states, &records)) &&
           graph_restore(graph, &records, error);
}

static void label_inputs(const RowReader *reader, int64_t version, NodeRecord *node) {
    for (InputRecord *input = node->inputs; input < node->inputs + node->input_count; input++) {
        if (!input->source) continue;
        sqlite3_stmt *row = connection_prepare(
            reader->connection,
            "SELECT iif(?4 < 0 AND n.name != '', n.name, coalesce(t.name, n.op)) FROM node_rows n"
            " LEFT JOIN tensor_rows t ON t.graph = ?1 AND t.node = ?3 AND t.born = n.born AND t.port = "
            "max(?4, 0)"
            " WHERE n.graph = ?1 AND n.id = ?3 AND n.born <= ?2 ORDER BY n.born DESC LIMIT 1",
            "iiii", reader->graph, version, (int64_t)input->source, (int64_t)input->port);
        while (statement_fetch_row(row))
            input->label = arena_strdup(reader->arena, get_column_string(row, 0));
    }
}

static bool read_one_node(RowReader *reader, int64_t version, int64_t id, NodeRecord **node) {
    Records records = {};
    int64_t valid_from = statement_fetch_integer(connection_prepare(
        reader->connection, "SELECT max(born) FROM node_rows WHERE graph = ? AND id = ? AND born <= ?", "iii",
        reader->graph, id, version));
    TRY(read_nodes(reader, version, &single_state_queries, id, valid_from, &records));
    *node = records.nodes.count ? records.nodes.items[0] : nullptr;
    if (*node) label_inputs(reader, version, *node);
    return true;
}

bool db_read_node(Session *session, const GraphHead *head, int64_t version, uint32_t id, Graph *owner_graph,
                  NodeRecord **node, Error *error) {
    RowReader reader;
    return begin_read_transaction(&reader, session, head, owner_graph, owner_graph->arena, error) &&
           end_read_transaction(&reader, read_one_node(&reader, version, id, node));
}

static bool read_changed_nodes(RowReader *reader, int64_t from, int64_t to, Delta *delta) {
    // With max(), SQLite takes the other columns from the row that has it: the node's last change.
    sqlite3_stmt *row =
        connection_prepare(reader->connection,
                           "SELECT node, rule, max(version) FROM change_rows"
                           " WHERE graph = ? AND version > ? AND version <= ? GROUP BY node ORDER BY node",
                           "iii", reader->graph, MIN(from, to), MAX(from, to));
    while (statement_fetch_row(row)) {
        NodeRecord *before, *after;
        TRY(read_one_node(reader, from, get_column_integer(row, 0), &before) &&
            read_one_node(reader, to, get_column_integer(row, 0), &after));
        NodeChange *change = delta_add_node(reader->arena, delta, before, after);
        if (change && from < to && *get_column_string(row, 1))
            change->rule = graph_intern_string(reader->json.graph, statement_get_bytes(row, 1));
    }
    return true;
}

static bool read_changed_scopes(RowReader *reader, int64_t from, int64_t to, Delta *delta) {
    sqlite3_stmt *row = connection_prepare(
        reader->connection,
        "SELECT id FROM scope_rows INDEXED BY scopes_by_birth WHERE graph = ?1 AND born > ?2 AND born <= ?3"
        " UNION SELECT id FROM scope_rows INDEXED BY scopes_by_death WHERE graph = ?1 AND died > ?2 AND died "
        "<= ?3"
        " AND died < " OPEN_VALID_TO " ORDER BY id",
        "iii", reader->graph, MIN(from, to), MAX(from, to));
    while (statement_fetch_row(row)) {
        Records before = {}, after = {};
        int64_t id = get_column_integer(row, 0);
        TRY(read_scopes(reader, from, id, id, &before) && read_scopes(reader, to, id, id, &after));
        delta_add_scope(reader->arena, delta, before.scopes.count ? *before.scopes.items : nullptr,
                        after.scopes.count ? *after.scopes.items : nullptr);
    }
    return true;
}

bool db_read_delta(Session *session, const GraphHead *head, int64_t from, int64_t to, Graph *owner_graph,
                   Delta *delta, Error *error) {
    RowReader reader;
    *delta = (Delta){};
    return begin_read_transaction(&reader, session, head, owner_graph, owner_graph->arena, error) &&
           end_read_transaction(&reader, read_changed_nodes(&reader, from, to, delta) &&
                                             read_changed_scopes(&reader, from, to, delta));
}
