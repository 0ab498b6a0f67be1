// The child process for users' SQL: one read-only statement at a time, under a default-deny authorizer.
#include "base/child_process.h"
#include "base/json_read.h"
#include "base/json_write.h"
#include "base/suggest.h"
#include "db/connection/connection.h"
#include "db/query/user_sql.h"

static const char allowed_functions[] =
    " -> ->> abs acos asin atan atan2 avg ceil ceiling char coalesce concat concat_ws cos count cume_dist"
    " date datetime degrees dense_rank exp first_value floor format glob group_concat hex ifnull iif instr"
    " json json_array json_array_length json_extract json_group_array json_group_object json_insert"
    " json_object json_patch json_quote json_remove json_replace json_set json_type json_valid julianday"
    " lag last_value lead length like likelihood likely ln log log10 log2 lower ltrim max min mod"
    " nth_value ntile nullif percent_rank pi pow power printf quote radians random rank replace round"
    " row_number rtrim sign sin sqlite_version sqrt strftime string_agg substr substring sum tan time"
    " total trim trunc typeof unicode unixepoch unlikely upper current_date current_time current_timestamp ";

static bool is_allowed_function(const char *name) {
    size_t size = strlen(name);
    for (const char *match = allowed_functions; size && (match = strcasestr(match + 1, name));)
        if (match[-1] == ' ' && match[size] == ' ') return true;
    return false;
}

static int authorize_action(void *context, int action, const char *first, const char *second,
                            const char *database, const char *view) {
    (void)context, (void)first, (void)database, (void)view;
    if (action == SQLITE_FUNCTION) return is_allowed_function(second) ? SQLITE_OK : SQLITE_DENY;
    return action == SQLITE_SELECT || action == SQLITE_READ || action == SQLITE_RECURSIVE ? SQLITE_OK
                                                                                          : SQLITE_DENY;
}

static bool fail_with_sqlite(sqlite3 *sqlite, Error *error) {
    int code = sqlite3_errcode(sqlite);
    const char *message = sqlite3_errmsg(sqlite);
    if (code == SQLITE_NOMEM || code == SQLITE_TOOBIG)
        return fail(error, ERROR_UNPROCESSABLE, "the query needs more than the limit of %d MiB of memory",
                    SQL_MAX_HEAP_BYTES >> 20);
    if (code == SQLITE_AUTH || strstr(message, "cannot modify"))
        return fail(error, ERROR_FORBIDDEN, "SQL is read-only, and only SELECT is allowed (%s)", message);
    return fail(error, ERROR_INVALID, "SQL: %s", message);
}

static void finalize_statement(void *statement) {
    sqlite3_finalize(statement);
}

static bool prepare_statement(sqlite3 *sqlite, Arena *arena, const char *sql, sqlite3_stmt **statement,
                              Error *error) {
    sqlite3_stmt *next_statement = nullptr;
    // The authorizer is not called for the columns of a NATURAL or USING join. But a table can only be
    // referenced by its name, and SQL has no escape sequences for identifiers.
    if (strcasestr(sql, "access_token_rows"))
        return fail(error, ERROR_FORBIDDEN, "SQL cannot read the tokens in access_token_rows");
    if (sqlite3_prepare_v2(sqlite, sql, -1, statement, &sql)) return fail_with_sqlite(sqlite, error);
    if (!*statement) return fail(error, ERROR_INVALID, "\"sql\" contains no statement");
    arena_defer(arena, finalize_statement, *statement);
    bool has_more = sqlite3_prepare_v2(sqlite, sql, -1, &next_statement, nullptr) || next_statement;
    sqlite3_finalize(next_statement);
    if (has_more)
        return fail(error, ERROR_INVALID,
                    "\"sql\" contains several statements; send one SQL statement at a time");
    return sqlite3_stmt_readonly(*statement) ||
           fail(error, ERROR_FORBIDDEN, "SQL is read-only, and only SELECT is allowed");
}

static void bind_value(sqlite3_stmt *statement, int index, const json_t *value, Arena *arena) {
    Bytes bytes = json_get_bytes(value);
    if (json_is_array(value) || json_is_object(value)) {
        Buffer *json = buffer_new(arena);
        json_write_tree(json, value);
        bytes = buffer_get_bytes(json);
    }
    if (bytes.data)
        sqlite3_bind_text64(statement, index, bytes.data, bytes.size, SQLITE_STATIC, SQLITE_UTF8);
    else if (json_is_real(value))
        sqlite3_bind_double(statement, index, json_real_value(value));
    else if (!json_is_null(value))
        sqlite3_bind_int64(statement, index, json_integer_value(value) + json_is_true(value));
}

static bool bind_params(sqlite3_stmt *statement, const json_t *params, Arena *arena, Error *error) {
    int parameter_count = sqlite3_bind_parameter_count(statement);
    if (!json_is_object(params) &&
        ((params && !json_is_array(params)) || json_array_size(params) != (size_t)parameter_count))
        return fail(error, ERROR_INVALID,
                    "the statement has %d parameters, so \"params\" must be an array of %d values",
                    parameter_count, parameter_count);
    for (int i = 1; i <= parameter_count; i++) {
        const char *name = sqlite3_bind_parameter_name(statement, i);
        const json_t *value = json_is_array(params) ? json_array_get(params, (size_t)i - 1)
                                                    : json_object_get(params, name ? name + 1 : "");
        if (!value) return fail(error, ERROR_INVALID, "\"params\" lacks %s", name ? name : "a name for ?");
        bind_value(statement, i, value, arena);
    }
    return true;
}

