#include "db/history/batch.h"

#define POINTER_TYPE "RowBatch"

static constexpr int MAX_COLUMN_COUNT = 10;
static constexpr int BATCH_BYTES = 64 << 10;

typedef struct {
    sqlite3_vtab_cursor base;
    const RowBatch *batch;
    const char *cells[MAX_COLUMN_COUNT], *next_row;
    bool has_ended;
} BatchCursor;

static int connect_table(sqlite3 *sqlite, void *context, int argument_count, const char *const *arguments,
                         sqlite3_vtab **table, char **error) {
    (void)argument_count, (void)arguments, (void)error;
    *table = context;
    sqlite3_vtab_config(sqlite, SQLITE_VTAB_DIRECTONLY);
    return sqlite3_declare_vtab(sqlite,
                                "CREATE TABLE x (c0, c1, c2, c3, c4, c5, c6, c7, c8, c9, batch HIDDEN)");
}

static int disconnect_table(sqlite3_vtab *table) {
    (void)table;
    return SQLITE_OK;
}

// The only constraint is the function's argument.
static int plan_scan(sqlite3_vtab *table, sqlite3_index_info *plan) {
    (void)table;
    plan->aConstraintUsage[0] = (struct sqlite3_index_constraint_usage){.argvIndex = 1, .omit = true};
    return SQLITE_OK;
}

static int open_cursor(sqlite3_vtab *table, sqlite3_vtab_cursor **cursor) {
    (void)table;
    *cursor = sqlite3_malloc(sizeof(BatchCursor));
    return *cursor ? SQLITE_OK : SQLITE_NOMEM;
}

static int close_cursor(sqlite3_vtab_cursor *cursor) {
    sqlite3_free(cursor);
    return SQLITE_OK;
}

static int step_cursor(sqlite3_vtab_cursor *cursor) {
    BatchCursor *self = (BatchCursor *)cursor;
    self->has_ended = self->next_row == self->batch->cells->data + self->batch->cells->size;
    for (int i = 0; i < self->batch->column_count && !self->has_ended; i++)
        self->next_row = cell_get_next(self->cells[i] = self->next_row);
    return SQLITE_OK;
}

static int start_cursor(sqlite3_vtab_cursor *cursor, int plan, const char *plan_name, int argument_count,
                        sqlite3_value **arguments) {
    (void)plan, (void)plan_name, (void)argument_count;
    BatchCursor *self = (BatchCursor *)cursor;
    self->batch = sqlite3_value_pointer(arguments[0], POINTER_TYPE);
    self->next_row = self->batch->cells->data;
    return step_cursor(cursor);
}

static int is_cursor_at_end(sqlite3_vtab_cursor *cursor) {
    return ((const BatchCursor *)cursor)->has_ended;
}

static int read_column(sqlite3_vtab_cursor *cursor, sqlite3_context *context, int column) {
    cell_set_result(context, ((const BatchCursor *)cursor)->cells[column]);
    return SQLITE_OK;
}

void batch_register_module(Connection *connection) {
    static const sqlite3_module module = {.xConnect = connect_table,
                                          .xBestIndex = plan_scan,
                                          .xDisconnect = disconnect_table,
                                          .xOpen = open_cursor,
                                          .xClose = close_cursor,
                                          .xFilter = start_cursor,
                                          .xNext = step_cursor,
                                          .xEof = is_cursor_at_end,
                                          .xColumn = read_column};
    connection_check_status(connection, sqlite3_create_module(connection->sqlite, "rows_of", &module,
                                                              NEW(connection->arena, sqlite3_vtab)));
}

RowBatch batch_new(Connection *connection, Arena *arena, const RowTable *table, int64_t graph,
                   int64_t version, Hasher *hasher) {
    Buffer *sql = buffer_new(arena);
    int column_count = 0;
    // With OR ROLLBACK, SQLite needs no statement journal.
    buffer_printf(sql, "INSERT OR ROLLBACK INTO %s (graph, %s, %s) SELECT ?1, ?2", table->name,
                  table->version, table->columns);
    for (const char *comma = table->columns; comma; comma = strchr(comma + 1, ','))
        buffer_printf(sql, ", c%d", column_count++);
    buffer_append_string(sql, " FROM rows_of(?3)");
    return (RowBatch){.connection = connection,
                      .sql = buffer_get_string(sql),
                      .column_count = column_count,
                      .graph = graph,
                      .version = version,
                      .cells = buffer_new(arena),
                      .hasher = hasher};
}

void batch_prepare_statement(const RowBatch *batch) {
    connection_prepare(batch->connection, batch->sql, "");
}

void batch_end_row(RowBatch *batch) {
    if (batch->cells->size >= BATCH_BYTES) batch_finish(batch);
}

void batch_finish(RowBatch *batch) {
    if (!batch->cells->size) return;
    sqlite3_stmt *statement =
        connection_prepare(batch->connection, batch->sql, "ii", batch->graph, batch->version);
    connection_check_status(batch->connection,
                            sqlite3_bind_pointer(statement, 3, batch, POINTER_TYPE, nullptr));
    statement_execute(statement);
    hasher_update(batch->hasher, batch->cells->data, batch->cells->size);
    batch->cells->size = 0;
}
