#include "db/connection/statement.h"

typedef struct {
    const char *sql, *types;
    va_list arguments;
    int changed_row_count;
} Statement;

static bool run_statement(Connection *connection, void *context, Error *) {
    Statement *self = context;
    self->changed_row_count =
        statement_execute(connection_prepare_va_list(connection, self->sql, self->types, &self->arguments));
    return true;
}

int session_execute_write(Session *session, TransactionRunner *run_transaction, const char *sql,
                          const char *types, ...) {
    Statement statement = {.sql = sql, .types = types};
    Error error;
    va_start(statement.arguments, types);
    bool is_committed = run_transaction(session_get_writer(session), run_statement, &statement, &error);
    va_end(statement.arguments);
    if (!is_committed) error_throw(error.kind, "%s", error.message);
    return statement.changed_row_count;
}