// A spreadsheet would evaluate a string that starts like a formula, so such a string is prefixed with an
// apostrophe.
static void write_csv_string(Buffer *out, Bytes bytes) {
    buffer_append_char(out, '"');
    if (bytes.size && bytes.data[0] && strchr("=+-@\t\r\n", bytes.data[0])) buffer_append_char(out, '\'');
    for (size_t i = 0; i < bytes.size; i++) {
        if (bytes.data[i] == '"') buffer_append_char(out, '"');
        buffer_append_char(out, bytes.data[i]);
    }
    buffer_append_char(out, '"');
}

static void write_csv_row(Buffer *out, sqlite3_stmt *statement, bool is_header) {
    for (int i = 0; i < sqlite3_column_count(statement); i++) {
        int type = sqlite3_column_type(statement, i);
        if (i) buffer_append_char(out, ',');
        if (is_header)
            write_csv_string(out, bytes_from_string(sqlite3_column_name(statement, i)));
        else if (type == SQLITE_TEXT)
            write_csv_string(out, statement_get_bytes(statement, i));
        else if (type == SQLITE_INTEGER)
            buffer_append_integer(out, sqlite3_column_int64(statement, i));
        else if (type == SQLITE_FLOAT)
            buffer_append_double(out, sqlite3_column_double(statement, i), false);
        else if (type == SQLITE_BLOB)
            buffer_printf(out, "<%d bytes>", sqlite3_column_bytes(statement, i));
    }
    buffer_append_string(out, "\r\n");
}

static void write_json_row(Buffer *out, sqlite3_stmt *statement, bool is_header) {
    if (is_header) {
        json_write_open(out, '{');
        json_write_key(out, "columns");
    }
    json_write_open(out, '[');
    for (int i = 0; i < sqlite3_column_count(statement); i++) {
        if (is_header)
            json_write_string(out, sqlite3_column_name(statement, i));
        else
            statement_write_json_column(out, statement, i);
    }
    json_write_close(out, ']');
    if (is_header) json_write_open_field(out, "rows", '[');
}

static bool write_rows(Buffer *out, sqlite3_stmt *statement, bool is_csv, Error *error) {
    void (*write_row)(Buffer *, sqlite3_stmt *, bool) = is_csv ? write_csv_row : write_json_row;
    write_row(out, statement, true);
    int status;
    for (int row_count = 1; (status = sqlite3_step(statement)) == SQLITE_ROW; row_count++) {
        size_t size = out->size;
        for (int i = 0; i < sqlite3_column_count(statement); i++)
            if (sqlite3_column_type(statement, i) >= SQLITE_TEXT)
                size += (size_t)sqlite3_column_bytes(statement, i);
        if (row_count > SQL_MAX_ROWS || size > SQL_MAX_RESPONSE_BYTES)
            return fail(error, ERROR_UNPROCESSABLE,
                        "the query's result is over the limit of %d rows or %d MiB; add a LIMIT",
                        SQL_MAX_ROWS, SQL_MAX_RESPONSE_BYTES >> 20);
        write_row(out, statement, false);
    }
    if (!is_csv) {
        json_write_close(out, ']');
        json_write_close(out, '}');
        buffer_append_char(out, '\n');
    }
    return status == SQLITE_DONE || fail_with_sqlite(sqlite3_db_handle(statement), error);
}

static bool handle_query(void *sqlite, Arena *arena, Bytes bytes, Buffer *out, Error *error) {
    json_t *request;
    const char *sql = "", *format = "json";
    int64_t timeout_ms = SQL_MAX_TIMEOUT_MS;
    size_t is_csv;
    sqlite3_stmt *statement;
    TRY(json_parse(arena, bytes, &request, error));
    TRY(json_check_keys(request, STRINGS("sql", "params", "format", "timeout_ms"), error) &&
        json_require_field(request, "sql", error));
    TRY(json_read_string_field(request, "sql", &sql, error) &&
        json_read_integer_field(request, "timeout_ms", &timeout_ms, error));
    TRY(json_read_string_field(request, "format", &format, error) &&
        suggestion_find_name(format, STRINGS("json", "csv"), "format", &is_csv, error));
    if (timeout_ms < 1 || timeout_ms > SQL_MAX_TIMEOUT_MS)
        return fail(error, ERROR_INVALID, "\"timeout_ms\" must be from 1 to %d, not %lld", SQL_MAX_TIMEOUT_MS,
                    (long long)timeout_ms);
    child_set_timeout(timeout_ms);
    TRY(prepare_statement(sqlite, arena, sql, &statement, error) &&
        bind_params(statement, json_get_field(request, "params"), arena, error));
    return write_rows(out, statement, is_csv, error);
}

static void sandbox_connection(Connection *connection) {
    sqlite3 *sqlite = connection->sqlite;
    // Sorts stay in the limited heap instead of spilling to files. The JSON tables declare their schema on
    // first use, which the authorizer would deny.
    connection_run_script(connection, "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -32000;"
                                      "SELECT 1 FROM json_each('1'), json_tree('1')");
    sqlite3_drop_modules(sqlite, (const char *[]){"json_each", "json_tree", nullptr});
    sqlite3_limit(sqlite, SQLITE_LIMIT_ATTACHED, 0);
    sqlite3_db_config(sqlite, SQLITE_DBCONFIG_DEFENSIVE, 1, nullptr);
    sqlite3_hard_heap_limit64(SQL_MAX_HEAP_BYTES);
    sqlite3_set_authorizer(sqlite, authorize_action, nullptr);
}

bool user_sql_serve(Arena *arena, const char *path, Error *error) {
    Connection *connection;
    TRY(connection_open(arena, path, SQLITE_OPEN_READONLY, &connection, error));
    sandbox_connection(connection);
    child_serve(arena, handle_query, connection->sqlite);
    return true;
}
